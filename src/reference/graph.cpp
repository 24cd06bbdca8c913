#include "reference/graph.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/element.hpp"
#include "core/quantization.hpp"
#include "reference/reference.hpp"

namespace tilefold::reference {
namespace {

using graph::Function;
using graph::Node;
using Values = std::vector<double>;

int64_t dot(const Dims& at, const Dims& strides) {
  int64_t sum = 0;
  for (int axis = 0; axis < strides.size(); ++axis) sum += at[axis] * strides[axis];
  return sum;
}

// The values of f at each position of the shape.
template <class F>
Values tabulate(const Dims& shape, F f) {
  Values all;
  Dims at = shape;
  for (int axis = 0; axis < at.size(); ++axis) at[axis] = 0;
  for (int axis = 0; axis >= 0;) {
    all.push_back(f(at));
    for (axis = at.size() - 1; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
  }
  return all;
}

double nearest(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::float32) return single;
  if (is_integer(dtype)) {
    const float low = graph::lowest_float(dtype), high = graph::highest_float(dtype);
    return single > low ? std::nearbyint(std::min(single, high)) : low;
  }
  return dtype == DType::float16 ? fp16_to_float(float_to_fp16(single)) : bf16_to_float(float_to_bf16(single));
}

double apply(const graph::Pointwise& pointwise, DType dtype, const double (&x)[3]) {
  switch (pointwise.function) {
    case Function::copy:
      return x[0];
    case Function::round:
      return nearest(dtype, x[0]);
    case Function::activation:
      return activate(pointwise.activation, x[0]);
    case Function::absolute:
      return std::fabs(x[0]);
    case Function::sqrt:
      return std::sqrt(x[0]);
    case Function::rsqrt:
      return 1 / std::sqrt(x[0]);
    case Function::exp:
      return std::exp(x[0]);
    case Function::expm1:
      return std::expm1(x[0]);
    case Function::log1p:
      return std::log1p(x[0]);
    case Function::sin:
      return std::sin(x[0]);
    case Function::cos:
      return std::cos(x[0]);
    case Function::erf:
      return std::erf(x[0]);
    case Function::nearest:
      return std::nearbyint(x[0]);
    case Function::add:
      return x[0] + x[1];
    case Function::subtract:
      return x[0] - x[1];
    case Function::multiply:
      return x[0] * x[1];
    case Function::divide:
      return x[0] / x[1];
    case Function::minimum:
      return std::isnan(x[1]) ? x[1] : std::min(x[0], x[1]);
    case Function::maximum:
      return std::isnan(x[1]) ? x[1] : std::max(x[0], x[1]);
    case Function::if_positive:
      break;
  }
  return x[0] > 0 ? x[1] : x[2];
}

class Evaluator {
 public:
  Evaluator(const graph::Graph& graph, std::span<const void* const> inputs, const std::vector<Values>& known,
            const Node& node)
      : graph_(graph), inputs_(inputs), known_(known), node_(node) {}

  Values operator()(const graph::Input& input) const {
    return each(
        [&](const Dims& at) { return load_element(node_.dtype, inputs_[input.index], dot(at, input.strides)); });
  }

  Values operator()(const graph::Constant& constant) const { return {constant.value}; }

  Values operator()(const graph::Ramp& ramp) const {
    const auto [multiplier, offset, divisor] = ramp.line;
    return tabulate(node_.shape, [m = multiplier, o = offset, d = divisor](const Dims& at) {
      return static_cast<double>(floor_mod(m * at[0] + o, d)) / static_cast<double>(d);
    });
  }

  Values operator()(const graph::Pointwise& pointwise) const {
    return each([&](const Dims& at) {
      double x[3] = {};
      for (size_t i = 0; i < node_.args.size(); ++i) {
        Dims own = shape(i);
        for (int axis = 0; axis < own.size(); ++axis)
          own[axis] = own[axis] == 1 ? 0 : at[axis + at.size() - own.size()];
        x[i] = element(i, own);
      }
      return apply(pointwise, node_.dtype, x);
    });
  }

  Values operator()(const graph::View& view) const {
    Values memory(values(0).size());
    tabulate(shape(0), [&](const Dims& at) { return memory[dot(at, view.source_strides)] = element(0, at); });
    return each([&](const Dims& at) { return memory[view.offset + dot(at, view.strides)]; });
  }

