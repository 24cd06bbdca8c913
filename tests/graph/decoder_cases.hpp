// Seeded random chains of the blocks that encoders and decoders are built from, in every geometry.
#pragma once

#include "support/graph_cases.hpp"

namespace tilefold::testing {

/// Adds layers to a graph. Their weights are inputs, and their values stay near 1.
class Layers {
 public:
  explicit Layers(DType dtype) : dtype_(dtype) {}

  graph::Id input(const Dims& shape, bool channels_last = false);
  /// `kernel` has an extent for each spatial axis, or one for all.
  graph::Id conv(graph::Id x, int64_t channels, const Dims& kernel, const ConvOptions& options,
                 Operator op = Operator::conv);
  /// Keeps the extents, by padding with the edge's rule.
  graph::Id same(graph::Id x, int64_t channels, graph::Edge edge = graph::Edge::fill, int64_t dilation = 1);
  graph::Id group_norm(graph::Id x);
  graph::Id residual_block(graph::Id x, bool norms, graph::Edge edge = graph::Edge::fill);
  graph::Id upsample(graph::Id x, int64_t factor);
  /// Moves a factor of the channels into this axis, by the views that PyTorch's models use.
  graph::Id shuffle(graph::Id x, int axis, int64_t factor);

  [[nodiscard]] GraphCase ending_in(graph::Id y) const {
    return {graph, {{y, dtype_, graph::dense_strides(graph[y].shape)}}};
  }

  graph::Graph graph;

 private:
  DType dtype_;
};

GraphCase random_decoder(uint64_t seed, DType dtype);

}  // namespace tilefold::testing
