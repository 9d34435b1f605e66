// Linears with few rows of x, where reading the weight is the work. So the weight is not packed, but read where it lies.
#pragma once

#include "linear_parts.h"

// With so few rows that even packing x costs more than it saves.
template <class T>
class DotProducts {
  const LinearArgs& a;
  const Matrix<T> x{(const T*)a.x, a.rows, a.x_stride}, weight{(const T*)a.weight, a.columns, a.weight_stride};

 public:
  static constexpr Index kMostRows = 4;

  explicit DotProducts(const LinearArgs& args) : a(args) {}

  Index workspace_words() const { return 0; }

  void run(Word*) const {
#pragma omp parallel for num_threads(a.threads)
    for (Index column = 0; column < a.columns; column += kLanes)
      for (Index row = 0; row < a.rows; ++row) finish_linear<T>(a, row, column, dot_products(row, column));
  }

 private:
  Floats dot_products(Index row, Index column) const {
    Floats result = {};
    for (int first = 0; first < kLanes; first += 8) {
      const T* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = weight.row(column + first + i);
      Floats sums[8] = {};
      auto add = [&](Index k, Index count) LAMBDA_INLINE {
        const Floats input = load(x.data + row * x.stride + k, count);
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
};

// W x^T, so that each vector lane is one row of x. That is packed once, and the weight arrives while the multipliers work.
template <class T>
class TransposedLinear {
  static constexpr Index kPerWord = kPerWordOf<T>;
  static constexpr Index kDepthBlock = 768, kPart = kDepthBlock * kPerWord;  // long runs of the weight arrive fastest
  static constexpr Index kBlockPanels = 2;                                   // a part of these stays in L2
  static constexpr Index kColumns = 96;                                      // in a task: whole tiles and whole vectors
  static constexpr Index kSumStride = kBlockPanels * kPanel + kLanes;        // a power of two would crowd the cache's sets
  static constexpr Index kPanelWords = kPanel * kDepthBlock, kThreadWords = kColumns * kSumStride + kTileRows * kDepthBlock;

  const LinearArgs& a;
  const Matrix<T> x{(const T*)a.x, a.rows, a.x_stride}, weight{(const T*)a.weight, a.columns, a.weight_stride};
  const Index vectors = ceil_div(a.rows, kLanes), panels = ceil_div(vectors, kTileVectors), parts = ceil_div(a.depth, kPart);

 public:
  // With more, or where the weight would be copied after all, packing the weight measures as fast.
  static constexpr Index kMostRows = Matrix<T>::kInPlace ? 640 : 0;

  explicit TransposedLinear(const LinearArgs& args) : a(args) {}

  Index workspace_words() const { return parts * panels * kPanelWords + a.threads * kThreadWords; }

  void run(Word* workspace) const {
    const Index blocks = ceil_div(panels, kBlockPanels);
#pragma omp parallel num_threads(a.threads)
    {
#pragma omp for
      for (Index task = 0; task < parts * panels; ++task) {
        const Index k = task / panels * kPart, first = first_row(task % panels);
        for (Index row = first; row < first_row(task % panels + 1); row += 8)
          x.pack(row, k, std::min(kPart, a.depth - k), workspace + task * kPanelWords + row - first);
      }
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < ceil_div(a.columns, kColumns) * blocks; ++task)
        multiply(task % blocks * kBlockPanels, task / blocks * kColumns, workspace,
                 workspace + parts * panels * kPanelWords + omp_get_thread_num() * kThreadWords);
    }
  }

 private:
  // Vectors of rows are dealt out evenly, since a tile of one vector leaves half the multipliers idle.
  Index first_row(Index panel) const { return panel * vectors / panels * kLanes; }

  void multiply(Index first_panel, Index first_column, const Word* packed, Word* sums) const {
    const Index count = std::min(kBlockPanels, panels - first_panel), end = std::min(first_column + kColumns, a.columns);
    const Index share = kPart / count, pace = kStretch * kPerWord / count;  // each panel fetches its share of the next tile
    Index starts[kBlockPanels + 1];
    for (Index p = 0; p <= count; ++p) starts[p] = first_row(first_panel + p);

    for (Index k = 0; k < a.depth; k += kPart, packed += panels * kPanelWords)
      for (Index column = first_column; column < end; column += kTileRows) {
        const Index depth = std::min(kPart, a.depth - k);
        const TileRows rows = weight.tile_rows(column, k, depth, sums + kColumns * kSumStride, kDepthBlock);
        const T* next = column + kTileRows < end ? weight.row(column + kTileRows) + k : weight.row(first_column) + k + kPart;
        for (Index p = 0; p < count; ++p)
          add_products((starts[p + 1] - starts[p]) / kLanes, rows, packed + (first_panel + p) * kPanelWords, ceil_div(depth, kPerWord),
                       sums + (column - first_column) * kSumStride + starts[p] - starts[0], k == 0, next + p * share, pace);
      }

    for (Index row = starts[0]; row < std::min(starts[count], a.rows); row += 8)
      for (Index column = first_column; column < end; column += kLanes) {
        const Word* from = sums + (column - first_column) * kSumStride + row - starts[0];
        Floats eight[8];
        for (int half = 0; half < kLanes; half += 8) transpose(from + half * kSumStride, kSumStride, (Word*)eight + half, kLanes);
        for (Index r = 0; r < std::min<Index>(8, a.rows - row); ++r) {
          __builtin_prefetch((T*)a.out + (row + r + 8) * a.columns + column, 1);
          finish_linear<T>(a, row + r, column, eight[r]);
        }
      }
  }

  template <int Vectors = kTileVectors>
  __attribute__((noinline)) void add_products(Index width, TileRows rows, const Word* panel, Index depth, Word* sums, bool is_first,
                                              const T* next, Index pace) const {
    if constexpr (Vectors > 1)
      if (width < Vectors) return add_products<Vectors - 1>(width, rows, panel, depth, sums, is_first, next, pace);
    auto add = [=](int r, int v, Floats sum) LAMBDA_INLINE {
      Floats& old = at(sums + r * kSumStride + v * kLanes);
      old = is_first ? sum : old + sum;
    };
    auto fetch = [&next, pace, stride = weight.stride]() LAMBDA_INLINE {
      UNROLL for (int r = 0; r < kTileRows; ++r) __builtin_prefetch(next + r * stride, 0, 2);
      next += pace;
    };
    tile<kProductOf<T>, kTileRows, Vectors>(rows.first, rows.stride, 1, panel, depth, add, fetch);
  }
};
