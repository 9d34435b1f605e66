// Flash attention: softmax(Q K^T * scale) V without the whole score matrix, with fp32 sums.
//
// It works on the transposes, S^T = K Q^T and O^T = V^T P^T, so that each vector lane is one query:
// the softmax then needs no sum across lanes, and P^T comes out as the panel that the second product reads.
// Masked keys are left out when K and V are packed, so padding costs nothing.
// With scores in int8, the keys are centred, and each query and each key has a scale. The softmax and V stay as they are.
// In causal attention a panel of queries stops at its last query's key, which halves the work.
#pragma once

#include <array>
#include <cfloat>
#include <vector>

#include "strided.h"

struct AttentionArgs {
  Strided query, key, value, out;  // [batch, head, token, channel]
  const bool* keep;  // [batch, keys], or null
  Index batches, heads, key_heads, queries, keys, size, causal, int8, vnni, threads;  // `causal` rules out `keep`
  double scale;
};

// The positions of each sample's keys that are not masked.
inline std::vector<std::vector<Index>> kept_keys(const AttentionArgs& a) {
  std::vector<std::vector<Index>> kept(a.batches);
  for (Index b = 0; b < a.batches; ++b)
    for (Index t = 0; t < a.keys; ++t)
      if (!a.keep || a.keep[b * a.keys + t]) kept[b].push_back(t);
  return kept;
}

constexpr Index kMaxSize = 256;  // of a head
using Means = std::vector<std::array<float, kMaxSize>>;

// The mean key of each sample's heads. It adds one number to all of a query's scores, which the softmax ignores.
// In causal attention it stays zero, since a later key must not reach an earlier query.
template <class T>
Means mean_keys(const AttentionArgs& a, const std::vector<std::vector<Index>>& kept) {
  Means means(a.batches * a.key_heads);
  if (a.causal) return means;
#pragma omp parallel for num_threads(a.threads)
  for (Index unit = 0; unit < Index(means.size()); ++unit) {
    const Index b = unit / a.key_heads;
    const float share = 1.f / std::max<Index>(kept[b].size(), 1);
    for (Index token : kept[b])
      for_vectors(a.size, [&](Index c, Index count) LAMBDA_INLINE {
        at(means[unit].data() + c) += load(a.key.row<const T>(b, unit % a.key_heads, token) + c, count) * share;
      });
  }
  return means;
}

// A query, or a key less its mean, in int8. Returns the scale, which is NaN unless the row is finite.
template <class T>
INLINE float quantize_head(const T* row, const float* mean, Index size, int8_t* out) {
  Floats x[kMaxSize / kLanes], tops = {}, flaws = {};
  for_vectors(size, [&](Index c, Index count) LAMBDA_INLINE {
    const Floats centred = x[c / kLanes] = load(row + c, count) - (mean ? at(mean + c) : Floats{});
    tops = larger(larger(centred, -centred), tops), flaws += centred * 0;
  });
  const float scale = std::max(largest_of(tops), 1e-30f) / 127 + sum_of(flaws);
  for (Index c = 0; c < size; c += kLanes) store(out + c, x[c / kLanes] * (1 / scale));
  return scale;
}

template <class T, Product Scores = kProductOf<T>>
class Attention {
  static constexpr bool kVnni = Scores == Product::kBytes, kInt8 = kVnni || Scores == Product::kShorts;
  static constexpr bool kPairs = kProductOf<T> == Product::kBFloat16s;
  static constexpr Index kPerWord = kPairs ? 2 : 1;
  static constexpr Index kKeyBlock = 192;   // a block of K, then of V, is read from L2 by every panel
  static constexpr Index kQueryBlock = 192;  // the most in one task

