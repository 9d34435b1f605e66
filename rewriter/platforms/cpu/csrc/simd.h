// Vectors, number formats and the register tile that the kernels share.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

using Index = int64_t;

// LANES (8 or 16) and BF16_PAIRS (0 or 1) come from the command line. Any choice builds for any
// CPU with AVX2, which is how the tests cover the AVX-512 tilings on machines without it.
constexpr int kLanes = LANES;
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes / 4;  // 12 of 16 registers, or 24 of 32
constexpr int kPanel = kTileVectors * kLanes;

typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
typedef float Word __attribute__((may_alias));  // one fp32 number, or two bf16 ones

INLINE Floats& at(Word* p) { return *reinterpret_cast<Floats*>(p); }
INLINE Floats at(const Word* p) { return *reinterpret_cast<const Floats*>(p); }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // b, if either is NaN
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// 2^x for x up to 127, to about one fp32 ulp. Zero below -126.5, and NaN for NaN.
INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 12582912.f + 127.f;  // adding it leaves round(x) + 127 in the low bits
  x = larger(splat(-127.f), x);
  Floats shifted = x + kRounder;
  Floats f = x - (shifted - kRounder);
  Floats p = splat(1.5353362e-4f);
  p = p * f + 1.3398874e-3f;
  p = p * f + 9.6184374e-3f;
  p = p * f + 5.5503325e-2f;
  p = p * f + 2.4022648e-1f;
  p = p * f + 6.9314720e-1f;
  p = p * f + 1.f;
  return p * (Floats)((Words)shifted << 23);
}

// y * sigmoid(2u), where u is tanh's argument.
INLINE Floats gelu(Floats y) {
  constexpr float kLinear = -2 * 0.7978845608028654 * M_LOG2E, kCubic = kLinear * 0.044715;
  const Floats exponent = y * (kLinear + kCubic * y * y);
  return exponent > 126 ? y * 0 : y / (1 + exp2(exponent));
}

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

INLINE Floats load(const float* p) { return at(p); }
INLINE void store(float* p, Floats x) { at(p) = x; }

INLINE Floats load(const BFloat16* p) {
#if LANES == 8
  return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)) << 16);
#elif defined(__AVX512F__)  // GCC makes several instructions of each portable conversion
  return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)) << 16);
#else
  return (Floats)(__builtin_convertvector(*(const Shorts*)p, Words) << 16);
#endif
}

// Rounds to the nearest even bf16, which ends up in the high half of each word.
INLINE Words round_to_bf16(Floats x) { return (Words)x + 0x7fff + (((Words)x >> 16) & 1); }

INLINE void store(BFloat16* p, Floats x) {
  Words rounded = x == x ? round_to_bf16(x) : (Words)splat(NAN);
#if defined(__AVX512F__) && LANES == 16
  *(Shorts*)p = (Shorts)_mm512_cvtepi32_epi16((__m512i)(rounded >> 16));
#else
  *(Shorts*)p = __builtin_convertvector(rounded >> 16, Shorts);
#endif
}

INLINE Floats load(const Float16* p) {
  Floats x;
  for (int i = 0; i < kLanes; i += 8) _mm256_storeu_ps((float*)&x + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(p + i))));
  return x;
}

INLINE void store(Float16* p, Floats x) {
  for (int i = 0; i < kLanes; i += 8)
    _mm_storeu_si128((__m128i*)(p + i), _mm256_cvtps_ph(_mm256_loadu_ps((float*)&x + i), _MM_FROUND_TO_NEAREST_INT));
}

// Rounds to the nearest even. The numbers must fit.
INLINE void store(int8_t* p, Floats x) {
#if defined(__AVX512F__) && LANES == 16
  _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32((__m512)x)));
#else
  for (int i = 0; i < kLanes; i += 8) {
    const __m256i ints = _mm256_cvtps_epi32(_mm256_loadu_ps((const float*)&x + i));
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
    _mm_storel_epi64((__m128i*)(p + i), _mm_packs_epi16(shorts, shorts));
  }
#endif
}

