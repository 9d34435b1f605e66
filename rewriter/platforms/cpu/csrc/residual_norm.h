// total = x + gate * y, and normed = norm(total) * (1 + scale) + shift, or either alone, a token at a time.
//
// Gate, scale and shift each have two rows, of which `choice` picks one for the token.
#pragma once

#include "strided.h"

struct ResidualNormArgs {
  Strided x, y, total, normed;          // without a residual, y and total are null; without a norm, normed is
  Strided gate[2], scale[2], shift[2];  // fp32 if `wide_rows`
  Strided choice;                       // bool, true for the first row; or null
  const float *weight, *bias;           // or null
  Index sizes[3], width, wide_rows, rms, threads;
  double eps;
};

template <class T>
class ResidualNorm {
  const ResidualNormArgs& a;

 public:
  explicit ResidualNorm(const ResidualNormArgs& args) : a(args) {}

  Index workspace_words() const { return 0; }

  void run(Word*) const {
#pragma omp parallel for collapse(3) num_threads(a.threads)
    for (Index i = 0; i < a.sizes[0]; ++i)
      for (Index j = 0; j < a.sizes[1]; ++j)
        for (Index k = 0; k < a.sizes[2]; ++k) {
          T* normed = a.normed.data ? a.normed.row<T>(i, j, k) : nullptr;
          a.wide_rows ? token<float>(i, j, k, normed) : token<T>(i, j, k, normed);
        }
  }

  // The norm of the token at this position, for a kernel that goes on with it.
  void normalize(Index position, T* out) const {
    const Index i = position / (a.sizes[1] * a.sizes[2]), j = position / a.sizes[2] % a.sizes[1], k = position % a.sizes[2];
    a.wide_rows ? token<float>(i, j, k, out) : token<T>(i, j, k, out);
  }

 private:
  template <class Row>
  void token(Index i, Index j, Index k, T* normed) const {
    const int pick = a.choice.data && !*a.choice.row<const bool>(i, j, k);
    const T* x = a.x.row<const T>(i, j, k);
    if (a.y.data) {
      const T* y = a.y.row<const T>(i, j, k);
      const Row* gate = a.gate[pick].row<const Row>(i, j, k);
      T* total = a.total.row<T>(i, j, k);
      for_vectors(a.width, [=](Index c, Index count) LAMBDA_INLINE {
        store(total + c, load(x + c, count) + load(gate + c, count) * load(y + c, count), count);
      });
      x = total;  // the norm sees the rounded sum, as the model's other layers do
    }
    if (normed) modulate(x, a.scale[pick].row<const Row>(i, j, k), a.shift[pick].row<const Row>(i, j, k), normed);
  }

  template <class Row>
  INLINE void modulate(const T* x, const Row* scale, const Row* shift, T* out) const {
    // The second mean is what rounding left of the first, which matters when the mean is far larger than the spread.
    const float rough = a.rms ? 0 : mean(x, [](Floats value) { return value; });
    const float rest = a.rms ? 0 : mean(x, [=](Floats value) { return value - rough; });
    auto centred = [=](Floats value) { return value - rough - rest; };
    const float factor = 1 / std::sqrt(mean(x, [=](Floats value) { return centred(value) * centred(value); }) + float(a.eps));
    const float *weight = a.weight, *bias = a.bias;
    for_vectors(a.width, [=](Index c, Index count) LAMBDA_INLINE {
      Floats normed = centred(load(x + c, count)) * factor;
      if (weight) normed *= load(weight + c, count);
      if (bias) normed += load(bias + c, count);
      store(out + c, normed * (1 + load(scale + c, count)) + load(shift + c, count), count);
    });
  }

  template <class Term>
  INLINE float mean(const T* x, Term term) const {
    Floats even = {}, odd = {};  // two chains of additions keep the adder busy
    for_vectors(a.width, [&](Index c, Index count) LAMBDA_INLINE {
      const Floats sum = even + first_lanes(term(load(x + c, count)), count);
      even = odd;
      odd = sum;
    });
    return sum_of(even + odd) / a.width;
  }
};
