// Single elements of any floating-point type, for the kernels that also serve float64.
#pragma once

#include "cuda/device/element.cuh"

using Real = Either<TYPE == kFloat64, double, float>::Type;

DEV Real load_real(int type, const void* base, i64 at) {
  if (TYPE == kFloat64 && type == kFloat64) return static_cast<const double*>(base)[at];
  return load_any(type, base, at);
}

template <int T>
DEV void store_real(void* base, i64 at, Real value) {
  if constexpr (T == kFloat64) {
    static_cast<double*>(base)[at] = value;
  } else {
    store_if(true, advance<bytes_of(T)>(base, at), narrow<T>({float(value)}));
  }
}
