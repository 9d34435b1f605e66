// out = x W^T + bias, with tanh GELU as an option, for rows of x in int8.
//
// The weight is quantized while it is packed, so no copy of it is kept. With VNNI its bytes are shifted to be unsigned,
// and each row's sum takes the shift out again. Without VNNI both operands are widened to 16 bits.
#pragma once

#include "quantize.h"

struct Int8Args {
  const int8_t* values;  // [rows, padded]
  const float* scales;
  const void *weight, *bias;   // bias may be null
  void* out;                   // contiguous
  const int32_t* sums;         // for `Rescale` alone, as are the column scales: another library has multiplied
  const float* column_scales;
  Index rows, columns, depth, padded, weight_stride, group, gelu, vnni, threads;
};

template <class T>
INLINE void finish_int8(const Int8Args& a, Index row, Index column, Ints sums, Floats column_scales) {
  const Index count = a.columns - column;
  Floats y = __builtin_convertvector(sums, Floats) * (column_scales * float(a.group)) * a.scales[row];
  if (a.bias) y += load((const T*)a.bias + column, count);
  if (a.gelu) y = gelu(y);
  if constexpr (std::is_same_v<T, Float16>) y = y > 65504 ? splat(65504) : y < -65504 ? splat(-65504) : y;
  store((T*)a.out + row * a.columns + column, y, count);
}

template <class T>
struct Rescale {
  const Int8Args& a;

  Index workspace_words() const { return 0; }

  void run(Word*) const {
#pragma omp parallel for num_threads(a.threads)
    for (Index row = 0; row < a.rows; ++row)
      for_vectors(a.columns, [&](Index c, Index count) LAMBDA_INLINE {
        finish_int8<T>(a, row, c, (Ints)load((const Word*)a.sums + row * a.columns + c, count), load(a.column_scales + c, count));
      });
  }
};

template <class T, Product P>
class LinearInt8 {
  static constexpr bool kVnni = P == Product::kBytes;
  static constexpr Index kPerWord = kVnni ? 4 : 2;
  static constexpr Index kDepthBlock = 256, kMaxColumns = 256, kMaxRows = 1056;  // as in linear.h

  const Int8Args& a;
  const Index words = a.padded / kPerWord;
  const Index column_block = std::min(kMaxColumns, round_up(ceil_div(a.columns, 4 * a.threads), kPanel));
  const Index column_blocks = ceil_div(a.columns, column_block);
  // Tasks that share columns each quantize them, so the rows are split only to keep the threads busy.
  const Index task_rows = round_up(ceil_div(a.rows, std::min(ceil_div(2 * a.threads, column_blocks), ceil_div(a.rows, 96))), kTileRows);
  const Index row_block = round_up(ceil_div(task_rows, ceil_div(task_rows, kMaxRows)), kTileRows);
  const Index thread_words = (words + row_block + 1) * column_block + kTileRows * kDepthBlock + 8 * words + 2 * a.padded;
  const RowQuantizer<T> quantize{a.depth, a.padded, a.group};

 public:
  explicit LinearInt8(const Int8Args& args) : a(args) {}

  Index workspace_words() const { return a.threads * thread_words + a.rows; }

