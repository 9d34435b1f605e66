// out = x W^T + bias, with tanh GELU as an option, on AMX: in bf16, or for rows of x in int8.
//
// Both operands are packed on each call, so no copy of a weight is kept. The product is bound by L3, not by the
// multipliers. So a wide panel of the weight stays in L2 while the rows pass, and each block of rows fetches the next.
#pragma once

#include "linear_parts.h"
#include "linear_int8.h"
#include "tiles.h"

// Operands of `bytes` a row. `Linear` gives the rows of a panel of the weight, and finishes the sums.
template <Product P, class Linear>
class TiledProduct {
  static constexpr Index kMaxColumns = 512, kMaxSteps = 24;  // a panel; narrow, deep ones measured slower
  static constexpr Index kMaxRowBlocks = 136;                // in a task, which keeps their sums between panels

  const Linear& linear;
  const char* const x;
  const Index x_stride, rows, columns, bytes, threads;
  const Index steps = ceil_div(bytes, 64), parts = ceil_div(steps, kMaxSteps), part = ceil_div(steps, parts);
  const Index row_blocks = ceil_div(rows, 32);
  // Tasks that share columns each pack them. So rows are split only for the threads' sake, and only if there are many.
  const Index row_tasks = std::max(ceil_div(row_blocks, kMaxRowBlocks),
                                   std::min(ceil_div(threads, ceil_div(columns, kMaxColumns)), ceil_div(row_blocks, 8)));
  const Index task_blocks = ceil_div(row_blocks, row_tasks);
  const Index panels_wanted = round_up(ceil_div(columns, kMaxColumns), ceil_div(threads, row_tasks));
  const Index panel = round_up(ceil_div(columns, panels_wanted), 32), panels = ceil_div(columns, panel);
  const Index packed_bytes = parts * row_blocks * part * sizeof(Step), panel_bytes = panel / 32 * part * sizeof(Step);
  const Index kept_bytes = parts > 1 ? task_blocks * panel / 32 * sizeof(Sums) : 0;
  const Index thread_bytes = panel_bytes + kept_bytes + round_up(linear.scratch_bytes(panel), 64);

 public:
  TiledProduct(const Linear& linear, const void* x, Index x_stride, Index bytes)
      : linear(linear), x((const char*)x), x_stride(x_stride), rows(linear.a.rows), columns(linear.a.columns), bytes(bytes),
        threads(linear.a.threads) {}

  Index workspace_words() const { return (packed_bytes + threads * thread_bytes) / sizeof(Word); }

  void run(Word* workspace) const {
    Step* packed = (Step*)workspace;  // [part][block of rows][step]
#pragma omp parallel num_threads(threads)
    {
      const Tiles configured;
#pragma omp for
      for (Index row = 0; row < 32 * row_blocks; row += 16)
        for (Index s = 0; s < steps; ++s)
          pack_rows(packed[(s / part * row_blocks + row / 32) * part + s % part].halves[row / 16 % 2],
                    piece(x + row * x_stride, x_stride, rows - row, s));
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < row_tasks * panels; ++task)
        multiply(packed, task / panels * task_blocks, task % panels * panel,
                 (char*)workspace + packed_bytes + omp_get_thread_num() * thread_bytes);
    }
  }

 private:
  // One step of 16 rows, of which `count` exist.
  INLINE auto piece(const char* first, Index stride, Index count, Index step) const {
    const Index left = bytes - 64 * step;
    return [=](int i) LAMBDA_INLINE { return i < count ? load_bytes(first + i * stride + 64 * step, left) : Floats{}; };
  }

  void multiply(const Step* packed, Index first_block, Index first_column, char* scratch) const {
    const Index end = std::min(first_block + task_blocks, row_blocks), width = std::min(panel, columns - first_column);
    const Index blocks = ceil_div(width, 32), lines = ceil_div(sizeof(Step) / 64, blocks);
    Step* weights = (Step*)scratch;  // [block of columns][step]
    Sums *kept = (Sums*)(scratch + panel_bytes), sums;
    char* own = scratch + panel_bytes + kept_bytes;
    if (first_block >= end) return;
    const auto [weight, stride] = linear.weight_rows(first_column, width, own);

    for (Index p = 0; p * part < steps; ++p) {
      const Index depth = std::min(part, steps - p * part);
      const bool is_last = p * part + depth == steps;
      for (Index c = 0; c < 32 * blocks; c += 16)
        for (Index s = 0; s < depth; ++s)
          pack_columns(weights[c / 32 * part + s].halves[c / 16 % 2], piece(weight + c * stride, stride, width - c, p * part + s));
      for (Index block = first_block; block < end; ++block) {
        const Step* inputs = packed + (p * row_blocks + block) * part;
        const char* ahead = (const char*)(inputs + part);
        for (Index c = 0; c < blocks; ++c) {
          Sums* partial = kept + (block - first_block) * blocks + c;
          Prefetch results = linear.results(32 * block, first_column + 32 * c, is_last ? 32 : 0);
          Prefetch next_sums(partial + 1, parts > 1, 1, 0);
          if (p) load_sums(*partial);
          else zero_sums();
          for (Index s = 0; s < depth; ++s) {
            for (Index i = 0; i < lines; ++i, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            results(), results(), next_sums(), next_sums(), next_sums();
            add_step<P, true>(inputs[s], weights[c * part + s], [] {});
          }
          store_sums(is_last ? sums : *partial);
          for (Index r = 0; is_last && r < std::min<Index>(32, rows - 32 * block); ++r)
            linear.finish(32 * block + r, first_column + 32 * c, sums.rows[r], own, 32 * c);
        }
      }
    }
  }
};

