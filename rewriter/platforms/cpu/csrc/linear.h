// out = x W^T + bias, with tanh GELU as an option, with fp32 sums whatever the tensors' dtype.
//
// Operands are packed tile by tile, so no copy of a weight is kept. They are widened to fp32, unless the CPU
// multiplies pairs of bf16 numbers itself.
#pragma once

#include "simd.h"

struct LinearArgs {
  const void *x, *weight, *bias;  // bias may be null
  void* out;                      // contiguous
  Index rows, columns, depth, x_stride, weight_stride, gelu, threads;
};

template <class T>
class Linear {
  static constexpr bool kPairs = kProductOf<T> == Product::kBFloat16s;
  static constexpr Index kPerWord = kPairs ? 2 : 1;
  static constexpr Index kDepthBlock = 256;    // in words: a tile's rows of x stay in L1
  static constexpr Index kMaxColumns = 256;    // a packed block of the weight stays in L2
  static constexpr Index kMaxRows = 1056;      // a task's sums stay in L3
  // Rows of x that are words already are read where they lie. With AVX2's many narrow panels, a copy pays.
  static constexpr bool kInPlace = kLanes == 16 && kPerWord * sizeof(T) == sizeof(Word);

  struct Inputs {  // a tile's rows of x
    const Word* first;
    Index stride;
  };

  const LinearArgs& a;
  const T *const x = (const T*)a.x, *const weight = (const T*)a.weight;
  const Index row_block = round_up(ceil_div(a.rows, ceil_div(a.rows, kMaxRows)), kTileRows);
  const Index row_blocks = ceil_div(a.rows, row_block);
  const Index column_block = std::min(kMaxColumns, round_up(ceil_div(a.columns, ceil_div(4 * a.threads, row_blocks)), kPanel));
  const Index thread_words = (row_block + kDepthBlock) * column_block + kTileRows * kDepthBlock;

 public:
  static constexpr Index kFewRows = 4;  // up to here, packing the weight costs more than it saves

  explicit Linear(const LinearArgs& args) : a(args) {}

  Index workspace_words() const { return a.rows <= kFewRows ? 0 : a.threads * thread_words; }

  void run(Word* workspace) const {
    if (a.rows <= kFewRows) {
#pragma omp parallel for num_threads(a.threads)
      for (Index column = 0; column < a.columns; column += kLanes)
        for (Index row = 0; row < a.rows; ++row) finish(row, column, dot_products(row, column));
      return;
    }
    const Index column_blocks = ceil_div(a.columns, column_block);
#pragma omp parallel for schedule(dynamic) num_threads(a.threads)
    for (Index task = 0; task < row_blocks * column_blocks; ++task)
      multiply(task / column_blocks * row_block, task % column_blocks * column_block, workspace + omp_get_thread_num() * thread_words);
  }

 private:
  INLINE void finish(Index row, Index column, Floats y) const {
    const Index count = a.columns - column;
    if (a.bias) y += load((const T*)a.bias + column, count);
    if (a.gelu) y = gelu(y);
    store((T*)a.out + row * a.columns + column, y, count);
  }

  Floats dot_products(Index row, Index column) const {
    Floats result = {};
    for (int first = 0; first < kLanes; first += 8) {
      const T* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = weight + std::min(column + first + i, a.columns - 1) * a.weight_stride;
      Floats sums[8] = {};
      auto add = [&](Index k, Index count) LAMBDA_INLINE {
        const Floats input = load(x + row * a.x_stride + k, count);
        UNROLL for (int i = 0; i < 8; ++i) sums[i] += input * load(rows[i] + k, count);
      };
      Index k = 0;
      for (; k + kLanes <= a.depth; k += kLanes) add(k, kLanes);
      if (k < a.depth) add(k, a.depth - k);
      UNROLL for (int i = 0; i < 8; ++i) {
        float sum = 0;
        for (int lane = 0; lane < kLanes; ++lane) sum += sums[i][lane];
        result[first + i] = sum;
      }
    }
    return result;
  }

