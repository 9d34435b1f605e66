// Times the register tile with pairs of bf16 numbers and with fp32 numbers, on operands that stay in L1.
#include "simd.h"

template <Product P>
__attribute__((noinline)) static double seconds() {
  constexpr Index kDepth = 96;
  static Word rows[kTileRows * kDepth], panel[kDepth * kPanel], sums[kTileRows * kPanel];
  const double start = omp_get_wtime();
  for (int i = 0; i < 1000; ++i) {
    asm volatile("" : : "r"(rows), "r"(panel), "r"(sums) : "memory");  // keeps the loop from being optimized away
    tile<P, kTileRows>(rows, kDepth, 1, panel, kDepth, [](int r, int v, Floats sum) { at(sums + r * kPanel + v * kLanes) = sum; });
  }
  return omp_get_wtime() - start;
}

extern "C" int pairs_are_faster() {
  double pairs = INFINITY, singles = INFINITY;
  for (int round = 0; round < 20; ++round) {
    pairs = std::min(pairs, seconds<Product::kBFloat16s>());
    singles = std::min(singles, seconds<Product::kFloats>());
  }
  return pairs < 2 * singles;  // a pair is two products
}
