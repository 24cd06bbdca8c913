// The layers that frameworks name, said in the graph's few nodes. Each gives its result the type `dtype`.
#pragma once

#include "graph/graph.hpp"

namespace tilefold::graph {

/// What a norm multiplies by and adds, each of a shape that broadcasts.
struct Affine {
  std::optional<Id> weight, bias;
};

/// A vector of one value for each channel, shaped to broadcast along axis 1 of a tensor of this rank.
Id per_channel(Graph& graph, Id values, int rank);

/// (x - mean) / sqrt(variance + eps) * weight + bias. Without a mean, nothing is subtracted.
Id normalize(Graph& graph, Id x, std::optional<Id> mean, Id variance, float eps, const Affine& affine, DType dtype);

/// Group, instance and layer norm: `normalize` by x's own statistics, as `Statistic` takes them.
Id standardize(Graph& graph, Id x, unsigned axes, int64_t group, float eps, const Affine& affine, DType dtype);

Id mean_square(Graph& graph, Id x, unsigned axes);

/// Negative amounts cut.
Id pad(Graph& graph, Id x, int axis, int64_t before, int64_t after, Edge edge, float fill);

/// Linear interpolation at the positions of a line for each of the last axes. The edges are replicated.
Id interpolate(Graph& graph, Id x, const Dims& extents, std::span<const Line> lines, DType dtype);

/// Windows over the last axes, which are padded on both sides. An average counts the padding.
struct Pooling {
  Dims kernel, stride, padding, dilation;
  bool average = false;
};
Id pool(Graph& graph, Id x, const Pooling& pooling, DType dtype);

/// Each tap of a window is a load, so larger ones are refused.
constexpr int64_t kMostPoolTaps = 27;

}  // namespace tilefold::graph
