// Arithmetic and activations.
#include <cmath>
#include <limits>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

using Kind = ActivationKind;

// Sums and products wrap, as they do in ONNX Runtime.
int64_t on_sizes(Function function, int64_t x, int64_t y) {
  const auto a = static_cast<uint64_t>(x), b = static_cast<uint64_t>(y);
  if (function == Function::minimum) return std::min(x, y);
  if (function == Function::maximum) return std::max(x, y);
  if (function != Function::divide)
    return static_cast<int64_t>(function == Function::add ? a + b : function == Function::subtract ? a - b : a * b);
  require(y != 0, "the integer ", x, " is divided by 0");
  return y == -1 ? static_cast<int64_t>(0 - a) : x / y;
}

template <Function kFunction>
Value fold(Builder& b, const Call& call) {
  Value y = call[0];
  for (size_t i = 1; i < call.node.inputs.size(); ++i) y = combine(b, kFunction, y, call[i]);
  return y;
}

template <Id (*kMake)(Builder&, Id, const Node&)>
Value unary(Builder& b, const Call& call) {
  return b.make(call[0].shape, [&] { return kMake(b, b.node(call[0]), call.node); });
}

template <Function kFunction>
Id plain(Builder& b, Id x, const Node& /*node*/) {
  return b.apply(kFunction, x);
}

template <Kind kKind>
Id activation(Builder& b, Id x, const Node& /*node*/) {
  return b.activate(x, {kKind});
}

Id negative(Builder& b, Id x, const Node& /*node*/) { return b.with(Function::multiply, x, -1); }
Id reciprocal(Builder& b, Id x, const Node& /*node*/) { return b.apply(Function::divide, b.graph.constant(1), x); }
Id leaky_relu(Builder& b, Id x, const Node& node) {
  return b.activate(x, {Kind::leaky_relu, node.number("alpha", 0.01F)});
}

void check_leaky_relu(const Model& /*model*/, const Node& node) {
  require(std::isfinite(node.number("alpha", 0)), "its slope is not finite");
}

Id hard_sigmoid(Builder& b, Id x, const Node& node) {
  const Id line =
      b.with(Function::add, b.with(Function::multiply, x, node.number("alpha", 0.2F)), node.number("beta", 0.5F));
  return b.activate(line, {Kind::clamp, 0, 1});
}

Id elu(Builder& b, Id x, const Node& node) {
  const bool scaled = node.op == "Selu";
  const Id below =
      b.with(Function::multiply, b.apply(Function::expm1, x), node.number("alpha", scaled ? 1.67326319F : 1));
  return b.with(Function::multiply, b.graph.apply(Function::if_positive, {x, x, below}),
                node.number("gamma", scaled ? 1.05070102F : 1));
}

// max(x, 0) + log(1 + e^-|x|) overflows nowhere.
Id softplus(Builder& b, Id x, const Node& node) {
  const Id tail = b.apply(Function::log1p, b.apply(Function::exp, negative(b, b.apply(Function::absolute, x), node)));
  return b.apply(Function::add, b.activate(x, {Kind::relu}), tail);
}

Id mish(Builder& b, Id x, const Node& node) {
  return b.apply(Function::multiply, x, b.activate(softplus(b, x, node), {Kind::tanh}));
}

// (1 + tanh u) / 2 is the sigmoid of 2u, which does not cancel.
Id gelu(Builder& b, Id x, const Node& node) {
  if (node.text("approximate", "none") != "tanh") return b.activate(x, {Kind::gelu});
  constexpr float kTwiceRoot = 1.59576912F, kCubic = 0.044715F;
  const Id factor = b.with(
      Function::add, b.with(Function::multiply, b.apply(Function::multiply, x, x), kTwiceRoot * kCubic), kTwiceRoot);
  return b.apply(Function::multiply, x, b.activate(b.apply(Function::multiply, x, factor), {Kind::sigmoid}));
}

Value prelu(Builder& b, const Call& call) {
  const Value below = combine(b, Function::multiply, call[0], call[1]);
  return b.make(below.shape, [&] {
    const Id x = b.node(call[0]);
    return b.graph.apply(Function::if_positive, {x, x, b.node(below)});
  });
}

