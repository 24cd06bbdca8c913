// What the operators see of the CUDA back end.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms();

}  // namespace tilefold::cuda
