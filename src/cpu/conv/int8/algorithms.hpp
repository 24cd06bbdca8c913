// The CPU's quantised algorithms, and the instruction sets that they run on.
#pragma once

#include <span>
#include <vector>

#include "cpu/microkernels/int8/contract.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu::int8 {

/// The products for each type of w, and the float microkernels that move words and store float outputs for them.
struct Isa {
  /// Takes the first of `products` that suits each.
  Isa(std::span<const ProductKernels* const> products, const Microkernels& floats);

  const ProductKernels &for_int8, &for_uint8;
  const ProductKernels& wide;    ///< of int16; may be lanewise alone
  const ProductKernels* matrix;  ///< null if there is no matrix unit
  const Microkernels& floats;
};

inline const ProductKernels& dot_for(const Problem& problem, const Isa& isa) {
  return problem.w.dtype == DType::int8 ? isa.for_int8 : isa.for_uint8;
}

Offer plan_depthwise(const Problem& problem, const Isa& isa, const Target& target);
/// With tiles of `outputs` positions along x.
Offer plan_winograd(const Problem& problem, const Isa& isa, const Target& target, int outputs);

/// Most specialised first.
std::vector<Algorithm> algorithms_on(const Isa& isa);

}  // namespace tilefold::cpu::int8