Value clip(Builder& b, const Call& call) {
  using Limits = std::numeric_limits<float>;
  const auto bound = [&](size_t i, const char* name, float otherwise) {
    return !call.has(i)       ? call.node.number(name, otherwise)
           : call[i].constant ? static_cast<float>(call[i].at(0))
                              : NAN;
  };
  const float low = bound(1, "min", Limits::lowest()), high = bound(2, "max", Limits::max());
  return b.make(call[0].shape, [&] {
    if (low <= high) return b.activate(b.node(call[0]), {Kind::clamp, low, high});
    const auto given = [&](size_t i, float otherwise) {
      return call.has(i) ? b.node(Builder::reshape(call[i], {})) : b.graph.constant(otherwise);
    };
    return b.apply(Function::minimum, b.apply(Function::maximum, b.node(call[0]), given(1, low)), given(2, high));
  });
}

void check_power(const Model& model, const Node& node) {
  const Tensor& given = *model.input(node, 1);
  require(given.type == Type::float32 && elements_of(given.shape) == 1, "its exponent is not one float32");
  const float size = std::fabs(*static_cast<const float*>(given.data));
  require(size == 0.5F || size == 1 || size == 2 || size == 3 || size == 4,
          "its exponent is not a half or a small integer");
}

Value power(Builder& b, const Call& call) {
  return b.make(broadcast(call[0].shape, call[1].shape), [&] {
    const double exponent = call[1].at(0);
    const Id x = b.node(call[0]);
    Id y = std::fabs(exponent) < 1 ? b.apply(Function::sqrt, x) : x;
    for (int i = 1; i < std::fabs(exponent); ++i) y = b.apply(Function::multiply, y, x);
    return exponent < 0 ? reciprocal(b, y, call.node) : y;
  });
}

bool is_sigmoid_of(const graph::Graph& graph, Id y, Id x) {
  return graph[y].is(Function::activation) && graph[y].as<graph::Pointwise>()->activation.kind == Kind::sigmoid &&
         graph[y].args[0] == x;
}

}  // namespace

Value combine(Builder& b, Function function, const Value& x, const Value& y) {
  const Dims shape = broadcast(x.shape, y.shape);
  if (x.type == Type::int64) {
    Ints left = b.expand(x, shape).ints;
    const Ints right = b.expand(y, shape).ints;
    for (size_t i = 0; i < left.size(); ++i) left[i] = on_sizes(function, left[i], right[i]);
    return sizes(shape, std::move(left));
  }
  return b.make(shape, [&] {
    const Id left = b.operand(x), right = b.operand(y);
    if (function == Function::multiply && is_sigmoid_of(b.graph, right, left)) return b.activate(left, {Kind::silu});
    if (function == Function::multiply && is_sigmoid_of(b.graph, left, right)) return b.activate(right, {Kind::silu});
    return b.apply(function, left, right);
  });
}

Rules pointwise_rules() {
  return {{"Add", "n", "", fold<Function::add>},
          {"Sum", "f", "", fold<Function::add>},
          {"Sub", "n", "", fold<Function::subtract>},
          {"Mul", "n", "", fold<Function::multiply>},
          {"Div", "n", "", fold<Function::divide>},
          {"Min", "n", "", fold<Function::minimum>},
          {"Max", "n", "", fold<Function::maximum>},
          {"Pow", "fc", "", power, check_power},
          {"Neg", "f", "", unary<negative>},
          {"Reciprocal", "f", "", unary<reciprocal>},
          {"Abs", "f", "", unary<plain<Function::absolute>>},
          {"Sqrt", "f", "", unary<plain<Function::sqrt>>},
          {"Exp", "f", "", unary<plain<Function::exp>>},
          {"Sin", "f", "", unary<plain<Function::sin>>},
          {"Cos", "f", "", unary<plain<Function::cos>>},
          {"Erf", "f", "", unary<plain<Function::erf>>},
          {"Relu", "f", "", unary<activation<Kind::relu>>},
          {"Sigmoid", "f", "", unary<activation<Kind::sigmoid>>},
          {"Tanh", "f", "", unary<activation<Kind::tanh>>},
          {"HardSwish", "f", "", unary<activation<Kind::hardswish>>},
          {"LeakyRelu", "f", "alpha", unary<leaky_relu>, check_leaky_relu},
          {"HardSigmoid", "f", "alpha beta", unary<hard_sigmoid>},
          {"Elu", "f", "alpha", unary<elu>},
          {"Selu", "f", "alpha gamma", unary<elu>},
          {"Softplus", "f", "", unary<softplus>},
          {"Mish", "f", "", unary<mish>},
          {"Gelu", "f", "approximate", unary<gelu>},
          {"PRelu", "f", "", prelu},
          {"Clip", "f", "min max", clip}};
}

}  // namespace tilefold::onnx
