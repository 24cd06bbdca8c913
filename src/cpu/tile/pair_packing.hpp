// Packs bfloat16 weights as they are, two input channels to a word. microkernels/matrix/contract.hpp says why some are
// scaled.
#pragma once

#include "cpu/tile/packing.hpp"

namespace tilefold::cpu {

/// Brings the largest weight of each column of a panel into range, and multiplies its entry of `scales` by what undoes
/// that.
void scale_pairs(const ProductKernels& dot, uint32_t* panel, int64_t depth, int64_t width, float* scales);

void pack_pairs(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, const PackedLayout& layout,
                const Lowering& lowering, const PackArgs& args, const PackedLayout::Slab& slab);

}  // namespace tilefold::cpu
