// Means and norms, also where an exporter has spelt a norm in smaller operators.
#include "graph/compose.hpp"
#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

using graph::Moment;

unsigned axes_from(int first, int rank) { return (1U << rank) - (1U << first); }

// The variance is the next node, where one pass gives both.
Id mean_and_variance(graph::Graph& g, Id x, unsigned axes) {
  const Id mean = g.statistic(x, Moment::mean, axes);
  g.statistic(x, Moment::variance, axes);
  return mean;
}

// The mean of (x - mean(x))^2 over the same axes is that variance.
Id mean_of(graph::Graph& g, Id x, unsigned axes) {
  const Id mean = mean_and_variance(g, x, axes);
  if (!g[x].is(Function::multiply)) return mean;
  const graph::Node &left = g[g[x].args[0]], &right = g[g[x].args[1]];
  if (!left.is(Function::subtract) || !right.is(Function::subtract) || left.args != right.args) return mean;
  const Id centre = left.args[1];
  const auto* inner = g[centre].as<graph::Statistic>();
  const bool is_own = inner != nullptr && inner->moment == Moment::mean && inner->group == 1 &&
                      g[centre].args[0] == left.args[0] && inner->axes == g[mean].as<graph::Statistic>()->axes;
  return is_own ? centre + 1 : mean;
}

Value reduce(Builder& b, const Call& call) {
  const Value& x = call[0];
  const bool pools = call.node.op == "GlobalAveragePool";
  unsigned axes = 0;
  for (const int64_t axis : call.list("axes", 1)) axes |= 1U << axis_of(axis, x.rank());
  if (axes == 0) axes = axes_from(pools ? axis_of(2, x.rank()) : 0, x.rank());
  Dims shape;
  float count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool reduced = (axes >> axis & 1U) != 0;
    if (reduced) count *= static_cast<float>(x.shape[axis]);
    if (!reduced || call.node.integer("keepdims", 1) != 0) shape.push_back(reduced ? 1 : x.shape[axis]);
  }
  if (x.elements() == 0) return b.fill(Type::float32, shape, 0);
  return b.make(shape, [&] {
    if (call.node.op != "ReduceL2") return mean_of(b.graph, b.node(x), axes);
    return b.apply(Function::sqrt, b.with(Function::multiply, graph::mean_square(b.graph, b.node(x), axes), count));
  });
}

void check_reduce(const Model& /*model*/, const Node& node) {
  require(node.integer("noop_with_empty_axes", 0) == 0, "it may reduce nothing");
}

Id channels(Builder& b, const Value& values, const Value& x) {
  require(values.shape == Dims{x.shape[axis_of(1, x.rank())]}, "a norm's parameter has the shape ", values.shape,
          ", but needs a value for each channel of ", x.shape);
  Dims shape = values.shape;
  while (shape.size() < x.rank() - 1) shape.push_back(1);
  return b.node(Builder::reshape(values, shape));
}

float epsilon_of(const Call& call) { return call.node.number("epsilon", 1e-5F); }

Value batch_norm(Builder& b, const Call& call) {
  Value x = call[0];
  if (x.rank() == 1) x = Builder::reshape(x, {x.shape[0], 1});
  return b.make(call[0].shape, [&] {
    const auto of = [&](size_t i) { return channels(b, call[i], x); };
    const graph::Affine affine{of(1), of(2)};
    const Id mean = of(3), variance = of(4);
    return graph::normalize(b.graph, b.node(x), mean, variance, epsilon_of(call), affine, DType::float32);
  });
}

void check_batch_norm(const Model& /*model*/, const Node& node) {
  require(node.integer("training_mode", 0) == 0 && node.integer("spatial", 1) == 1,
          "it is not a plain one, in evaluation mode");
}

Id group_norm_of(Builder& b, const Call& call, const Value& x, int64_t groups, const graph::Affine& affine) {
  require(x.rank() >= 2 && groups > 0 && x.shape[1] % groups == 0, groups, " groups must divide the channels of ",
          x.shape);
  return graph::standardize(b.graph, b.node(x), axes_from(2, x.rank()), x.shape[1] / groups, epsilon_of(call), affine,
                            DType::float32);
}

// Exporters write a group norm as an instance norm of a tensor reshaped to [N, groups, rest]. That is normalised in the
// shape that it had, where its channels are innermost.
Value instance_norm(Builder& b, const Call& call) {
  const Value& x = call[0];
  require(x.rank() >= 3, "the input has the shape ", x.shape, ", but needs a spatial axis");
  return b.make(x.shape, [&] {
    const int64_t groups = x.shape[1];
    Dims before = x.node == kAbsent ? x.shape : b.graph[x.node].shape;
    if (before.size() < 3 || before[0] != x.shape[0] || before[1] % groups != 0) before = x.shape;
    const Value whole = Builder::reshape(x, before);
    const auto spread = [&](size_t i, double neutral) -> std::optional<Id> {
      const Id values = channels(b, call[i], x);
      bool idle = call[i].constant;
      for (int64_t group = 0; group < groups && idle; ++group) idle = call[i].at(group) == neutral;
      if (idle) return std::nullopt;
      return graph::per_channel(b.graph, b.graph.remap(values, 0, before[1], {1, 0, before[1] / groups}),
                                before.size());
    };
    return group_norm_of(b, call, whole, groups, {spread(1, 1), spread(2, 0)});
  });
}

Value group_norm(Builder& b, const Call& call) {
  const Value& x = call[0];
  return b.make(x.shape, [&] {
    return group_norm_of(b, call, x, call.node.integer("num_groups", 0),
                         {channels(b, call[1], x), channels(b, call[2], x)});
  });
}

void check_group_norm(const Model& /*model*/, const Node& node) {
  require(node.version >= 21, "it has a scale for each group");
}

Value layer_norm(Builder& b, const Call& call) {
  const Value& x = call[0];
  const unsigned axes = axes_from(axis_of(call.node.integer("axis", -1), x.rank()), x.rank());
  return b.make(x.shape, [&] {
    const auto term = [&](size_t i) -> std::optional<Id> {
      if (!call.has(i)) return std::nullopt;
      require(broadcast(x.shape, call[i].shape) == x.shape, "a norm's parameter has the shape ", call[i].shape,
              ", but must broadcast to ", x.shape);
      return b.node(call[i]);
    };
    const graph::Affine affine{term(1), term(2)};
    const Id id = b.node(x);
    if (call.node.op == "LayerNormalization")
      return graph::standardize(b.graph, id, axes, 1, epsilon_of(call), affine, DType::float32);
    return graph::normalize(b.graph, id, {}, graph::mean_square(b.graph, id, axes), epsilon_of(call), affine,
                            DType::float32);
  });
}

}  // namespace

// ReduceSum is left out: models add up lengths with it, which a mean times a count would not give exactly.
Rules statistic_rules() {
  return {{"ReduceMean", "fv", "axes keepdims noop_with_empty_axes", reduce, check_reduce},
          {"ReduceL2", "fv", "axes keepdims noop_with_empty_axes", reduce, check_reduce},
          {"GlobalAveragePool", "f", "", reduce},
          {"BatchNormalization", "f", "epsilon momentum spatial training_mode", batch_norm, check_batch_norm},
          {"InstanceNormalization", "f", "epsilon", instance_norm},
          {"GroupNormalization", "f", "epsilon num_groups stash_type", group_norm, check_group_norm},
          {"LayerNormalization", "f", "axis epsilon stash_type", layer_norm},
          {"RMSNormalization", "f", "axis epsilon stash_type", layer_norm}};
}

}  // namespace tilefold::onnx
