// Convolutions. One whose operands are dequantised 8-bit tensors multiplies those, and a quantisation that follows
// becomes its own.
#include <algorithm>
#include <cmath>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

// The largest product of two 8-bit levels, each less its zero point.
constexpr double kLargestProduct = 255 * 255;
// A bias's scale is taken for the product of the other two if it is within a few roundings of that.
constexpr double kScaleTolerance = 0x1p-21;

Operator operator_of(const Node& node) {
  return node.op == "ConvTranspose" ? Operator::conv_transpose : Operator::conv;
}

ConvOptions options_of(const Node& node, int rank) {
  ConvOptions options{.stride = Dims(node.ints("strides")),
                      .dilation = Dims(node.ints("dilations")),
                      .groups = node.integer("group", 1),
                      .output_padding = Dims(node.ints("output_padding"))};
  const std::string mode = node.text("auto_pad", "NOTSET");
  const Ints pads = node.ints("pads"), extents = node.ints("output_shape");
  if (std::ssize(extents) >= rank) options.output_shape = Dims(std::span(extents).last(rank));
  if (mode == "SAME_UPPER" || mode == "SAME_LOWER") {
    options.auto_pad = mode == "SAME_UPPER" ? AutoPad::same_upper : AutoPad::same_lower;
  } else if (mode == "NOTSET" && extents.empty() && !pads.empty()) {
    require(std::ssize(pads) == int64_t{2} * rank, "it has ", pads.size(), " pads for ", rank, " axes");
    options.padding = Dims(std::span(pads).first(rank)), options.padding_end = Dims(std::span(pads).last(rank));
  }
  return options;
}

double terms_of(Operator op, const Dims& w, int64_t groups) {
  return static_cast<double>(op == Operator::conv ? elements_of(w) / w[0] : elements_of(w) / w[1] / groups);
}

template <size_t kWeights>
void check_convolution(const Model& model, const Node& node) {
  const Tensor* weights = model.input(node, kWeights);
  require(weights != nullptr && !weights->shape.empty() && std::ranges::min(weights->shape) > 0,
          "its weights have no fixed shape");
  const Dims w(weights->shape);
  require(w.size() >= 3 && w.size() <= 5, "it has ", w.size() - 2, " spatial axes");
  const Operator op = operator_of(node);
  ConvOptions options = options_of(node, w.size() - 2);
  const Ints kernel(w.begin() + 2, w.end());
  require(node.find("kernel_shape") == nullptr || node.ints("kernel_shape") == kernel,
          "kernel_shape is not the weights'");
  if (options.auto_pad != AutoPad::none || !options.output_shape.empty()) {
    for (int axis = 0; axis < std::min<int64_t>(options.stride.size(), std::ssize(kernel)); ++axis)
      require(kernel[axis] >= options.stride[axis],
              "its padding is automatic, and its stride is longer than its kernel");
  }
  // The library says what it makes of the geometry, on an input that no padding or kernel is too large for.
  Dims x{1, op == Operator::conv ? w[1] * options.groups : w[0]};
  for (int axis = 2; axis < w.size(); ++axis) x.push_back(w.size() == 3 ? 1 << 20 : 1 << 10);
  options.output_shape = {};
  output_desc(op, {DType::float32, x}, {DType::float32, w}, options);
  require(node.op != "ConvInteger" || terms_of(op, w, options.groups) * kLargestProduct <= INT32_MAX,
          "its sums could overflow");
}

class Layer {
 public:
  Layer(Builder& b, const Call& call, const Value& x, const Value& w, const Value* bias)
      : b_(&b),
        index_(call.index),
        op_(operator_of(call.node)),
        options_(options_of(call.node, w.rank() - 2)),
        x_(x),
        w_(w) {
    if (bias != nullptr) bias_ = *bias;
    if (op_ == Operator::conv && x.elements() == 0 && x.rank() == options_.padding.size() + 2 && !x.from)
      keep_padding();
    shape_ = output_desc(op_, {DType::float32, x_.shape}, {DType::float32, w.shape}, options_).shape;
    require(!bias_ || bias_->shape == Dims{shape_[1]}, "the bias must have ", shape_[1], " values");
  }

