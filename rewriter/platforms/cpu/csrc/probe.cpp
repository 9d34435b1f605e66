// The register tile with pairs of bf16 numbers and with fp32 numbers, on operands that stay in L1, for a race.
#include "simd.h"

template <Product P>
__attribute__((noinline)) static void multiply(int tiles) {
  constexpr Index kDepth = 96;
  static Word rows[kTileRows * kDepth], panel[kDepth * kPanel], sums[kTileRows * kPanel];
  for (int i = 0; i < tiles; ++i) {
    asm volatile("" : : "r"(rows), "r"(panel), "r"(sums) : "memory");  // keeps the loop from being optimized away
    tile<P, kTileRows>(rows, kDepth, 1, panel, kDepth, [](int r, int v, Floats sum) { at(sums + r * kPanel + v * kLanes) = sum; });
  }
}

// A pair is two products, so both do the same work.
extern "C" void with_pairs() { multiply<Product::kBFloat16s>(1000); }
extern "C" void with_floats() { multiply<Product::kFloats>(2000); }
