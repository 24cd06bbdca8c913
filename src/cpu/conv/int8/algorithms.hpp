// The CPU's quantised algorithms, and the instruction sets that they run on.
#pragma once

#include <vector>

#include "cpu/microkernels/int8/contract.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu::int8 {

/// Integer microkernels, and the float ones that move words and store float outputs for them.
struct Isa {
  const IntegerKernels& integers;
  const Microkernels& floats;
};

inline const DotKernels& dot_for(const Problem& problem, const Isa& isa) {
  return problem.w.dtype == DType::int8 ? isa.integers.for_int8 : isa.integers.for_uint8;
}

Offer plan_depthwise(const Problem& problem, const Isa& isa, const Target& target);
Offer plan_planar(const Problem& problem, const Isa& isa, const Target& target);
/// With tiles of `outputs` positions along x.
Offer plan_winograd(const Problem& problem, const Isa& isa, const Target& target, int outputs);
Offer plan_direct(const Problem& problem, const Isa& isa, const Target& target);
Offer plan_im2col(const Problem& problem, const Isa& isa, const Target& target);

/// Those that this processor runs and that ask no more of it than `cap` and its dot products do, best first.
std::vector<const IntegerKernels*> supported_kernels(const Microkernels& cap);

/// Most specialised first.
std::vector<Algorithm> algorithms_on(const Isa& isa);

}  // namespace tilefold::cpu::int8
