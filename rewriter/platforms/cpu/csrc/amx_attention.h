// Flash attention in bf16 on AMX, with the scores in bf16 or int8. It takes what attention.h takes.
//
// The softmax of one block of 32 by 32 scores runs between the tile instructions of the next. It keeps no running
// maximum: a row's offset is the largest score of its first block. bf16 has fp32's range, so that loses nothing until a
// sum overflows. A block of queries in which one does is made again, with the true maximum of each row.
#pragma once

#include "attention.h"
#include "tiles.h"

// 2^x to 1e-4, which is far below bf16's rounding.
INLINE Floats rough_exp2(Floats x) {
#ifdef __AVX512DQ__
  const Floats f = (Floats)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  Floats f, whole;
  for (int i = 0; i < kLanes; ++i) f[i] = std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]), whole[i] = std::exp2(std::floor(x[i]));
#endif
  const Floats power = ((0.07802452f * f + 0.22606716f) * f + 0.69583356f) * f + 0.99992522f;
#ifdef __AVX512DQ__
  return (Floats)_mm512_scalef_ps((__m512)power, (__m512)x);
#else
  return power * whole;
#endif
}

template <bool kInt8>
class AmxAttention {
  using T = BFloat16;
  static constexpr Product kPairs = Product::kBFloat16s, kScores = kInt8 ? Product::kBytes : kPairs;
  static constexpr Index kChunk = 8;   // blocks of 32 keys between two products with V
  static constexpr Index kSpan = 32;   // blocks of keys that stay in L2 while a task's queries pass
  static constexpr Index kGroup = 22;  // the most blocks of 32 queries in a task
  static constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  struct alignas(64) Queries {  // the state of 32; their steps and then their sums follow it
    Floats totals[32];
    float offsets[32], factors[32];  // a weight is 2^(score * factor - offset)
    Index first, keys;  // it sees this many
  };

  struct Keys {  // of one head
    Step *keys, *values;  // [block][step] and [32 channels][block]
    Floats* scales;       // of int8 keys: two vectors for each block
  };

  const AttentionArgs& a;
  const Index steps = ceil_div(a.size, 32), score_steps = ceil_div(a.size, kInt8 ? 64 : 32);
  const Index key_blocks = ceil_div(a.keys, 32), query_blocks = ceil_div(a.queries, 32);
  const Index group = a.heads / a.key_heads;
  // With few heads the tasks get smaller, so that every thread has several.
  const Index wanted_tasks = std::max(ceil_div(query_blocks, kGroup), ceil_div(4 * a.threads, a.batches * a.heads));
  const Index task_blocks = ceil_div(query_blocks, wanted_tasks), tasks = ceil_div(query_blocks, task_blocks);
  // Key heads are packed a wave at a time: enough of them to keep every thread busy, and no more.
  const Index wave = std::min(a.batches * a.key_heads, ceil_div(16 * a.threads, group * tasks));
  const Index head_steps = key_blocks * (score_steps + steps) + ceil_div(key_blocks, 16);
  const Index queries_bytes = sizeof(Queries) + score_steps * sizeof(Step) + steps * sizeof(Sums);
  const float factor = a.scale * M_LOG2E, sign = factor < 0 ? -1 : 1;

 public:
  explicit AmxAttention(const AttentionArgs& args) : a(args) {}

  Index workspace_words() const { return (wave * head_steps * sizeof(Step) + a.threads * task_blocks * queries_bytes) / sizeof(Word); }

