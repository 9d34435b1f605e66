// What the ways to multiply a linear share.
#pragma once

#include "simd.h"

struct LinearArgs {
  const void *x, *weight, *bias;  // bias may be null
  void* out;                      // contiguous
  Index rows, columns, depth, x_stride, weight_stride, gelu, threads;
};

// Operands are widened to fp32, unless the CPU multiplies pairs of bf16 numbers itself.
template <class T>
constexpr Index kPerWordOf = kProductOf<T> == Product::kBFloat16s ? 2 : 1;

// A vector of words from up to `count` numbers; the rest are zero.
template <class T>
INLINE Floats words(const T* p, Index count) {
  if constexpr (kPerWordOf<T> == 1) return load(p, count);
  Floats pairs = {};
  if (count >= 2 * kLanes) std::memcpy(&pairs, p, sizeof pairs);  // a constant size makes it one load
  else std::memcpy(&pairs, p, count * sizeof(T));
  return pairs;
}

struct TileRows {
  const Word* first;
  Index stride;
};

// x or the weight. Rows past the end repeat the last one; their results are never stored.
template <class T>
struct Matrix {
  static constexpr Index kPerWord = kPerWordOf<T>;
  // Rows that are words already are read where they lie. With AVX2's many narrow panels, a copy pays.
  static constexpr bool kInPlace = kLanes == 16 && kPerWord * sizeof(T) == sizeof(Word);

  const T* data;
  Index rows, stride;

  const T* row(Index i) const { return data + std::min(i, rows - 1) * stride; }

  TileRows tile_rows(Index first, Index k, Index depth, Word* copies, Index copy_stride) const {
    if (kInPlace && first + kTileRows <= rows && stride % kPerWord == 0 && depth % kPerWord == 0)
      return {(const Word*)(row(first) + k), stride / kPerWord};
    for (Index r = 0; r < kTileRows; ++r) {
      const T* source = row(first + r) + k;
      for (Index i = 0; i < depth; i += kLanes * kPerWord) at(copies + r * copy_stride + i / kPerWord) = words(source + i, depth - i);
    }
    return {copies, copy_stride};
  }

  // Eight rows become eight columns of a panel.
  void pack(Index first, Index k, Index depth, Word* panel) const {
    const T* sources[8];
    for (int r = 0; r < 8; ++r) sources[r] = row(first + r) + k;
    const Index ahead = 8 * stride;
    for (Index i = 0; i < depth; i += kLanes * kPerWord) {
      Floats block[8];
      UNROLL for (int r = 0; r < 8; ++r) {
        __builtin_prefetch(sources[r] + ahead + i, 0, 2);
        block[r] = words(sources[r] + i, depth - i);
      }
      for (int half = 0; half < kLanes; half += 8) transpose((const Word*)block + half, kLanes, panel + (i / kPerWord + half) * kPanel, kPanel);
    }
  }
};

template <class T>
INLINE void finish_linear(const LinearArgs& a, Index row, Index column, Floats y) {
  const Index count = a.columns - column;
  if (a.bias) y += load((const T*)a.bias + column, count);
  if (a.gelu) y = gelu(y);
  store((T*)a.out + row * a.columns + column, y, count);
}
