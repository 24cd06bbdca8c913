// A graph's passes on CUDA.
#pragma once

#include <memory>

#include "cuda/runtime/program.hpp"
#include "graph/pass_kernel.hpp"

namespace tilefold::cuda {

std::unique_ptr<const WithProgram<graph::PassKernel>> make_pass_kernel(const graph::Pass& pass, int device,
                                                                       const Target& target);

}  // namespace tilefold::cuda