  const AttentionArgs& a;
  const Index depth = a.size / (kVnni ? 4 : kInt8 ? 2 : kPerWord);  // words in a row of Q or K
  const Index key_blocks = ceil_div(a.keys, kKeyBlock);
  const Index group = a.heads / a.key_heads;
  // With few heads the tasks get smaller, so that every thread has several.
  const Index tasks_per_head = ceil_div(4 * a.threads, a.batches * a.heads);
  const Index query_block = std::min(kQueryBlock, round_up(ceil_div(a.queries, tasks_per_head), kPanel));
  const Index query_blocks = ceil_div(a.queries, query_block);
  // A block has its keys, then in int8 their scales and shifts, and then its values.
  const Index key_words = kKeyBlock * (depth + 2 * kInt8), block_words = key_words + kKeyBlock * a.size / kPerWord;
  // Key heads are packed a wave at a time: enough of them to keep every thread busy, and no more.
  const Index wave = std::min(a.batches * a.key_heads, ceil_div(16 * a.threads, group * query_blocks));
  const Index thread_words = kQueryBlock * (depth + a.size + 3) + kKeyBlock * kPanel;
  const Index packed_words = wave * key_blocks * block_words;

 public:
  explicit Attention(const AttentionArgs& args) : a(args) {}

  Index workspace_words() const { return packed_words + a.threads * thread_words; }

