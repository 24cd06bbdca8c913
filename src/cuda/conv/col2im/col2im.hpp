// A transposed convolution as a matrix product and an overlap-add: the host's side of col2im.cu.
//
// The product is the same layer with its stride widened to its kernel, so that no taps overlap, and the matrix kernels
// run it as they are. Nothing is padded with zeros, and a layer may have any number of taps. Its float32 results pass
// through the workspace a slab at a time: some images, or some rows of one, with the rows that they share computed
// again.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold::cuda {

Algorithm col2im_algorithm(bool tensor_cores);

}  // namespace tilefold::cuda
