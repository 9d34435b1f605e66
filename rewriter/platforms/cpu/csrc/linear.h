// out = x W^T + bias, with tanh GELU as an option, with fp32 sums whatever the tensors' dtype.
//
// The weight is packed block by block, so no copy of it is kept.
#pragma once

#include "linear_parts.h"

template <class T>
class Linear {
  static constexpr Index kPerWord = kPerWordOf<T>;
  static constexpr Index kDepthBlock = 256;    // in words: a tile's rows of x stay in L1
  static constexpr Index kMaxColumns = 256;    // a packed block of the weight stays in L2
  static constexpr Index kMaxRows = 1056;      // a task's sums stay in L3

  const LinearArgs& a;
  const Matrix<T> x{(const T*)a.x, a.rows, a.x_stride}, weight{(const T*)a.weight, a.columns, a.weight_stride};
  const Index row_block = round_up(ceil_div(a.rows, ceil_div(a.rows, kMaxRows)), kTileRows);
  const Index row_blocks = ceil_div(a.rows, row_block);
  const Index column_block = std::min(kMaxColumns, round_up(ceil_div(a.columns, ceil_div(4 * a.threads, row_blocks)), kPanel));
  const Index thread_words = (row_block + kDepthBlock) * column_block + kTileRows * kDepthBlock;

 public:
  explicit Linear(const LinearArgs& args) : a(args) {}

  Index workspace_words() const { return a.threads * thread_words; }

  void run(Word* workspace) const {
    const Index column_blocks = ceil_div(a.columns, column_block);
#pragma omp parallel for schedule(dynamic) num_threads(a.threads)
    for (Index task = 0; task < row_blocks * column_blocks; ++task)
      multiply(task / column_blocks * row_block, task % column_blocks * column_block, workspace + omp_get_thread_num() * thread_words);
  }

 private:
  void multiply(Index first_row, Index first_column, Word* scratch) const {
    const Index rows = std::min(row_block, a.rows - first_row), columns = std::min(column_block, a.columns - first_column);
    const Index panels = ceil_div(columns, kPanel);
    Word *packed = scratch, *copies = packed + kDepthBlock * column_block, *sums = copies + kTileRows * kDepthBlock;

    for (Index k = 0; k < a.depth; k += kDepthBlock * kPerWord) {
      const Index depth = std::min(kDepthBlock * kPerWord, a.depth - k);
      for (Index column = 0; column < panels * kPanel; column += 8)
        weight.pack(first_column + column, k, depth, packed + column / kPanel * kPanel * kDepthBlock + column % kPanel);
      const bool is_last = k + depth == a.depth;
      for (Index row = first_row; row < first_row + rows; row += kTileRows) {
        Word* row_sums = sums + (row - first_row) * panels * kPanel;
        const Index height = std::min<Index>(kTileRows, a.rows - row), next = row + height;
        const Prefetch next_inputs(x.row(next) + k, std::min<Index>(kTileRows, a.rows - next), depth, a.x_stride);
        const Prefetch results((T*)a.out + row * a.columns + first_column, is_last ? height : 0, columns, a.columns);
        add_products(x.tile_rows(row, k, depth, copies, kDepthBlock), packed, panels, depth, row_sums, k == 0, next_inputs, results);
        for (Index r = 0; is_last && r < height; ++r)
          for (Index c = 0; c < columns; c += kLanes)
            finish_linear<T>(a, row + r, first_column + c, at(row_sums + (c / kPanel * kTileRows + r) * kPanel + c % kPanel));
      }
    }
  }

  __attribute__((noinline)) static void add_products(TileRows rows, const Word* packed, Index panels, Index depth, Word* sums,
                                                     bool is_first, Prefetch next_inputs, Prefetch results) {
    for (Index p = 0; p < panels; ++p, sums += kTileRows * kPanel) {
      Prefetch old_sums(sums, 1, kTileRows * kPanel, 0);
      auto add = [=](int r, int v, Floats sum) LAMBDA_INLINE {
        Floats& old = at(sums + r * kPanel + v * kLanes);
        old = is_first ? sum : old + sum;
      };
      tile<kProductOf<T>, kTileRows>(rows.first, Matrix<T>::kInPlace ? rows.stride : kDepthBlock, 1, packed + p * kPanel * kDepthBlock,
                              ceil_div(depth, kPerWord), add,
                              [&]() LAMBDA_INLINE { old_sums(), old_sums(), next_inputs(), next_inputs(), results(); });
    }
  }
};
