// An input that is relaid goes through the workspace a slab at a time, which bounds that and keeps the copy in the L2.
// Each slab is a smaller layer for the same code, with the same sums.
#pragma once

#include "cuda/conv/halo/tiles.hpp"

namespace tilefold::cuda {

/// A slab is `tiles` tiles along `axis`, and whole along the later ones. Unless the axis is 0, it lies in one image.
struct InputSlabs {
  int axis = 0;
  int64_t tiles = 0, count = 1;
  int64_t pixels = 0;  ///< of x in the largest, with its halo
};

/// The few cuts worth an estimate whose slabs have at most `most_pixels`.
std::vector<InputSlabs> input_slabs(const Problem& problem, const Lowering& lowering, const TileShape& shape,
                                    int64_t most_pixels);

/// Makes the arguments of the whole layer, with its addresses, those of one slab.
void narrow_to_slab(HaloArguments& a, const Problem& problem, const Lowering& lowering, const InputSlabs& slabs,
                    int64_t index);

}  // namespace tilefold::cuda
