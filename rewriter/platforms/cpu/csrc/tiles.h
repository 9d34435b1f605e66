// Intel's matrix tiles (AMX), and blocks of 32 by 32 sums on them.
//
// Without -mamx-tile the instructions are emulated, which is how the tests run the same kernels on any CPU.
#pragma once

#include "simd.h"

static_assert(kLanes == 16, "a row of a tile is one vector");

// In memory a tile is one contiguous kilobyte. As a first operand it has a row for each row of the result. As a second
// it has a column of words for each column.
struct alignas(64) Tile { Floats rows[16]; };
struct Step { Tile halves[2]; };                   // 32 rows or columns of an operand, 64 bytes deep
struct alignas(64) Sums { Floats rows[32][2]; };  // fp32 or int32

#ifdef __AMX_TILE__
// The compiler's own intrinsics do not declare which memory they read.
struct Tiles {
  Tiles() {  // other libraries release the tiles, so each entry configures them
    struct alignas(64) { uint8_t palette, start, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {1};
    for (int t = 0; t < 8; ++t) shapes.bytes[t] = 64, shapes.rows[t] = 16;
    asm volatile("ldtilecfg %0" ::"m"(shapes) : "memory");
  }
  ~Tiles() { asm volatile("tilerelease" ::: "memory"); }
};

template <int T>
INLINE void tile_zero() { asm volatile("tilezero %%tmm%c0" ::"i"(T) : "memory"); }

template <int T, bool kStreams = false>
INLINE void tile_load(const void* p, Index stride = 64) {
  if constexpr (kStreams) asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"i"(T), "r"(p), "r"(stride) : "memory");
  else asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(T), "r"(p), "r"(stride) : "memory");
}

template <int T>
INLINE void tile_store(void* p, Index stride) { asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(T), "r"(p), "r"(stride) : "memory"); }

// C += A B. As bytes, both are signed.
template <Product P, int C, int A, int B>
INLINE void tile_multiply() {
  if constexpr (P == Product::kBytes) asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B) : "memory");
  else asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B) : "memory");
}
#else
struct Tiles {
  static inline thread_local Tile* registers = nullptr;  // so an instruction faults unless its thread has configured them
  Tile own[8];
  Tiles() { registers = own; }
  ~Tiles() { registers = nullptr; }
};

template <int T>
INLINE void tile_zero() { Tiles::registers[T] = {}; }

template <int T, bool kStreams = false>
INLINE void tile_load(const void* p, Index stride = 64) {
  for (int r = 0; r < 16; ++r) std::memcpy(&Tiles::registers[T].rows[r], (const char*)p + r * stride, 64);
}

template <int T>
INLINE void tile_store(void* p, Index stride) {
  for (int r = 0; r < 16; ++r) std::memcpy((char*)p + r * stride, &Tiles::registers[T].rows[r], 64);
}

template <Product P>
__attribute__((noinline)) void emulate_multiply(Tile& c, const Tile& a, const Tile& b) {
  for (int r = 0; r < 16; ++r)
    for (int k = 0; k < 16; ++k) {
      const Words word = ((Words)a.rows[r])[k] + Words{};
      if constexpr (P != Product::kBytes) c.rows[r] = multiply_add<P>(c.rows[r], (Floats)word, b.rows[k]);
      for (int shift = 0; P == Product::kBytes && shift < 32; shift += 8)
        c.rows[r] = (Floats)((Words)c.rows[r] + (Words)(((Ints)(word << shift) >> 24) * ((Ints)((Words)b.rows[k] << shift) >> 24)));
    }
}

template <Product P, int C, int A, int B>
INLINE void tile_multiply() { emulate_multiply<P>(Tiles::registers[C], Tiles::registers[A], Tiles::registers[B]); }
#endif

// Tiles 0 to 3 hold a block's sums, 4 and 5 its rows, and 6 and 7 its columns.
INLINE void zero_sums() { tile_zero<0>(), tile_zero<1>(), tile_zero<2>(), tile_zero<3>(); }

INLINE void load_sums(const Sums& s) {
  tile_load<0>(&s.rows[0][0], 128), tile_load<1>(&s.rows[0][1], 128);
  tile_load<2>(&s.rows[16][0], 128), tile_load<3>(&s.rows[16][1], 128);
}

INLINE void store_sums(Sums& s) {
  tile_store<0>(&s.rows[0][0], 128), tile_store<1>(&s.rows[0][1], 128);
  tile_store<2>(&s.rows[16][0], 128), tile_store<3>(&s.rows[16][1], 128);
}

// meanwhile() comes after each of the four multiplications, for vector work to run beside them.
// The columns stream past L1, and the rows do unless they are to be used again.
template <Product P, bool kStreamsRows, class Meanwhile>
INLINE void add_step(const Step& rows, const Step& columns, Meanwhile meanwhile) {
  tile_load<4, kStreamsRows>(&rows.halves[0]), tile_load<6, true>(&columns.halves[0]);
  tile_multiply<P, 0, 4, 6>(), meanwhile();
  tile_load<7, true>(&columns.halves[1]);
  tile_multiply<P, 1, 4, 7>(), meanwhile();
  tile_load<5, kStreamsRows>(&rows.halves[1]);
  tile_multiply<P, 2, 5, 6>(), meanwhile();
  tile_multiply<P, 3, 5, 7>(), meanwhile();
}

// Up to 64 bytes; the rest are zero.
INLINE Floats load_bytes(const char* p, Index count) {
  Floats x = {};
  if (count >= 64) std::memcpy(&x, p, 64);
  else if (count > 0) std::memcpy(&x, p, count);
  return x;
}

// a[first], b[first], a[first + 1], ...
INLINE Floats zipped(Floats a, Floats b, int first) {
  const Ints from = Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + first;
#ifdef __AVX512F__
  return (Floats)_mm512_permutex2var_ps((__m512)a, (__m512i)from, (__m512)b);
#else
  Words words;
  for (int i = 0; i < 16; ++i) words[i] = ((Words)(from[i] < 16 ? a : b))[from[i] % 16];
  return (Floats)words;
#endif
}

// row(i) gives the 64 bytes of each of 16 rows.
template <class Row>
INLINE void pack_rows(Tile& tile, Row row) {
  _Pragma("GCC unroll 16") for (int i = 0; i < 16; ++i) tile.rows[i] = row(i);
}

// Zipping the upper half with the lower four times is a transposition.
template <class Row>
INLINE void pack_columns(Tile& tile, Row row) {
  Floats x[2][16];
  _Pragma("GCC unroll 16") for (int i = 0; i < 16; ++i) x[0][i] = row(i);
  UNROLL for (int round = 0; round < 4; ++round)
    UNROLL for (int i = 0; i < 8; ++i) {
      const Floats upper = x[round % 2][i], lower = x[round % 2][i + 8];
      x[1 - round % 2][2 * i] = zipped(upper, lower, 0), x[1 - round % 2][2 * i + 1] = zipped(upper, lower, 8);
    }
  pack_rows(tile, [&](int i) LAMBDA_INLINE { return x[0][i]; });
}

// 32 numbers in bf16, rounded to the nearest even.
INLINE Floats as_bf16(Floats first, Floats second) {
#ifdef __AVX512BF16__
  return (Floats)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first);
#else
  BFloat16 halves[32];
  store(halves, first), store(halves + 16, second);
  return load_bytes((const char*)halves, 64);
#endif
}
