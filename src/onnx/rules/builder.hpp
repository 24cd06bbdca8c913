// Builds a region's graph for inputs of known shapes.
//
// ONNX computes shapes with the operators that it has for data. So an int64 tensor is a list of numbers here, worked
// out while the graph is built, and the builder's moves serve both kinds. An empty tensor has a shape and no node.
#pragma once

#include <functional>
#include <memory>

#include "graph/graph.hpp"
#include "onnx/model.hpp"

namespace tilefold::onnx {

using graph::Function;
using graph::Id;

struct Dequantized;

struct Value {
  Type type = Type::unknown;
  Dims shape{};
  Id node = kAbsent;     ///< has the same elements in the same order, but perhaps another shape
  int source = kAbsent;  ///< the region's input that it is, if it has no node
  bool constant = false;
  const void* data = nullptr;  ///< only if every run of this plan has the same there
  Ints ints{};
  /// The integers that it stands for.
  std::shared_ptr<const Dequantized> from{};
  /// Of an 8-bit convolution: makes it again with a result of another type, whose scale and zero point follow.
  std::function<Value(Type, float, int32_t)> remake{};

  [[nodiscard]] int rank() const { return shape.size(); }
  [[nodiscard]] int64_t elements() const { return elements_of(shape); }
  /// Element i of `data`.
  [[nodiscard]] double at(int64_t i) const;
};

/// scale * (levels - zero_point), with one scale and zero point, or one for each position along `axis`.
struct Dequantized {
  Value levels;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;
  int axis;
  bool constant;  ///< whether the scales and zero points are
};

DType dtype_of(Type type);

/// The largest power of two, up to 16, that divides the address.
int alignment_of(const void* data);

/// Counts from the end if negative.
int axis_of(int64_t axis, int rank);

Dims broadcast(const Dims& a, const Dims& b);

class Builder {
 public:
  /// What one of the graph's inputs is.
  struct Feed {
    int source;
    int layer = kAbsent;  ///< the node whose constant weights it is
  };

  /// `weights` says how constant ones are used.
  Builder(std::span<const Argument> arguments, graph::Weights weights) : arguments_(arguments), weights_(weights) {}

  graph::Graph graph;
  std::vector<Feed> feeds;

  /// The node, in the value's own shape.
  Id node(const Value& x);
  /// The same, but a constant number stays one.
  Id operand(const Value& x);
  /// An input of its own. Unless `layer` is absent, it is that node's weights, and is packed once.
  Id feed(const Value& x, int layer);

  /// A float32 value. `make` is not called if it is empty.
  template <class Make>
  Value make(const Dims& shape, Make make, Type type = Type::float32) {
    return {type, shape, elements_of(shape) == 0 ? kAbsent : make()};
  }

  Id apply(Function function, Id a) { return graph.apply(function, {a}); }
  Id apply(Function function, Id a, Id b) { return graph.apply(function, {a, b}); }
  Id with(Function function, Id a, float b) { return apply(function, a, graph.constant(b)); }
  Id activate(Id x, const Activation& activation) { return graph.activate(x, activation, DType::float32); }

  Value fill(Type type, const Dims& shape, float number);
  static Value reshape(const Value& x, const Dims& shape);
  /// Strides are over x's elements in order.
  Value view(const Value& x, const Dims& shape, const Dims& strides, int64_t offset = 0);
  Value take(const Value& x, int axis, int64_t extent, int64_t start, int64_t step = 1);
  Value expand(const Value& x, const Dims& shape);
  Value permute(const Value& x, const Ints& order);

 private:
  std::span<const Argument> arguments_;
  graph::Weights weights_;
  std::multimap<int, Id> fed_;  // by source
};

/// An int64 value.
Value sizes(const Dims& shape, Ints ints);

}  // namespace tilefold::onnx
