// Rows to int8, each with a scale of its own, as ops/quantized.py defines it. A norm may come first.
#pragma once

#include <utility>

#include "residual_norm.h"

template <class T>
class RowQuantizer {
  static constexpr Index kMaxGroup = 256;
  const Index depth, padded, group;
  Word signs[kMaxGroup];  // with the factor that keeps the sums in range

 public:
  // A group of 1 is no rotation.
  RowQuantizer(Index depth, Index padded, Index group) : depth(depth), padded(padded), group(group) {
    for (Index i = 0; i < kMaxGroup; ++i) signs[i] = (__builtin_parity(i & i >> 1 & 0x55) ? -1.f : 1.f) / group;
  }

  // Returns the scale, which is NaN unless the row is finite. `scratch` holds `padded` words.
  float operator()(const T* row, int8_t* out, Word* scratch) const {
    const Ints tops = group == 256 ? rotate<256>(row, scratch) : group == 128 ? rotate<128>(row, scratch)
                      : group == 64 ? rotate<64>(row, scratch) : group == 32 ? rotate<32>(row, scratch) : rotate<1>(row, scratch);
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, tops[lane]);
    float top;
    std::memcpy(&top, &bits, sizeof top);
    const float scale = std::isfinite(top) ? std::max(top, 1e-30f) / 127 : NAN, factor = 1 / scale;
    for (Index c = 0; c < padded; c += kLanes) store(out + c, at(scratch + c) * factor);
    return scale;
  }

 private:
  template <int Half, size_t... Lane>
  static INLINE Floats butterfly(Floats x, std::index_sequence<Lane...>) {
    return Floats{x[Lane ^ Half]...} + Floats{(Lane & Half ? -1.f : 1.f)...} * x;
  }

  // Returns the largest sizes as bits, among which those of NaN are the largest.
  template <int Group>
  Ints rotate(const T* row, Word* out) const {
    constexpr int kVectors = std::max(Group / kLanes, 1);
    constexpr std::make_index_sequence<kLanes> kEach;
    Ints tops = {};
    for (Index first = 0; first < padded; first += kVectors * kLanes) {
      T last[kVectors * kLanes];
      const T* source = row + first;
      if (first + kVectors * kLanes > depth) {
        std::memset(last, 0, sizeof last);
        std::memcpy(last, source, std::max<Index>(depth - first, 0) * sizeof(T));
        source = last;
      }
      Floats v[kVectors];
      _Pragma("GCC unroll 32") for (int i = 0; i < kVectors; ++i) {
        __builtin_prefetch((const char*)(row + first + i * kLanes) + 4096, 0, 2);  // the CPU stops at each page's end
        v[i] = load(source + i * kLanes);
        if constexpr (Group > 1) v[i] = butterfly<4>(butterfly<2>(butterfly<1>(v[i] * at(signs + i * kLanes), kEach), kEach), kEach);
        if constexpr (Group > 1 && kLanes == 16) v[i] = butterfly<8>(v[i], kEach);
      }
      UNROLL for (int half = 1; half < kVectors; half *= 2)
        _Pragma("GCC unroll 32") for (int i = 0; i < kVectors; ++i)
          if (!(i & half)) {
            const Floats sum = v[i] + v[i + half];
            v[i + half] = v[i] - v[i + half], v[i] = sum;
          }
      _Pragma("GCC unroll 32") for (int i = 0; i < kVectors; ++i) {
        at(out + first + i * kLanes) = v[i];
        const Ints size = (Ints)v[i] & 0x7fffffff;
        tops = size > tops ? size : tops;
      }
    }
    return tops;
  }
};

struct QuantizeArgs {
  const void* x;
  const ResidualNormArgs* norm;  // gives the rows instead of x; or null
  int8_t* values;                // [rows, padded]
  float* scales;
  Index rows, depth, stride, padded, group, threads;
};

template <class T>
class Quantize {
  const QuantizeArgs& a;

 public:
  explicit Quantize(const QuantizeArgs& args) : a(args) {}

  Index workspace_words() const { return a.threads * 2 * a.padded; }

  void run(Word* workspace) const {
    const RowQuantizer<T> quantize(a.depth, a.padded, a.group);
#pragma omp parallel for num_threads(a.threads)
    for (Index row = 0; row < a.rows; ++row) {
      Word* scratch = workspace + omp_get_thread_num() * 2 * a.padded;
      T* normed = (T*)(scratch + a.padded);
      if (a.norm) ResidualNorm<T>(*a.norm).normalize(row, normed);
      a.scales[row] = quantize(a.norm ? normed : (const T*)a.x + row * a.stride, a.values + row * a.padded, scratch);
    }
  }
};
