#include "graph/compose.hpp"

#include <limits>

#include "core/text.hpp"

namespace tilefold::graph {
namespace {

// Interpolates along the axes from `first` on. Every tap reads x itself, so that nothing between them is stored.
Id blend(Graph& graph, Id x, const Dims& extents, std::span<const Line> lines, int first, DType dtype) {
  if (first == extents.size()) return x;
  const Line& line = lines[static_cast<size_t>(first)];
  const int axis = graph[x].shape.size() - extents.size() + first;
  if (line == Line{} && extents[first] == graph[x].shape[axis])
    return blend(graph, x, extents, lines, first + 1, dtype);
  const auto side = [&](int64_t step) {
    const Line tap{line.multiplier, line.offset + step * line.divisor, line.divisor};
    return blend(graph, graph.remap(x, axis, extents[first], tap), extents, lines, first + 1, DType::float32);
  };
  Dims shape{extents[first]};
  while (shape.size() < extents.size() - first) shape.push_back(1);
  const Id far = graph.reshape(graph.ramp(extents[first], line), shape);
  const Id near = graph.apply(Function::subtract, {graph.constant(1), far});
  const Id low = graph.apply(Function::multiply, {side(0), near});
  return graph.apply(Function::add, {low, graph.apply(Function::multiply, {side(1), far})}, dtype);
}

void collect_taps(Graph& graph, Id x, const Pooling& p, int first, std::vector<Id>& taps) {
  if (first == p.kernel.size()) return taps.push_back(x);
  const int axis = graph[x].shape.size() - p.kernel.size() + first;
  const int64_t room = graph[x].shape[axis] + 2 * p.padding[first] - (p.kernel[first] - 1) * p.dilation[first] - 1;
  const float fill = p.average ? 0 : -std::numeric_limits<float>::infinity();
  for (int64_t j = 0; j < p.kernel[first]; ++j) {
    const Line line{p.stride[first], j * p.dilation[first] - p.padding[first]};
    const Id tap = graph.remap(x, axis, floor_div(room, p.stride[first]) + 1, line, Edge::fill, fill);
    collect_taps(graph, tap, p, first + 1, taps);
  }
}

}  // namespace

Id per_channel(Graph& graph, Id values, int rank) {
  Dims shape{graph.at(values).elements()};
  while (shape.size() < rank - 1) shape.push_back(1);
  return graph.reshape(values, shape);
}

Id normalize(Graph& graph, Id x, std::optional<Id> mean, Id variance, float eps, const Affine& affine, DType dtype) {
  Id factor = graph.apply(Function::rsqrt, {graph.apply(Function::add, {variance, graph.constant(eps)})});
  bool weighs = affine.weight.has_value();
  // A weight along axes that the statistics have too joins the factor, which is far smaller than x.
  if (weighs) {
    const Id both = graph.apply(Function::multiply, {factor, *affine.weight});
    if (graph[both].elements() == graph[factor].elements()) factor = both, weighs = false;
  }
  if (mean) x = graph.apply(Function::subtract, {x, *mean});
  x = graph.apply(Function::multiply, {x, factor}, weighs || affine.bias ? DType::float32 : dtype);
  if (weighs) x = graph.apply(Function::multiply, {x, *affine.weight}, affine.bias ? DType::float32 : dtype);
  return affine.bias ? graph.apply(Function::add, {x, *affine.bias}, dtype) : x;
}

Id standardize(Graph& graph, Id x, unsigned axes, int64_t group, float eps, const Affine& affine, DType dtype) {
  const Id mean = graph.statistic(x, Moment::mean, axes, group);
  return normalize(graph, x, mean, graph.statistic(x, Moment::variance, axes, group), eps, affine, dtype);
}

Id mean_square(Graph& graph, Id x, unsigned axes) {
  return graph.statistic(graph.apply(Function::multiply, {x, x}), Moment::mean, axes);
}

Id pad(Graph& graph, Id x, int axis, int64_t before, int64_t after, Edge edge, float fill) {
  const Dims shape = graph.at(x).shape;
  require(axis >= 0 && axis < shape.size(), "axis is ", axis, ", but must be one of the shape ", shape);
  return graph.remap(x, axis, shape[axis] + before + after, {1, -before}, edge, fill);
}

Id interpolate(Graph& graph, Id x, const Dims& extents, std::span<const Line> lines, DType dtype) {
  require(extents.size() <= graph.at(x).shape.size() && static_cast<size_t>(extents.size()) == lines.size(),
          "extents are ", extents, ", but must each have a line, and an axis of ", graph[x].shape);
  // Eight taps for each element cost more than memory does. So a volume's slices are stored if two or more read each.
  const int depth = graph[x].shape.size() - extents.size();
  if (extents.size() < 3 || extents[0] < 2 * graph[x].shape[depth]) return blend(graph, x, extents, lines, 0, dtype);
  const Id slices = blend(graph, x, extents, lines, 1, DType::float32);
  std::vector<Line> across(lines.size());
  across[0] = lines[0];
  return blend(graph, slices, extents, across, 0, dtype);
}

Id pool(Graph& graph, Id x, const Pooling& p, DType dtype) {
  const int rank = p.kernel.size();
  require(rank <= graph.at(x).shape.size() && p.stride.size() == rank && p.padding.size() == rank &&
              p.dilation.size() == rank,
          "kernel is ", p.kernel, ", but must have as many axes as stride, padding and dilation");
  int64_t room = kMostPoolTaps;
  for (int axis = 0; axis < rank; ++axis) {
    require(p.kernel[axis] >= 1 && p.kernel[axis] <= room, "kernel is ", p.kernel, ", but must have from 1 to ",
            kMostPoolTaps, " taps");
    require(
        p.stride[axis] >= 1 && p.dilation[axis] >= 1 && p.padding[axis] >= 0 && 2 * p.padding[axis] <= p.kernel[axis],
        "stride and dilation are ", p.stride, " and ", p.dilation, ", but must be positive, with padding ", p.padding,
        " at most half the kernel");
    room /= p.kernel[axis];
  }
  std::vector<Id> taps;
  collect_taps(graph, x, p, 0, taps);
  Id result = taps[0];
  for (size_t i = 1; i < taps.size(); ++i) {
    result = p.average ? graph.apply(Function::add, {result, taps[i]})
                       : graph.apply(Function::maximum, {result, taps[i]}, dtype);
  }
  return p.average ? graph.apply(Function::divide, {result, graph.constant(static_cast<float>(taps.size()))}, dtype)
                   : result;
}

}  // namespace tilefold::graph
