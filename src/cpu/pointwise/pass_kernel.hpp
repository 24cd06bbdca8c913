// A graph's passes on the CPU.
#pragma once

#include <memory>

#include "cpu/microkernels/pointwise_contract.hpp"
#include "graph/pass_kernel.hpp"

namespace tilefold::cpu {

std::unique_ptr<const graph::PassKernel> make_pass_kernel(graph::Pass pass, const PointwiseKernels& kernels,
                                                          int workers);

}  // namespace tilefold::cpu
