// RMSNorm and RoPE of one stream in one pass over memory, written into its place in the joint buffer.
#pragma once

#include "strided.h"

struct NormRopeArgs {
  Strided x, out;
  Strided cos, sin;     // fp32, or null
  const float* weight;  // or null
  Index sizes[3], width, norm_axes, interleaved, threads;
  double eps;
};

template <class T>
class NormRope {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  const NormRopeArgs& a;

 public:
  explicit NormRope(const NormRopeArgs& args) : a(args) {}

  Index workspace_words() const { return 0; }

  void run(Word*) const {
    const Index group = a.norm_axes == 2 ? a.sizes[2] : 1;  // the rows that share one norm
#pragma omp parallel for collapse(3) num_threads(a.threads)
    for (Index i = 0; i < a.sizes[0]; ++i)
      for (Index j = 0; j < a.sizes[1]; ++j)
        for (Index first = 0; first < a.sizes[2]; first += group) {
          const float factor = a.norm_axes ? inverse_rms(i, j, first, group) : 1;
          for (Index k = 0; k < group; ++k) turn(i, j, first + k, factor, a.weight ? a.weight + k * a.width : nullptr);
        }
  }

 private:
  INLINE float inverse_rms(Index i, Index j, Index first, Index group) const {
    Floats squares = {};
    for (Index k = first; k < first + group; ++k) {
      const T* x = a.x.row<const T>(i, j, k);
      for_vectors(a.width, [&](Index c, Index count) LAMBDA_INLINE {
        const Floats value = load(x + c, count);
        squares += value * value;
      });
    }
    return 1 / std::sqrt(sum_of(squares) / (group * a.width) + float(a.eps));
  }

  INLINE void turn(Index i, Index j, Index k, float factor, const float* weight) const {
    const T* x = a.x.row<const T>(i, j, k);
    T* out = a.out.row<T>(i, j, k);
    auto normed = [=](Index c, Index count) LAMBDA_INLINE {
      const Floats unit = load(x + c, count) * factor;
      return weight ? unit * load(weight + c, count) : unit;
    };
    if (!a.cos.data) return for_vectors(a.width, [=](Index c, Index count) LAMBDA_INLINE { store(out + c, normed(c, count), count); });

    const float *cos = a.cos.row<const float>(i, j, k), *sin = a.sin.row<const float>(i, j, k);
    auto write = [=](Index c, Index count, Floats straight, Floats turned) LAMBDA_INLINE {
      store(out + c, straight * load(cos + c, count) + turned * load(sin + c, count), count);
    };
    if (a.interleaved)
      return for_vectors(a.width, [=](Index c, Index count) LAMBDA_INLINE {
        const Pairs pairs = (Pairs)normed(c, count);
        write(c, count, (Floats)pairs, (Floats)((pairs >> 32 ^ 0x80000000) | pairs << 32));  // (a, b) to (-b, a)
      });
    const Index half = a.width / 2;
    for_vectors(half, [=](Index c, Index count) LAMBDA_INLINE {
      const Floats first = normed(c, count), second = normed(half + c, count);
      write(c, count, first, -second);
      write(half + c, count, second, first);
    });
  }
};