  Value in_floats() {
    return b_->make(shape_, [&] {
      const Id w = weights(w_, true);
      return b_->graph.convolve(op_, b_->node(x_), w, bias_node(), options_, DType::float32);
    });
  }

  /// Whether 8-bit products give what the dequantised operands would. If so, the layer takes their levels.
  bool take_levels() {
    if (!x_.from || !w_.from) return false;
    const Dequantized x = *x_.from, w = *w_.from;
    const bool by_output = op_ == Operator::conv ? w.axis == 0 : w.axis == 1 && options_.groups == 1;
    const auto usable = [&](float scale) { return scale > 0 && x.scales[0] > 0 && std::isnormal(scale * x.scales[0]); };
    if (!is_byte(x.levels.type) || !is_byte(w.levels.type) || x.scales.size() != 1 ||
        (w.scales.size() != 1 && !by_output) || !std::ranges::all_of(w.scales, usable))
      return false;
    const double room = INT32_MAX - terms_of(op_, w_.shape, options_.groups) * kLargestProduct;
    if (room < 0) return false;
    if (bias_ && bias_->from && adds_to_sums(*bias_->from, x.scales[0], w.scales, room))
      bias_ = Value(bias_->from->levels);
    options_.quantization = {.x_zero_point = x.zero_points[0], .x_scale = x.scales[0]};
    levels_.scales = w.scales;
    if (std::ranges::any_of(w.zero_points, [](int32_t point) { return point != 0; }))
      levels_.zero_points.assign(w.zero_points.begin(), w.zero_points.end());
    constant_ = x.constant && w.constant;
    x_ = x.levels, w_ = w.levels;
    return true;
  }

  /// An int32 result has no scales.
  [[nodiscard]] Value in_levels(Type type, float scale = 1, int32_t zero_point = 0) const {
    ConvOptions options = options_;
    graph::Levels levels = levels_;
    Quantization& q = options.quantization;
    if (type == Type::int32) q.x_scale.reset(), levels.scales.clear();
    if (is_byte(type)) {
      const auto usable = [&](float w) { return scale > 0 && std::isnormal(w * q.x_scale.value_or(0) / scale); };
      if ((bias_ && bias_->type != Type::int32) || !std::ranges::all_of(levels.scales, usable)) return {};
      q.y_scale = scale, q.y_zero_point = zero_point;
    }
    const auto made = [&] {
      const Id w = weights(w_, constant_);
      return b_->graph.convolve(op_, b_->node(x_), w, bias_node(), options, dtype_of(type), levels);
    };
    Value y = b_->make(shape_, made, type);
    if (!is_byte(type)) y.remake = [layer = *this](Type to, float s, int32_t z) { return layer.in_levels(to, s, z); };
    return y;
  }

 private:
  // The library takes no empty extent, but ONNX Runtime convolves the padding of one.
  void keep_padding() {
    Dims shape = x_.shape;
    for (int axis = 2; axis < shape.size(); ++axis)
      shape[axis] += options_.padding[axis - 2] + options_.padding_end[axis - 2];
    x_ = b_->fill(x_.type, shape, 0);
    options_.padding = options_.padding_end = {};
  }

  static bool adds_to_sums(const Dequantized& bias, float x_scale, const std::vector<float>& w_scales, double room) {
    if (bias.levels.type != Type::int32 || !bias.levels.constant || !bias.constant) return false;
    for (int64_t c = 0; c < bias.levels.elements(); ++c) {
      const double wanted = x_scale * w_scales[c % w_scales.size()], given = bias.scales[c % bias.scales.size()];
      if (bias.zero_points[c % bias.zero_points.size()] != 0 || std::fabs(bias.levels.at(c)) > room ||
          !(std::fabs(given - wanted) <= kScaleTolerance * wanted))
        return false;
    }
    return true;
  }