  void multiply(Index first_row, Index first_column, Word* scratch) const {
    const Index rows = std::min(row_block, a.rows - first_row), columns = std::min(column_block, a.columns - first_column);
    const Index panels = ceil_div(columns, kPanel);
    Word *packed = scratch, *copies = packed + kDepthBlock * column_block, *sums = copies + kTileRows * kDepthBlock;

    for (Index k = 0; k < a.depth; k += kDepthBlock * kPerWord) {
      const Index depth = std::min(kDepthBlock * kPerWord, a.depth - k);
      for (Index column = 0; column < panels * kPanel; column += 8)
        pack_weights(first_column + column, k, depth, packed + column / kPanel * kPanel * kDepthBlock + column % kPanel);
      const bool is_last = k + depth == a.depth;
      for (Index row = first_row; row < first_row + rows; row += kTileRows) {
        Word* row_sums = sums + (row - first_row) * panels * kPanel;
        const Index height = std::min<Index>(kTileRows, a.rows - row), next = row + height;
        const Prefetch next_inputs(x + next * a.x_stride + k, std::min<Index>(kTileRows, a.rows - next), depth, a.x_stride);
        const Prefetch results((T*)a.out + row * a.columns + first_column, is_last ? height : 0, columns, a.columns);
        add_products(inputs(row, k, depth, copies), packed, panels, depth, row_sums, k == 0, next_inputs, results);
        for (Index r = 0; is_last && r < height; ++r)
          for (Index c = 0; c < columns; c += kLanes)
            finish(row + r, first_column + c, at(row_sums + (c / kPanel * kTileRows + r) * kPanel + c % kPanel));
      }
    }
  }

  __attribute__((noinline)) static void add_products(Inputs rows, const Word* packed, Index panels, Index depth, Word* sums,
                                                     bool is_first, Prefetch next_inputs, Prefetch results) {
    for (Index p = 0; p < panels; ++p, sums += kTileRows * kPanel) {
      Prefetch old_sums(sums, 1, kTileRows * kPanel, 0);
      auto add = [=](int r, int v, Floats sum) LAMBDA_INLINE {
        Floats& old = at(sums + r * kPanel + v * kLanes);
        old = is_first ? sum : old + sum;
      };
      tile<kProductOf<T>, kTileRows>(rows.first, kInPlace ? rows.stride : kDepthBlock, 1, packed + p * kPanel * kDepthBlock,
                              ceil_div(depth, kPerWord), add,
                              [&]() LAMBDA_INLINE { old_sums(), old_sums(), next_inputs(), next_inputs(), results(); });
    }
  }

  // A vector of words from up to `count` numbers; the rest are zero.
  static INLINE Floats words(const T* p, Index count) {
    if constexpr (!kPairs) return load(p, count);
    Floats pairs = {};
    if (count >= 2 * kLanes) std::memcpy(&pairs, p, sizeof pairs);  // a constant size makes it one load
    else std::memcpy(&pairs, p, count * sizeof(T));
    return pairs;
  }

  // Rows and columns past the end repeat the last one; their results are never stored.
  Inputs inputs(Index row, Index k, Index depth, Word* copies) const {
    if (kInPlace && row + kTileRows <= a.rows && a.x_stride % kPerWord == 0 && depth % kPerWord == 0)
      return {(const Word*)(x + row * a.x_stride + k), a.x_stride / kPerWord};
    for (Index r = 0; r < kTileRows; ++r) {
      const T* source = x + std::min(row + r, a.rows - 1) * a.x_stride + k;
      for (Index i = 0; i < depth; i += kLanes * kPerWord) at(copies + r * kDepthBlock + i / kPerWord) = words(source + i, depth - i);
    }
    return {copies, kDepthBlock};
  }

  // Eight rows of the weight become eight columns of a panel.
  void pack_weights(Index column, Index k, Index depth, Word* panel) const {
    const T* rows[8];
    for (int r = 0; r < 8; ++r) rows[r] = weight + std::min(column + r, a.columns - 1) * a.weight_stride + k;
    for (Index i = 0; i < depth; i += kLanes * kPerWord) {
      Floats block[8];
      UNROLL for (int r = 0; r < 8; ++r) {
        __builtin_prefetch(rows[r] + 8 * a.weight_stride + i, 0, 2);
        block[r] = words(rows[r] + i, depth - i);
      }
      for (int half = 0; half < kLanes; half += 8) transpose((const Word*)block + half, kLanes, panel + (i / kPerWord + half) * kPanel, kPanel);
    }
  }
};
