// The host's side of norm.cu: group norm and instance norm that keep a tensor channels-last between two convolutions.
#pragma once

#include "cuda/runtime/program.hpp"
#include "plan/norm.hpp"

namespace tilefold::cuda {

using NormDeviceKernel = WithProgram<NormKernel>;

AlgorithmsOf<NormKernel> norm_algorithms();

}  // namespace tilefold::cuda