  // The bias is packed with the weights.
  [[nodiscard]] Id weights(const Value& w, bool constant) const {
    return constant && w.constant && (!bias_ || bias_->constant) ? b_->feed(w, index_) : b_->node(w);
  }
  [[nodiscard]] std::optional<Id> bias_node() const { return bias_ ? std::optional(b_->node(*bias_)) : std::nullopt; }

  Builder* b_;
  int index_;
  Operator op_;
  ConvOptions options_;
  Value x_, w_;
  std::optional<Value> bias_;
  Dims shape_;
  graph::Levels levels_;
  bool constant_ = true;  // whether the scales and zero points are
};

Value convolve(Builder& b, const Call& call, const Value& x, const Value& w, const Value* bias) {
  Layer layer(b, call, x, w, bias);
  return layer.take_levels() ? layer.in_levels(Type::float32) : layer.in_floats();
}

Value conv(Builder& b, const Call& call) { return convolve(b, call, call[0], call[1], call.optional(2)); }

// Numbers for `dequantize` to read on the host. The graph gets them from `node`.
Value numbers(const std::vector<float>& values, bool constant, Id node) {
  return {
      .type = Type::float32, .shape = {std::ssize(values)}, .node = node, .constant = constant, .data = values.data()};
}

Value conv_integer(Builder& b, const Call& call) {
  const auto levels = [&](size_t i) {
    const Value* zero_point = call.optional(i + 2);
    const std::vector<float> ones(zero_point == nullptr ? 1 : zero_point->elements(), 1);
    return dequantize(b, call[i], numbers(ones, true, b.fill(Type::float32, {std::ssize(ones)}, 1).node), zero_point,
                      0);
  };
  Layer layer(b, call, levels(0), levels(1), nullptr);
  require(layer.take_levels(), "x_zero_point must be one value");
  return layer.in_levels(Type::int32);
}

Value qlinear_conv(Builder& b, const Call& call) {
  const Value x = dequantize(b, call[0], call[1], &call[2]), w = dequantize(b, call[3], call[4], &call[5], 0);
  std::optional<Value> bias;
  std::vector<float> scales = w.from->scales;
  if (call.has(8)) {
    for (float& scale : scales) scale *= x.from->scales[0];
    const Id product = combine(b, Function::multiply, call[4], call[1]).node;
    bias = dequantize(b, call[8], numbers(scales, call[4].constant && call[1].constant, product), nullptr, 0);
  }
  return quantize(b, convolve(b, call, x, w, bias ? &*bias : nullptr), call[6], &call[7], call[7].type);
}

}  // namespace

bool is_convolution(const Node& node) { return node.op.find("Conv") != std::string::npos; }

// ONNX Runtime has kernels near the peak for convolutions of two axes, and only Winograd's fewer products beat those.
bool gains(const Model& model, const Node& node, bool dequantized) {
  constexpr int64_t kLeastChannels = 8;
  const Ints &w = model.input(node, node.op == "QLinearConv" ? 3 : 1)->shape, strides = node.ints("strides");
  if (node.op == "ConvTranspose" || w.size() != 4) return true;
  const bool overlaps = w[2] > (strides.empty() ? 1 : strides.front()) || w[3] > (strides.empty() ? 1 : strides.back());
  return node.op == "Conv" && !dequantized && overlaps && w[1] >= kLeastChannels;
}

Rules convolution_rules() {
  constexpr std::string_view kGeometry = "auto_pad dilations group kernel_shape pads strides";
  return {{"Conv", "f", kGeometry, conv, check_convolution<1>},
          {"ConvTranspose", "f", "auto_pad dilations group kernel_shape output_padding output_shape pads strides", conv,
           check_convolution<1>},
          {"ConvInteger", "bbv", kGeometry, conv_integer, check_convolution<1>},
          {"QLinearConv", "bvvbvvvvw", kGeometry, qlinear_conv, check_convolution<3>}};
}

}  // namespace tilefold::onnx