  void run(Word* workspace) const {
    const Index units = a.batches * a.key_heads;
    const std::vector<std::vector<Index>> kept = kept_keys(a);
    const Means means = kInt8 ? mean_keys<T>(a, kept) : Means();
    Step* packed = (Step*)workspace;
    auto head_in = [&](Index slot) {
      Step *keys = packed + slot * head_steps, *values = keys + key_blocks * score_steps;
      return Keys{keys, values, (Floats*)(values + key_blocks * steps)};
    };
#pragma omp parallel num_threads(a.threads)
    {
      const Tiles configured;
      char* scratch = (char*)(packed + wave * head_steps) + omp_get_thread_num() * task_blocks * queries_bytes;
      for (Index first = 0; first < units; first += wave) {
        const Index count = std::min(wave, units - first);
#pragma omp for schedule(dynamic, 8)
        for (Index task = 0; task < count * key_blocks; ++task) {
          const Index unit = first + task / key_blocks, b = unit / a.key_heads;
          pack_keys(b, unit % a.key_heads, kept[b], kInt8 ? means[unit].data() : nullptr, task % key_blocks, head_in(task / key_blocks));
        }
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < count * group * tasks; ++task) {
          const Index slot = task / (group * tasks), b = (first + slot) / a.key_heads;
          const Index head = (first + slot) % a.key_heads * group + task / tasks % group;
          attend(b, head, task % tasks * task_blocks, kept[b].size(), head_in(slot), scratch);
        }
      }
    }
  }

 private:
  static INLINE Step* steps_of(Queries& q) { return (Step*)(&q + 1); }
  INLINE Sums* sums_of(Queries& q) const { return (Sums*)(steps_of(q) + score_steps); }

  // 32 channels of a row; zeros if there is none.
  INLINE Floats piece(const T* row, Index step) const { return row ? load_bytes((const char*)(row + 32 * step), 2 * (a.size - 32 * step)) : Floats{}; }

  // A head's rows lie pages apart, where the CPU does not look ahead by itself.
  INLINE void prefetch(const T* row) const {
    for (Index s = 0; row && s < steps; ++s) __builtin_prefetch(row + 32 * s, 0, 2);
  }

  // 32 queries or keys, as the operand of the scores that `pack` makes. In int8, `scales` gets theirs.
  template <class Row, class Pack>
  INLINE void pack_for_scores(Row row, const float* mean, Step* packed, Word* scales, Pack pack) const {
    for (Index half = 0; half < 2; ++half) {
      int8_t bytes[16][kMaxSize];
      for (Index i = 16 * half; kInt8 && i < 16 * half + 16; ++i) scales[i] = row(i) ? quantize_head(row(i), mean, a.size, bytes[i % 16]) : 0;
      for (Index s = 0; s < score_steps; ++s)
        pack(packed[s].halves[half], [&](int i) LAMBDA_INLINE {
          const T* source = row(16 * half + i);
          return kInt8 && source ? load_bytes((const char*)bytes[i] + 64 * s, a.size - 64 * s) : piece(source, s);
        });
    }
  }

  void pack_keys(Index b, Index head, const std::vector<Index>& kept, const float* mean, Index block, Keys packed) const {
    auto row = [&](const Strided& x, Index i) LAMBDA_INLINE {
      return 32 * block + i < Index(kept.size()) ? x.row<const T>(b, head, kept[32 * block + i]) : nullptr;
    };
    if (!row(a.key, 0)) return;
    for (Index i = 32; i < 64; ++i) prefetch(row(a.key, i)), prefetch(row(a.value, i));
    pack_for_scores([&](Index i) LAMBDA_INLINE { return row(a.key, i); }, mean, packed.keys + block * score_steps,
                    (Word*)(packed.scales + 2 * block), [](Tile& tile, auto rows) LAMBDA_INLINE { pack_columns(tile, rows); });
    for (Index s = 0; s < steps; ++s)
      for (Index half = 0; half < 2; ++half) {
        const Index channel = 32 * s + 16 * half;
        auto channels = [&](const T* p) LAMBDA_INLINE { return p && channel < a.size ? (Words)load(p + channel, a.size - channel) : Words{}; };
        pack_rows(packed.values[s * key_blocks + block].halves[half],
                  [&](int i) LAMBDA_INLINE { return (Floats)(channels(row(a.value, 2 * i)) >> 16 | channels(row(a.value, 2 * i + 1))); });
      }
  }

  void attend(Index b, Index head, Index first_block, Index keys, Keys packed, char* scratch) const {
    const Index count = std::min(task_blocks, query_blocks - first_block);
    auto state = [&](Index g) -> Queries& { return *(Queries*)(scratch + g * queries_bytes); };
    for (Index g = 0; g < count; ++g) {
      Queries& q = state(g);
      q.first = 32 * (first_block + g), q.keys = a.causal ? std::min(keys, q.first + 32) : keys;
      auto row = [&](Index i) LAMBDA_INLINE { return q.first + i < a.queries ? a.query.row<const T>(b, head, q.first + i) : nullptr; };
      for (Index i = 32; i < 64; ++i) prefetch(row(i));
      pack_for_scores(row, nullptr, steps_of(q), q.factors, [](Tile& tile, auto rows) LAMBDA_INLINE { pack_rows(tile, rows); });
      start(q, packed, std::min<Index>(q.keys, 32));
      for (Index r = 0; r < 32; ++r) q.factors[r] = kInt8 ? q.factors[r] * factor : factor, q.offsets[r] *= q.factors[r] * sign;
    }
    for (Index span = 0; 32 * span < keys; span += kSpan)
      for (Index g = 0; g < count; ++g) add_keys<false>(state(g), packed, span, span + kSpan);
    for (Index g = 0; g < count; ++g)
      if (Queries& q = state(g); !finish(b, head, q)) {
        start(q, packed, q.keys);
        add_keys<true>(q, packed, 0, key_blocks);
        finish(b, head, q);
      }
  }

  template <class Meanwhile>
  INLINE void score(Queries& q, Keys packed, Index block, Sums& scores, Meanwhile meanwhile) const {
    const Step *queries = steps_of(q), *keys = packed.keys + block * score_steps, *end = queries + score_steps;
    zero_sums();
    for (; queries < end; ++queries, ++keys) add_step<kScores, false>(*queries, *keys, meanwhile);
    store_sums(scores);
  }

  // Sixteen of a row's scores, before its factor.
  static INLINE Floats unscaled(const Sums& scores, Index row, int half, Keys packed, Index block) {
    if constexpr (kInt8) return __builtin_convertvector((Ints)scores.rows[row][half], Floats) * packed.scales[2 * block + half];
    return scores.rows[row][half];
  }

  // How many of a block's keys one of the queries sees. Only its last block has fewer than 32.
  INLINE int seen(const Queries& q, Index row, Index block) const {
    return std::min<Index>((a.causal ? std::min(q.keys, q.first + row + 1) : q.keys) - 32 * block, 32);
  }

  // Clears the sums, and makes each row's offset its largest score among the first keys, before it is scaled.
  void start(Queries& q, Keys packed, Index keys) const {
    std::memset(q.totals, 0, sizeof q.totals), std::memset(sums_of(q), 0, steps * sizeof(Sums));
    Sums scores;
    Floats tops[32];
    for (Index r = 0; r < 32; ++r) tops[r] = splat(-FLT_MAX);
    for (Index block = 0; 32 * block < keys; ++block) {
      score(q, packed, block, scores, [] {});
      for (Index r = 0; r < 32; ++r)
        for (int half = 0; half < 2; ++half)
          tops[r] = kLaneNumbers + 16 * half < seen(q, r, block) ? larger(unscaled(scores, r, half, packed, block) * sign, tops[r]) : tops[r];
    }
    for (Index r = 0; r < 32; ++r) q.offsets[r] = largest_of(tops[r]);
  }

  // With kExact the offsets are not yet scaled: for huge scores, their rounding alone would overflow the weights.
  template <bool kExact>
  __attribute__((noinline)) void add_keys(Queries& q, Keys packed, Index first, Index end) const {
    Sums scores[2];
    Step weights[kChunk];
    const float sign = this->sign;
    const Index rows_at_once = ceil_div(8, score_steps);  // so that a block's 32 are done within the next one's steps
    auto weigh = [&, sign](Index block, Index j, Index r, int count) LAMBDA_INLINE {
      Floats w[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats s = unscaled(scores[j % 2], r, half, packed, block + j);
        w[half] = rough_exp2(kExact ? (s * sign - q.offsets[r]) * (q.factors[r] * sign) : s * q.factors[r] - q.offsets[r]);
        if (count < 32) w[half] = kLaneNumbers + 16 * half < count ? w[half] : Floats{};
      }
      const Floats rounded = as_bf16(w[0], w[1]);  // summing what was rounded cancels much of its error
      q.totals[r] = multiply_add<kPairs>(q.totals[r], rounded, (Floats)(0x3f803f80 + Words{}));
      ((Floats*)&weights[j])[r] = rounded;
    };

    end = std::min(end, ceil_div(q.keys, 32));
    for (Index block = first; block < end; block += kChunk) {
      const Index count = std::min(kChunk, end - block);
      score(q, packed, block, scores[0], [] {});
      for (Index j = 1; j < count; ++j) {
        Index r = 0;
        score(q, packed, block + j, scores[j % 2], [&]() LAMBDA_INLINE {
          for (const Index stop = std::min<Index>(r + rows_at_once, 32); r < stop; ++r) weigh(block, j - 1, r, 32);
        });
      }
      for (Index r = 0; r < 32; ++r) weigh(block, count - 1, r, seen(q, r, block + count - 1));
      for (Index s = 0; s < steps; ++s) {
        const Step* values = packed.values + s * key_blocks + block;
        load_sums(sums_of(q)[s]);
        for (Index j = 0; j < count; ++j) add_step<kPairs, false>(weights[j], values[j], [] {});
        store_sums(sums_of(q)[s]);
      }
    }
  }

  // Stores the results. Returns whether all sums have stayed well within fp32's range.
  bool finish(Index b, Index head, Queries& q) const {
    bool is_sound = true;
    Floats overflows = {};  // zero times infinity is NaN
    for (Index r = 0; r < std::min<Index>(32, a.queries - q.first); ++r) {
      const float total = sum_of(q.totals[r]), share = total == 0 ? 0 : 1 / total;  // no keys give zeros
      is_sound &= total > 0x1p-20f && total < 0x1p80f;
      T* out = a.out.row<T>(b, head, q.first + r);
      for (Index s = 0; s < steps; ++s) {
        const Floats* sums = sums_of(q)[s].rows[r];
        const Floats rounded = as_bf16(sums[0] * share, sums[1] * share);
        overflows += sums[0] * 0 + sums[1] * 0;
        if (a.size - 32 * s >= 32) std::memcpy(out + 32 * s, &rounded, 64);
        else std::memcpy(out + 32 * s, &rounded, 2 * (a.size - 32 * s));
      }
    }
    return is_sound && sum_of(overflows) == 0;
  }
};
