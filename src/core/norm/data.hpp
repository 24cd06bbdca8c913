// The addresses of one pass of a norm. Both the host compiler and NVRTC read this file.
#pragma once

namespace tilefold {

/// The last four may be null.
struct NormData {
  const void* x;
  const void* dy;     ///< in the backward pass
  void* result;       ///< y, or dx
  float* statistics;  ///< [sample][group][mean, reciprocal deviation], which the forward pass writes
  const void* weight;
  const void* bias;
  void* dweight;
  void* dbias;
};

}  // namespace tilefold
