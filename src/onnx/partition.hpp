// Decides which nodes the provider claims, and cuts them into regions.
//
// A region is a convolution that gains, with all the claimable nodes that can run in one go with it. Nodes with no
// convolution among them stay with ONNX Runtime, which fuses those in its own ways.
#pragma once

#include "onnx/model.hpp"

namespace tilefold::onnx {

struct Partition {
  /// No path leaves a region and comes back to it, even through others.
  std::vector<std::vector<int>> regions;
  /// For each node, why it is in none.
  std::vector<std::string> reasons;
};

Partition partition(const Model& model);

}  // namespace tilefold::onnx