  Values operator()(const graph::Remap& map) const {
    const int64_t extent = shape(0)[map.axis];
    return each([&](Dims at) {
      int64_t& i = at[map.axis];
      i = floor_div(map.line.multiplier * i + map.line.offset, map.line.divisor);
      if (map.edge == graph::Edge::fill && (i < 0 || i >= extent)) return nearest(node_.dtype, map.fill);
      if (map.edge == graph::Edge::wrap) i = floor_mod(i, extent);
      if (map.edge == graph::Edge::reflect) i = i < extent ? std::abs(i) : 2 * (extent - 1) - i;
      i = std::clamp<int64_t>(i, 0, extent - 1);
      return element(0, at);
    });
  }

  Values operator()(const graph::Concat& concat) const {
    return each([&](Dims at) {
      size_t part = 0;
      while (at[concat.axis] >= shape(part)[concat.axis]) at[concat.axis] -= shape(part++)[concat.axis];
      return element(part, at);
    });
  }

  Values operator()(const graph::Statistic& statistic) const {
    Dims window = shape(0);
    for (int axis = 0; axis < window.size(); ++axis) {
      if ((statistic.axes >> axis & 1U) == 0) window[axis] = axis == 1 ? statistic.group : 1;
    }
    return each([&](const Dims& at) {
      const Values terms = tabulate(window, [&](Dims step) {
        for (int axis = 0; axis < step.size(); ++axis) step[axis] += at[axis] - at[axis] % window[axis];
        return element(0, step);
      });
      double mean = 0, variance = 0;
      for (const double term : terms) mean += term / static_cast<double>(terms.size());
      for (const double term : terms) variance += (term - mean) * (term - mean) / static_cast<double>(terms.size());
      return statistic.moment == graph::Moment::mean ? mean : variance;
    });
  }

  Values operator()(const graph::Convolution& conv) const {
    // A quantised one has its own arithmetic, so it takes its operands in their own types.
    std::vector<Values> stored(node_.args.size());
    const auto view = [&](size_t arg) {
      const DType dtype = conv.levels ? graph_[node_.args[arg]].dtype : DType::float64;
      stored[arg].resize(values(arg).size());
      for (int64_t i = 0; i < std::ssize(values(arg)); ++i) store_element(dtype, stored[arg].data(), i, values(arg)[i]);
      return ConstTensorView(stored[arg].data(), {dtype, shape(arg)});
    };
    ConvTensors tensors{view(0), view(1), {nullptr, {conv.levels ? node_.dtype : DType::float64, node_.shape}}};
    if (node_.args.size() > 2) tensors.bias = view(2);
    if (conv.levels) conv.levels->add_to(tensors);
    ConvOptions options = *conv.options;
    options.precision = Precision::automatic;
    const Problem problem = make_problem(conv.op, tensors, options);
    const auto data = [](const std::optional<ConstTensorView>& tensor) { return tensor ? tensor->data : nullptr; };
    const Inputs inputs{tensors.x.data,
                        tensors.w.data,
                        data(tensors.bias),
                        nullptr,
                        0,
                        data(tensors.w_scale),
                        data(tensors.w_zero_point)};
    return each([&](const Dims& at) {
      Index3 pixel{};
      for (int axis = 2; axis < at.size(); ++axis) pixel[axis + kAxes - at.size()] = at[axis];
      return output_at(problem, inputs, at[0], at[1], pixel);
    });
  }

 private:
  template <class F>
  [[nodiscard]] Values each(F f) const {
    return tabulate(node_.shape, f);
  }
  [[nodiscard]] const Dims& shape(size_t arg) const { return graph_[node_.args[arg]].shape; }
  [[nodiscard]] const Values& values(size_t arg) const { return known_[node_.args[arg]]; }
  [[nodiscard]] double element(size_t arg, const Dims& at) const {
    return values(arg)[dot(at, graph::dense_strides(shape(arg)))];
  }

  const graph::Graph& graph_;
  std::span<const void* const> inputs_;
  const std::vector<Values>& known_;
  const Node& node_;
};

}  // namespace

std::vector<std::vector<double>> evaluate(const graph::Graph& graph, std::span<const void* const> inputs) {
  std::vector<Values> known;
  for (graph::Id id = 0; id < graph.size(); ++id)
    known.push_back(std::visit(Evaluator(graph, inputs, known, graph[id]), graph[id].form));
  return known;
}

}  // namespace tilefold::reference