// The first `count` lanes only; the rest load as zero.
template <class T>
INLINE Floats load(const T* p, Index count) {
  if (count >= kLanes) return load(p);
  T padded[kLanes] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* p, Floats x, Index count) {
  if (count >= kLanes) return store(p, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(p, padded, count * sizeof(T));
}

// body(offset, count) for each vector of a row. The count is a constant in all but the last.
template <class Body>
INLINE void for_vectors(Index size, Body body) {
  Index c = 0;
  for (; c + kLanes <= size; c += kLanes) body(c, kLanes);
  if (c < size) body(c, size - c);
}

INLINE Floats first_lanes(Floats x, Index count) {
  for (Index lane = count; lane < kLanes; ++lane) x[lane] = 0;
  return x;
}

INLINE float sum_of(Floats x) {
  __m128 sum = {};
  for (int i = 0; i < kLanes; i += 4) sum += _mm_loadu_ps((const float*)&x + i);
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// It passes over NaN.
INLINE float largest_of(Floats x) {
  __m128 top = _mm_set1_ps(-INFINITY);
  for (int i = 0; i < kLanes; i += 4) top = _mm_max_ps(_mm_loadu_ps((const float*)&x + i), top);
  return std::max(std::max(top[0], top[1]), std::max(top[2], top[3]));
}

// An 8 by 8 block.
INLINE void transpose(const Word* from, Index from_stride, Word* to, Index to_stride) {
  __m256 twos[8], fours[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    const __m256 upper = _mm256_loadu_ps(from + i * from_stride), lower = _mm256_loadu_ps(from + (i + 1) * from_stride);
    twos[i] = _mm256_unpacklo_ps(upper, lower);
    twos[i + 1] = _mm256_unpackhi_ps(upper, lower);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const int pair = i / 2 * 4 + i % 2;
    fours[2 * i] = _mm256_shuffle_ps(twos[pair], twos[pair + 2], 0x44);
    fours[2 * i + 1] = _mm256_shuffle_ps(twos[pair], twos[pair + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    _mm256_storeu_ps(to + i * to_stride, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
    _mm256_storeu_ps(to + (i + 4) * to_stride, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
  }
}

// What a word holds. The integer kinds have int32 sums.
enum class Product { kFloats, kBFloat16s, kShorts, kBytes };

template <class T>
constexpr Product kProductOf = BF16_PAIRS && std::is_same_v<T, BFloat16> ? Product::kBFloat16s : Product::kFloats;

// sum + a * b, where the products of all the numbers in a word count. As bytes, a is signed and b is not.
template <Product P>
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
  if constexpr (P == Product::kFloats) return sum + a * b;
#ifdef __AVX512BW__
  if constexpr (P == Product::kBytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
    return sum;
  }
#endif
#if defined(__AVX512BW__) || LANES == 8
  if constexpr (P == Product::kShorts) {  // vpmaddubsw would take bytes, but its sums saturate
    Floats products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
  }
#endif
  if constexpr (P == Product::kBytes || P == Product::kShorts) {
    constexpr int kBits = P == Product::kBytes ? 8 : 16;
    for (int shift = 0; shift < 32; shift += kBits) {
      const Words left = (Words)a << shift, right = (Words)b << shift;
      const Ints factor = P == Product::kBytes ? (Ints)(right >> 24) : (Ints)right >> 16;
      sum = (Floats)((Words)sum + (Words)(((Ints)left >> (32 - kBits)) * factor));
    }
    return sum;
  }
#if defined(__AVX512BF16__) && LANES == 16
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // with the intrinsic, GCC spills a tile's sums
  return sum;
#else
  sum += (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000);
  return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
#endif
}

// The register tile: finish(row, lane, a[row, :] . panel[:, lane...]) for `Rows` rows and a panel's first `Vectors`.
// A panel is `depth` rows of kPanel words. meanwhile() comes before every kStretch of them, to spread prefetches out.
constexpr Index kStretch = 1024 / kPanel;

template <Product P, int Rows, int Vectors = kTileVectors, class Finish, class Meanwhile>
INLINE void tile(const Word* a, Index row_stride, Index depth_stride, const Word* panel, Index depth, Finish finish, Meanwhile meanwhile) {
  Floats sums[Rows][Vectors] = {};
  auto step = [&]() LAMBDA_INLINE {
    Floats b[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) b[v] = at(panel + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      uint32_t bits;  // broadcast as an integer: a word of several numbers is no float to do arithmetic on
      std::memcpy(&bits, a + r * row_stride, sizeof bits);
      Floats word = (Floats)(bits + Words{});
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<P>(sums[r][v], word, b[v]);
    }
    a += depth_stride, panel += kPanel;
  };
  for (; depth >= kStretch; depth -= kStretch) {
    meanwhile();
    _Pragma("GCC unroll 4") for (Index k = 0; k < kStretch; ++k) step();
  }
  for (; depth > 0; --depth) step();
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) finish(r, v, sums[r][v]);
}

template <Product P, int Rows, class Finish>
INLINE void tile(const Word* a, Index row_stride, Index depth_stride, const Word* panel, Index depth, Finish finish) {
  tile<P, Rows>(a, row_stride, depth_stride, panel, depth, finish, [] {});
}

// Fetches some rows into L2, a line at each call. All at once would stall the multipliers until they had come.
struct Prefetch {
  const char* row;
  Index rows, bytes, stride, offset = 0;

  template <class T>
  Prefetch(const T* first, Index rows, Index count, Index stride)
      : row((const char*)first), rows(rows), bytes(count * sizeof(T)), stride(stride * sizeof(T)) {}

  INLINE void operator()() {
    if (rows <= 0) return;
    __builtin_prefetch(row + offset, 0, 2);
    if ((offset += 64) >= bytes) row += stride, offset = 0, --rows;
  }
};

// What each entry point does. It returns how many words of workspace the kernel needs, and runs it if it is given them.
template <class Kernel>
static Index launch(const Kernel& kernel, Word* workspace) {
  if (workspace) kernel.run(workspace);
  return kernel.workspace_words();
}
