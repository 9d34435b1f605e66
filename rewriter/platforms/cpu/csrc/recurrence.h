// Gated linear attention token by token. A strip of the state stays in L1, which beats any chunked form here.
#pragma once

#include "simd.h"

struct RecurrenceArgs {  // all contiguous fp32
  const float *query, *key, *decay;  // [sequence, token, K]
  const float* value;                // [sequence, token, V]
  float *state, *out;                // [sequence, K, V], updated in place, and [sequence, token, V]
  Index sequences, tokens, key_size, value_size, threads;
  double scale;
};

class Recurrence {
  static constexpr int kVectors = 4;
  static constexpr Index kStrip = kVectors * kLanes;

  const RecurrenceArgs& a;
  const Index strips = ceil_div(a.value_size, kStrip);

 public:
  explicit Recurrence(const RecurrenceArgs& args) : a(args) {}

  Index workspace_words() const { return a.threads * a.key_size * kStrip; }

  void run(Word* workspace) const {
#pragma omp parallel for num_threads(a.threads)
    for (Index task = 0; task < a.sequences * strips; ++task)
      scan(task / strips, task % strips * kStrip, workspace + omp_get_thread_num() * a.key_size * kStrip);
  }

 private:
  void scan(Index sequence, Index first, Word* strip) const {
    const Index bytes = std::min(kStrip, a.value_size - first) * sizeof(float);
    float* state = a.state + sequence * a.key_size * a.value_size + first;
    std::memset(strip, 0, a.key_size * kStrip * sizeof(Word));
    for (Index k = 0; k < a.key_size; ++k) std::memcpy(strip + k * kStrip, state + k * a.value_size, bytes);

    for (Index t = sequence * a.tokens; t < (sequence + 1) * a.tokens; ++t) {
      Floats row[kVectors] = {};
      std::memcpy(row, a.value + t * a.value_size + first, bytes);
      step(t * a.key_size, strip, row);
      std::memcpy(a.out + t * a.value_size + first, row, bytes);
    }

    for (Index k = 0; k < a.key_size; ++k) std::memcpy(state + k * a.value_size, strip + k * kStrip, bytes);
  }

  // `row` comes in as the token's value and goes out as its output.
  INLINE void step(Index offset, Word* strip, Floats* row) const {
    const float *query = a.query + offset, *key = a.key + offset, *decay = a.decay + offset;
    Floats value[kVectors], sums[kVectors] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) value[v] = row[v];
    for (Index k = 0, size = a.key_size; k < size; ++k, strip += kStrip) {
      const Floats q = splat(query[k]), weight = splat(key[k]), kept = splat(decay[k]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats updated = kept * at(strip + v * kLanes) + weight * value[v];
        at(strip + v * kLanes) = updated;
        sums[v] += q * updated;
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) row[v] = sums[v] * float(a.scale);
  }
};
