// A tensor of rank 4 whose last axis is contiguous. An axis that broadcasts has a stride of zero.
#pragma once

#include "simd.h"

struct Strided {
  void* data;
  Index strides[3];

  template <class T>
  T* row(Index i, Index j, Index k) const { return (T*)data + i * strides[0] + j * strides[1] + k * strides[2]; }
};
