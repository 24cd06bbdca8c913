// The fusion rules: what a convolution's own loader and epilogue take from the nodes around it.
#pragma once

#include "graph/graph.hpp"

namespace tilefold::graph {

/// One call of a convolution kernel, with the nodes that it reads.
struct Block {
  Operator op;
  ConvOptions options;
  Id x, w;
  std::optional<Id> bias{}, scale{};
  std::optional<Id> residual{};  ///< of a shape that broadcasts
  std::shared_ptr<const Levels> levels{};
};

/// A graph in which each convolution has become a block, which gives the value of the last node that it took.
struct Fused {
  Graph graph;  ///< with more nodes at its end, for the blocks' folded scales and biases
  std::vector<std::optional<Block>> blocks;
  /// The nodes that the outputs need, each after those that it reads, and otherwise as they were made.
  std::vector<Id> order;

  [[nodiscard]] const Block* block(Id id) const {
    const auto& found = blocks[static_cast<size_t>(id)];
    return found ? &*found : nullptr;
  }
  [[nodiscard]] std::vector<Id> reads(Id id) const;
};

Fused fuse(Graph graph, std::span<const Output> outputs);

}  // namespace tilefold::graph