  void run(Word* workspace) const {
    uint32_t* shifts = (uint32_t*)(workspace + a.threads * thread_words);
#pragma omp parallel num_threads(a.threads)
    {
#pragma omp for
      for (Index row = 0; row < a.rows; ++row) shifts[row] = kVnni ? shift_of(a.values + row * a.padded) : 0;
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < ceil_div(a.rows, task_rows) * column_blocks; ++task)
        multiply(task / column_blocks * task_rows, task % column_blocks * column_block, shifts, workspace + omp_get_thread_num() * thread_words);
    }
  }

 private:
  uint32_t shift_of(const int8_t* row) const {
    Floats sums = {};
    for_vectors(words, [&](Index c, Index count) LAMBDA_INLINE {
      sums = multiply_add<P>(sums, load((const Word*)row + c, count), (Floats)(0x80808080 + Words{}));
    });
    uint32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += ((Words)sums)[lane];
    return sum;
  }

  void multiply(Index first_row, Index first_column, const uint32_t* shifts, Word* scratch) const {
    const Index end = std::min(first_row + task_rows, a.rows), columns = std::min(column_block, a.columns - first_column);
    const Index panels = ceil_div(columns, kPanel);
    Word *packed = scratch, *sums = packed + words * column_block, *scales = sums + row_block * column_block;
    Word* copies = scales + column_block;
    for (Index c = 0; c < panels * kPanel; c += 8)
      pack_weights(first_column + c, packed + c / kPanel * kPanel * words + c % kPanel, scales + c, copies + kTileRows * kDepthBlock);

    for (Index block = first_row; block < end; block += row_block)
      for (Index k = 0; k < words; k += kDepthBlock)
        for (Index row = block; row < std::min(block + row_block, end); row += kTileRows) {
          const Index depth = std::min(kDepthBlock, words - k), height = std::min<Index>(kTileRows, a.rows - row), next = row + height;
          const bool is_last = k + depth == words, in_place = kVnni && height == kTileRows;
          const int8_t* x = a.values + row * a.padded + k * kPerWord;
          // Rows past the end repeat the last one; their results are never stored.
          for (Index r = 0; !in_place && r < kTileRows; ++r) as_words(x + std::min(r, height - 1) * a.padded, depth, copies + r * kDepthBlock, 0);
          const Prefetch next_inputs(x + height * a.padded, std::min<Index>(kTileRows, a.rows - next), depth * kPerWord, a.padded);
          const Prefetch results((T*)a.out + row * a.columns + first_column, is_last ? height : 0, columns, a.columns);
          Word* row_sums = sums + (row - block) * panels * kPanel;
          add_products(in_place ? (const Word*)x : copies, in_place ? words : kDepthBlock, packed + k * kPanel, panels, depth, row_sums,
                       k == 0, next_inputs, results);
          for (Index r = 0; is_last && r < height; ++r)
            for (Index c = 0; c < columns; c += kLanes) {
              const Words sum = (Words)at(row_sums + (c / kPanel * kTileRows + r) * kPanel + c % kPanel) - shifts[row + r];
              finish_int8<T>(a, row + r, first_column + c, (Ints)sum, at(scales + c));
            }
        }
  }

  __attribute__((noinline)) void add_products(const Word* rows, Index stride, const Word* packed, Index panels, Index depth, Word* sums,
                                              bool is_first, Prefetch next_inputs, Prefetch results) const {
    for (Index p = 0; p < panels; ++p, sums += kTileRows * kPanel) {
      Prefetch old_sums(sums, 1, kTileRows * kPanel, 0);
      auto add = [=](int r, int v, Floats sum) LAMBDA_INLINE {
        Floats& old = at(sums + r * kPanel + v * kLanes);
        old = is_first ? sum : (Floats)((Words)old + (Words)sum);
      };
      tile<P, kTileRows>(rows, stride, 1, packed + p * kPanel * words, depth, add,
                         [&]() LAMBDA_INLINE { old_sums(), old_sums(), next_inputs(), next_inputs(), results(); });
    }
  }

  // `count` is a multiple of 8.
  static INLINE void as_words(const int8_t* bytes, Index count, Word* out, int8_t flip) {
    for (Index i = 0; i < count; i += 8) {
      const int8_t* from = bytes + i * kPerWord;
      _mm256_storeu_si256((__m256i*)(out + i), kVnni ? _mm256_loadu_si256((const __m256i*)from) ^ _mm256_set1_epi8(flip)
                                                     : _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)));
    }
  }

  // Eight rows of the weight become eight columns of a panel.
  void pack_weights(Index column, Word* panel, Word* scales, Word* scratch) const {
    int8_t* bytes = (int8_t*)(scratch + 8 * words + a.padded);
    for (Index r = 0; r < 8; ++r) {
      scales[r] = quantize((const T*)a.weight + std::min(column + r, a.columns - 1) * a.weight_stride, bytes, scratch + 8 * words);
      as_words(bytes, words, scratch + r * words, -128);
    }
    for (Index i = 0; i < words; i += 8) transpose(scratch + i, words, panel + i * kPanel, kPanel);
  }
};