using WeightRows = std::pair<const char*, Index>;  // with their stride in bytes

struct AmxLinear {
  const LinearArgs& a;

  auto product() const { return TiledProduct<Product::kBFloat16s, AmxLinear>(*this, a.x, 2 * a.x_stride, 2 * a.depth); }
  Index scratch_bytes(Index) const { return 0; }
  WeightRows weight_rows(Index first, Index, char*) const { return {(const char*)a.weight + 2 * first * a.weight_stride, 2 * a.weight_stride}; }
  Prefetch results(Index row, Index column, Index rows) const { return {(BFloat16*)a.out + row * a.columns + column, rows, 32, a.columns}; }

  INLINE void finish(Index row, Index column, const Floats* sums, const char*, Index) const {
    const Index count = a.columns - column;
    Floats y[2] = {sums[0], sums[1]};
    UNROLL for (int half = 0; half < 2; ++half) {
      if (a.bias && count > 16 * half) y[half] += load((const BFloat16*)a.bias + column + 16 * half, count - 16 * half);
      if (a.gelu) y[half] = gelu(y[half]);
    }
    const Floats rounded = as_bf16(y[0], y[1]);
    BFloat16* out = (BFloat16*)a.out + row * a.columns + column;
    if (count >= 32) std::memcpy(out, &rounded, 64);
    else std::memcpy(out, &rounded, 2 * count);
  }
};

// A task quantizes its panel of the weight first. Its scratch holds their scales, one row in fp32, and their bytes.
template <class T>
struct AmxLinearInt8 {
  const Int8Args& a;
  const RowQuantizer<T> quantize{a.depth, a.padded, a.group};
  static constexpr Index kScales = 512;  // as many as a panel may have

  auto product() const { return TiledProduct<Product::kBytes, AmxLinearInt8>(*this, a.values, a.padded, a.padded); }
  Index scratch_bytes(Index columns) const { return (kScales + a.padded) * sizeof(float) + columns * a.padded; }
  Prefetch results(Index row, Index column, Index rows) const { return {(T*)a.out + row * a.columns + column, rows, 32, a.columns}; }

  WeightRows weight_rows(Index first, Index count, char* scratch) const {
    Word *scales = (Word*)scratch, *row = scales + kScales;
    int8_t* bytes = (int8_t*)(row + a.padded);
    for (Index c = 0; c < count; ++c) scales[c] = quantize((const T*)a.weight + (first + c) * a.weight_stride, bytes + c * a.padded, row);
    return {(const char*)bytes, a.padded};
  }

  INLINE void finish(Index row, Index column, const Floats* sums, const char* scratch, Index in_panel) const {
    UNROLL for (int half = 0; half < 2; ++half)
      if (column + 16 * half < a.columns)
        finish_int8<T>(a, row, column + 16 * half, (Ints)sums[half], at((const Word*)scratch + in_panel + 16 * half));
  }
};