  void run(Word* workspace) const {
    const Index units = a.batches * a.key_heads;
    const std::vector<std::vector<Index>> kept = kept_keys(a);
    const Means means = kInt8 ? mean_keys<T>(a, kept) : Means();

#pragma omp parallel num_threads(a.threads)
    for (Index first = 0; first < units; first += wave) {
      const Index count = std::min(wave, units - first);
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < count * key_blocks; ++task) {
        const Index unit = first + task / key_blocks, b = unit / a.key_heads;
        pack_keys(b, unit % a.key_heads, kept[b], kInt8 ? means[unit].data() : nullptr, task % key_blocks * kKeyBlock,
                  workspace + task * block_words);
      }
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < count * group * query_blocks; ++task) {
        const Index slot = task / (group * query_blocks), b = (first + slot) / a.key_heads;
        const Index head = (first + slot) % a.key_heads * group + task / query_blocks % group;
        attend(b, head, task % query_blocks * query_block, kept[b].size(), workspace + slot * key_blocks * block_words,
               workspace + packed_words + omp_get_thread_num() * thread_words);
      }
    }
  }

 private:
  void pack_row(const T* row, Word* words) const {
    if constexpr (kPairs) std::memcpy(words, row, a.size * sizeof(T));
    else for (Index c = 0; c < a.size; c += kLanes) store((float*)words + c, load(row + c, a.size - c), a.size - c);
  }

  // VNNI takes the queries unsigned. Without it both are widened to 16 bits. Returns the scale.
  float pack_int8(const T* row, const float* mean, uint8_t flip, Word* words) const {
    int8_t bytes[kMaxSize];
    const float scale = quantize_head(row, mean, a.size, bytes);
    for (Index c = 0; c < a.size; c += 8) {
      const __m128i eight = _mm_loadl_epi64((const __m128i*)(bytes + c));
      if constexpr (kVnni) _mm_storel_epi64((__m128i*)(words + c / 4), eight ^ _mm_set1_epi8(flip));
      else _mm_storeu_si128((__m128i*)(words + c / 2), _mm_cvtepi8_epi16(eight));
    }
    return scale;
  }

  void pack_int8_key(const T* row, const float* mean, Index k, Word* packed) const {
    packed[kKeyBlock * depth + k] = pack_int8(row, mean, 0, packed + k * depth);
    int32_t shift = 0;  // what making the queries unsigned adds to each sum
    for (Index c = 0; kVnni && c < a.size; ++c) shift += 128 * ((const int8_t*)(packed + k * depth))[c];
    packed[kKeyBlock * (depth + 1) + k] = shift;  // as with the sums, fp32 holds it exactly
  }

  // A head's rows lie pages apart, where the CPU does not look ahead by itself.
  INLINE void prefetch_row(const Strided& x, Index b, Index head, Index token, Index tokens) const {
    for (Index c = 0; token < tokens && c < a.size; c += 64 / sizeof(T)) __builtin_prefetch(x.row<const T>(b, head, token) + c);
  }

  // K as [key][word]. V as [tile of channels][key word][channel in tile], the order in which it is read.
  void pack_keys(Index b, Index head, const std::vector<Index>& kept, const float* mean, Index first, Word* packed) const {
    const Index count = std::clamp<Index>(Index(kept.size()) - first, 0, kKeyBlock);
    const T zeros[kMaxSize] = {};
    auto row = [&](const Strided& x, Index k) { return k < count ? x.row<const T>(b, head, kept[first + k]) : zeros; };
    for (Index k = 0; k < round_up(count, kTileRows); ++k) {
      if constexpr (kInt8) pack_int8_key(row(a.key, k), mean, k, packed);
      else pack_row(row(a.key, k), packed + k * depth);
    }
    for (Index word = 0; word < ceil_div(count, kPerWord); ++word) {
      Word words[kMaxSize];
      if constexpr (kPairs) {
        const T *even = row(a.value, 2 * word), *odd = row(a.value, 2 * word + 1);
        for (Index c = 0; c < a.size; c += kLanes)
          at(words + c) = (Floats)((Words)load(even + c, a.size - c) >> 16 | (Words)load(odd + c, a.size - c));
      } else {
        pack_row(row(a.value, word), words);
      }
      for_channel_tiles([&](auto rows, Index c) {
        std::memcpy(packed + key_words + c * (kKeyBlock / kPerWord) + word * rows, words + c, rows * sizeof(Word));
      });
    }
  }

  // An even size is tiles of 6 and up to two tiles of 4, which still keep the multipliers busy.
  template <class Body>
  INLINE void for_channel_tiles(Body body) const {
    const Index fours = a.size % 6 == 0 ? 0 : a.size % 6 == 4 ? 1 : 2;
    Index c = 0;
    for (; c < a.size - 4 * fours; c += 6) body(std::integral_constant<int, 6>{}, c);
    for (; c < a.size; c += 4) body(std::integral_constant<int, 4>{}, c);
  }

  struct Panel {  // the state of kPanel queries; each row has one word for each of them
    Word *query, *out, *top, *total, *factor;
  };

  void attend(Index b, Index head, Index first, Index keys, const Word* packed, Word* scratch) const {
    const Index count = std::min(query_block, a.queries - first), panels = ceil_div(count, kPanel);
    Word* scores = scratch + kQueryBlock * (depth + a.size + 3);
    auto panel = [&](Index p) {
      Word* base = scratch + p * kPanel * (depth + a.size + 3);
      Word* out = base + depth * kPanel;
      return Panel{base, out, out + a.size * kPanel, out + (a.size + 1) * kPanel, out + (a.size + 2) * kPanel};
    };

    std::memset(scratch, 0, panels * kPanel * (depth + a.size + 3) * sizeof(Word));
    for (Index p = 0; p < panels; ++p) std::fill_n(panel(p).top, kPanel, -FLT_MAX);
    Word rows[8][kMaxSize] = {};  // eight queries at a time turn into columns, and their results back into rows
    for (Index q = 0; q < count; q += 8) {
      for (Index i = 0; i < std::min<Index>(8, count - q); ++i) {
        prefetch_row(a.query, b, head, first + q + i + 8, a.queries);
        const T* row = a.query.row<const T>(b, head, first + q + i);
        if constexpr (kInt8) panel(q / kPanel).factor[q % kPanel + i] = pack_int8(row, nullptr, 128, rows[i]) * float(a.scale * M_LOG2E);
        else pack_row(row, rows[i]);
      }
      // Where this goes past the depth, it writes zeros over the zeros of `out`.
      for (Index c = 0; c < depth; c += 8) transpose(rows[0] + c, kMaxSize, panel(q / kPanel).query + c * kPanel + q % kPanel, kPanel);
    }

    for (Index k = 0; k < keys; k += kKeyBlock, packed += block_words)
      for (Index p = 0; p < panels; ++p) {
        const Index diagonal = a.causal ? first + p * kPanel - k : kKeyBlock;  // the first query's own key
        const Index seen = std::min({kKeyBlock, keys - k, diagonal + kPanel});
        if (seen > 0) add_keys(panel(p), packed, seen, diagonal, scores);
      }

    for (Index q = 0; q < count; ++q) {
      const Panel state = panel(q / kPanel);
      const float total = state.total[q % kPanel], factor = total == 0 ? 0 : 1 / total;  // no keys give zeros
      for (Index c = 0; q % 8 == 0 && c < a.size; c += 8) transpose(state.out + c * kPanel + q % kPanel, kPanel, rows[0] + c, kMaxSize);
      prefetch_row(a.out, b, head, first + q + 8, a.queries);
      T* out = a.out.row<T>(b, head, first + q);
      for (Index c = 0; c < a.size; c += kLanes) store(out + c, at(rows[q % 8] + c) * factor, a.size - c);
    }
  }

  // One step of the online softmax, in base 2.
  void add_keys(Panel state, const Word* packed, Index count, Index diagonal, Word* scores) const {
    score(state, packed, count, scores);
    for (Index k = std::max<Index>(diagonal + 1, 0); k < count; ++k)
      std::fill_n(scores + k * kPanel, k - diagonal, -INFINITY);  // for the queries that come before this key
    Floats decay[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) decay[v] = weigh(scores + v * kLanes, count, at(state.top + v * kLanes), at(state.total + v * kLanes));
    accumulate(state.out, packed + key_words, scores, ceil_div(count, kPerWord), decay);
  }

  __attribute__((noinline)) void score(Panel state, const Word* keys, Index count, Word* scores) const {
    const float factor = a.scale * M_LOG2E;
    const Word *scales = keys + kKeyBlock * depth, *shifts = scales + kKeyBlock, *factors = state.factor;
    for (Index k = 0; k < count; k += kTileRows)
      tile<Scores, kTileRows>(keys + k * depth, depth, 1, state.query, depth, [=](int r, int v, Floats s) {
        if constexpr (kInt8) s = __builtin_convertvector((Ints)s, Floats);
        if constexpr (kVnni) s -= shifts[k + r];
        at(scores + (k + r) * kPanel + v * kLanes) = kInt8 ? s * scales[k + r] * at(factors + v * kLanes) : s * factor;
      });
    std::fill(scores + count * kPanel, scores + round_up(count, kTileRows) * kPanel, -INFINITY);
  }

  // Turns one vector's scores into weights, in place. Returns the factor by which older weights shrink.
  __attribute__((noinline)) static Floats weigh(Word* scores, Index count, Floats& top, Floats& total) {
    Floats even_top = top, odd_top = top, sum = {};
    for (Index k = 0; k < count; k += 2) {
      even_top = larger(at(scores + k * kPanel), even_top);
      odd_top = larger(at(scores + (k + 1) * kPanel), odd_top);
    }
    const Floats new_top = larger(even_top, odd_top), decay = exp2(top - new_top);
    for (Index k = 0; k < count; k += 2) {
      const Floats even = exp2(at(scores + k * kPanel) - new_top), odd = exp2(at(scores + (k + 1) * kPanel) - new_top);
      sum += even + odd;
      if constexpr (kPairs) {
        at(scores + k / 2 * kPanel) = pair_of(even, odd);
      } else {
        at(scores + k * kPanel) = even;
        at(scores + (k + 1) * kPanel) = odd;
      }
    }
    top = new_top;
    total = total * decay + sum;
    return decay;
  }

  // Weights lie in [0, 1], where rounding a tie upwards is as good as rounding it to even. A NaN stays in the total.
  static INLINE Floats pair_of(Floats even, Floats odd) {
    return (Floats)(((Words)even + 0x8000) >> 16 | (((Words)odd + 0x8000) & 0xffff0000));
  }

  __attribute__((noinline)) void accumulate(Word* out, const Word* values, const Word* weights, Index words, const Floats* decay) const {
    for_channel_tiles([&](auto rows, Index c) LAMBDA_INLINE {
      tile<kProductOf<T>, rows>(values + c * (kKeyBlock / kPerWord), 1, rows, weights, words, [=](int r, int v, Floats sum) {
        Floats& old = at(out + (c + r) * kPanel + v * kLanes);
        old = old * decay[v] + sum;
      });
    });
  }
};
