// What the operators see of the CPU back end.
#pragma once

#include "cpu/microkernels/contract.hpp"
#include "cpu/runtime/pool.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu {

/// Ends with the reference. Throws if TILEFOLD_ISA names no instruction set.
AlgorithmList algorithms();

/// The instruction set that those algorithms use: "avx512", "avx2", "neon" or "portable".
const char* isa_name();
const Microkernels& active_isa();
/// The products that may be used beside it, best first.
std::vector<const ProductKernels*> active_products();

}  // namespace tilefold::cpu
