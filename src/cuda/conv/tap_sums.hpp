// Sums the taps of an upsampling layer's weights on a GPU: the host's side of tap_sums.cu.
#pragma once

#include "core/upsampling.hpp"
#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

Program tap_sums_program(DType dtype, const Target& target);

void compile_tap_sums(DType dtype, int device);

/// `fingerprint` is that of the `PackArgs` that follow: with one, the taps are summed only if w has changed.
void sum_taps(const TapSums& sums, const void* w, void* summed, int device, const Context& context,
              void* fingerprint = nullptr);

}  // namespace tilefold::cuda
