// The host's side of halo.cu.
#pragma once

#include "cuda/conv/halo/plan.hpp"

namespace tilefold::cuda {

std::unique_ptr<const DeviceKernel> make_halo_kernel(const Problem& problem, const Target& target,
                                                     const HaloPlan& plan);

Algorithm halo_algorithm(bool wgmma);

}  // namespace tilefold::cuda
