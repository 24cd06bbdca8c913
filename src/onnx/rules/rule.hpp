// What the provider knows of one ONNX operator. A claim is made before any shape is known, and cannot be handed back.
// So a rule declines all that it could not run for some valid input.
#pragma once

#include "core/text.hpp"
#include "onnx/rules/builder.hpp"

namespace tilefold::onnx {

/// One output of one node, with the values of its inputs.
struct Call {
  const Node& node;
  int index;  ///< of the node
  size_t output;
  const std::vector<Value>& values;

  [[nodiscard]] bool has(size_t i) const { return node.input(i) != kAbsent; }
  const Value& operator[](size_t i) const {
    require(has(i), "input ", i, " is missing");
    return values[node.inputs[i]];
  }
  /// Null if the node leaves that input out.
  [[nodiscard]] const Value* optional(size_t i) const { return has(i) ? &(*this)[i] : nullptr; }
  /// A list that older operator sets give as an attribute, and newer ones as an input. Empty if it is neither.
  [[nodiscard]] Ints list(std::string_view attribute, size_t i) const {
    return has(i) ? (*this)[i].ints : node.ints(attribute);
  }
};

struct Rule {
  std::string_view op;
  /// A letter for each input, of which the last repeats.
  /// Sizes are int64 values that follow from shapes and constants.
  ///   f  float32             b  8-bit             t  float32 or 8-bit           w  8-bit or int32
  ///   n  float32 or sizes    m  t or sizes        a  m or int32
  ///   v  read on the host    c  a small constant  -  not read
  std::string_view operands;
  std::string_view attributes;  ///< those that it understands, with spaces between
  Value (*lower)(Builder&, const Call&);
  /// Throws the reason to decline.
  void (*check)(const Model&, const Node&) = nullptr;

  [[nodiscard]] char operand(size_t i) const { return operands[std::min(i, operands.size() - 1)]; }
};

const Rule* find_rule(std::string_view op);

/// Each file of this folder has one list.
using Rules = std::vector<Rule>;
Rules convolution_rules(), quantization_rules(), pointwise_rules(), statistic_rules(), view_rules(), resampling_rules();

bool is_convolution(const Node& node);
/// Whether tilefold runs this convolution clearly faster than ONNX Runtime. `dequantized` says that its input is.
bool gains(const Model& model, const Node& node, bool dequantized);

// What rules share.
Value dequantize(Builder& b, const Value& x, const Value& scale, const Value* zero_point, int64_t axis = 1);
Value quantize(Builder& b, const Value& x, const Value& scale, const Value* zero_point, Type type, int64_t axis = 1);
Value combine(Builder& b, Function function, const Value& x, const Value& y);

}  // namespace tilefold::onnx
