// Between floats and 8-bit levels.
#include <algorithm>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

// One value, or one for each position of an axis, shaped to broadcast against x.
Id along(Builder& b, const Value& values, const Value& x, int64_t axis) {
  if (values.elements() == 1) return b.graph.constant(static_cast<float>(values.at(0)));
  const int at = axis_of(axis, x.rank());
  require(values.shape == Dims{x.shape[at]}, "scales or zero points have the shape ", values.shape,
          ", but need one value for each position of axis ", at, " of ", x.shape);
  Dims shape = values.shape;
  while (shape.size() < x.rank() - at) shape.push_back(1);
  return b.node(Builder::reshape(values, shape));
}

bool is_zero(const Value* zero_point) {
  for (int64_t i = 0; zero_point != nullptr && i < zero_point->elements(); ++i) {
    if (zero_point->at(i) != 0) return false;
  }
  return true;
}

void check_linear(const Model& model, const Node& node) {
  require(node.integer("block_size", 0) == 0, "it quantises in blocks");
  require(node.integer("precision", 0) <= 1 && model.input(node, 1)->type == Type::float32, "its scale is not float32");
}

Value quantize_linear(Builder& b, const Call& call) {
  const Type type = call.has(2) ? call[2].type : call.node.integer("output_dtype", 0) == 3 ? Type::int8 : Type::uint8;
  return quantize(b, call[0], call[1], call.optional(2), type, call.node.integer("axis", 1));
}

Value dequantize_linear(Builder& b, const Call& call) {
  return dequantize(b, call[0], call[1], call.optional(2), call.node.integer("axis", 1));
}

// ONNX Runtime's own quantiser writes these between its QLinearConv nodes.
template <Function kFunction>
Value qlinear(Builder& b, const Call& call) {
  const Value y = combine(b, kFunction, dequantize(b, call[0], call[1], call.optional(2)),
                          dequantize(b, call[3], call[4], call.optional(5)));
  return quantize(b, y, call[6], call.optional(7), call[0].type);
}

void check_cast(const Model& model, const Node& node) {
  const Type from = model.input(node, 0)->type, to = model.tensors[node.outputs[0]].type;
  require(from == Type::int64 ? to == from : to == Type::float32, "it casts to another type than float32");
}

Value cast(Builder& b, const Call& call) {
  const Value& x = call[0];
  if (x.type == Type::float32 || x.type == Type::int64) return x;
  if (x.remake) return x.remake(Type::float32, 1, 0);
  return b.make(x.shape, [&] { return b.with(Function::multiply, b.node(x), 1); });
}

}  // namespace

Value dequantize(Builder& b, const Value& x, const Value& scale, const Value* zero_point, int64_t axis) {
  Value y = b.make(x.shape, [&] {
    const Id levels = b.node(x);
    return b.apply(Function::multiply,
                   is_zero(zero_point) ? levels : b.apply(Function::subtract, levels, along(b, *zero_point, x, axis)),
                   along(b, scale, x, axis));
  });
  const int64_t count = std::max(scale.elements(), zero_point == nullptr ? 1 : zero_point->elements());
  Dequantized from{x,
                   {},
                   {},
                   count == 1 ? 0 : axis_of(axis, x.rank()),
                   scale.constant && (zero_point == nullptr || zero_point->constant)};
  for (int64_t i = 0; i < count; ++i) {
    from.scales.push_back(static_cast<float>(scale.at(scale.elements() == 1 ? 0 : i)));
    from.zero_points.push_back(
        zero_point == nullptr ? 0 : static_cast<int32_t>(zero_point->at(zero_point->elements() == 1 ? 0 : i)));
  }
  y.from = std::make_shared<const Dequantized>(std::move(from));
  return y;
}

Value quantize(Builder& b, const Value& x, const Value& scale, const Value* zero_point, Type type, int64_t axis) {
  if (scale.elements() == 1 && (zero_point == nullptr || zero_point->elements() == 1)) {
    const auto step = static_cast<float>(scale.at(0));
    const auto point = static_cast<int32_t>(zero_point == nullptr ? 0 : zero_point->at(0));
    if (x.from && x.from->levels.type == type && x.from->scales == std::vector{step} && x.from->zero_points[0] == point)
      return x.from->levels;
    if (Value y = x.remake ? x.remake(type, step, point) : Value{}; y.type == type) return y;
  }
  const auto made = [&] {
    Id y = b.apply(Function::divide, b.node(x), along(b, scale, x, axis));
    // An odd zero point would send ties the other way.
    if (!is_zero(zero_point))
      y = b.apply(Function::add, b.graph.apply(Function::nearest, {y}), along(b, *zero_point, x, axis));
    return b.graph.cast(y, dtype_of(type));
  };
  return b.make(x.shape, made, type);
}

Rules quantization_rules() {
  return {{"QuantizeLinear", "fv", "axis block_size output_dtype precision saturate", quantize_linear, check_linear},
          {"DequantizeLinear", "wv", "axis block_size output_dtype", dequantize_linear, check_linear},
          {"com.microsoft.QLinearAdd", "bvvbv", "", qlinear<Function::add>},
          {"com.microsoft.QLinearMul", "bvvbv", "", qlinear<Function::multiply>},
          {"Cast", "a", "to saturate round_mode", cast, check_cast}};
}

}  // namespace tilefold::onnx
