// The host's side of halo.cu.
#pragma once

#include "cuda/conv/halo/plan.hpp"

namespace tilefold::cuda {

std::unique_ptr<const DeviceKernel> make_halo_kernel(const Problem& problem, const Target& target,
                                                     const HaloPlan& plan);

Algorithm halo_algorithm(bool wgmma);

/// Null if the halo kernel can multiply the layer in fp8, else the reason.
const char* beyond_fp8(const Problem& problem);
Algorithm fp8_algorithm();

}  // namespace tilefold::cuda
