// A graph of convolutions and of what lies between them. Nodes are values: none changes another, and each comes after
// its arguments. Every front end builds this one graph, and it knows nothing of devices.
//
// Arithmetic between nodes is float32. A node's type says how it is rounded where it has to be stored, so a chain of
// 16-bit nodes is rounded less often than its definition says, and never more. Only `Function::round` must round.
// Integer types are for the CPU. An int32 that a pass reads is rounded to float32.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/integer.hpp"
#include "graph/function.hpp"
#include "tilefold/plan.hpp"

namespace tilefold::graph {

using Id = int;

/// Position o of an axis stands for the real position (multiplier * o + offset) / divisor of another.
struct Line {
  int64_t multiplier = 1, offset = 0, divisor = 1;
  bool operator==(const Line&) const = default;
};

/// What lies past the ends of an axis.
enum class Edge { fill, replicate, reflect, wrap };

enum class Moment { mean, variance };

/// What is known of an input that is a convolution's weights.
enum class Weights {
  changing,
  constant,  ///< they are packed once, so nothing of a single run may be folded into them
  shared,    ///< the same, and graphs of other extents use the packed copy too
};

struct Input {
  int index;
  Dims strides;
  int alignment;  ///< bytes: the largest power of two, up to 16, that divides the address
  Weights weights = Weights::changing;
};
struct Constant {
  float value;
};
/// One axis, which holds the fractional part of each position of the line.
struct Ramp {
  Line line;
};
/// What `strides` and `offset` would see of the argument if that lay densely at `source_strides`: any slice,
/// permutation, reshape or broadcast.
struct View {
  Dims source_strides, strides;
  int64_t offset;
};
/// Takes the positions of the line, rounded down, along one axis: padding, repetition, flips and upsampling.
struct Remap {
  int axis;
  Line line;
  Edge edge;
  float fill;
};
struct Concat {
  int axis;
};
/// Over the axes in the mask, which keep an extent of 1. Each `group` neighbours along axis 1 share one value.
/// The variance is the mean of the squared deviations.
struct Statistic {
  Moment moment;
  unsigned axes;
  int64_t group;
};
/// The scales and zero points of 8-bit weights: none, one, or one for each output channel.
struct Levels {
  std::vector<float> scales;
  std::vector<uint8_t> zero_points;  ///< as bytes of w's type

  /// Gives `tensors` views of these.
  void add_to(ConvTensors& tensors) const;
};
/// Of x, w and perhaps a bias. The options hold the geometry and the precision.
struct Convolution {
  Operator op;
  std::shared_ptr<const ConvOptions> options;
  std::shared_ptr<const Levels> levels{};  ///< only if x and w are 8-bit
};

struct Node {
  std::variant<Input, Constant, Ramp, Pointwise, View, Remap, Concat, Statistic, Convolution> form;
  DType dtype;
  Dims shape;
  std::vector<Id> args{};

  template <class Form>
  [[nodiscard]] const Form* as() const {
    return std::get_if<Form>(&form);
  }
  [[nodiscard]] bool is(Function function) const { return as<Pointwise>() && as<Pointwise>()->function == function; }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] int64_t bytes() const { return elements() * static_cast<int64_t>(element_bytes(dtype)); }
};

/// A value that a run hands back, in dense memory of its own. Without strides the planner picks the layout.
struct Output {
  Id node;
  DType dtype;
  std::optional<Dims> strides{};
  /// Given for a window of a larger tensor, whose strides it has.
  std::optional<int> window_alignment{};
};

/// Each builder validates its arguments, and may return a node that exists. No tensor is empty.
class Graph {
 public:
  Id input(DType dtype, const Dims& shape, const Dims& strides, int alignment = 16,
           Weights weights = Weights::changing);
  Id constant(float value);
  Id ramp(int64_t extent, const Line& line);
  Id apply(Function function, std::vector<Id> args, DType dtype = DType::float32);
  Id activate(Id x, const Activation& activation, DType dtype);
  /// Rounds x only if `dtype` does not hold all of its type's values.
  Id cast(Id x, DType dtype);
  Id view(Id x, const Dims& source_strides, const Dims& shape, const Dims& strides, int64_t offset = 0);
  Id reshape(Id x, const Dims& shape);
  Id remap(Id x, int axis, int64_t extent, const Line& line, Edge edge = Edge::replicate, float fill = 0);
  Id concat(std::vector<Id> parts, int axis);
  Id statistic(Id x, Moment moment, unsigned axes, int64_t group = 1);
  /// The result has `dtype`, which w has too unless it is float32.
  Id convolve(Operator op, Id x, Id w, std::optional<Id> bias, ConvOptions options, DType dtype);
  /// The same for 8-bit x and w. `options.quantization` decides which types the result may have.
  Id convolve(Operator op, Id x, Id w, std::optional<Id> bias, ConvOptions options, DType dtype, Levels levels);

  /// Adds the nodes of `part`, with `args` for its inputs, and returns what stands for its node `result`.
  Id append(const Graph& part, std::span<const Id> args, Id result);
  /// Takes the node as it is, and numbers an input. For rewrites, which know its shape.
  Id add(Node node);
  /// For rewrites too, which answer for the node's users.
  void replace(Id id, Node node) { nodes_[static_cast<size_t>(id)] = std::move(node); }

  [[nodiscard]] const Node& operator[](Id id) const { return nodes_[static_cast<size_t>(id)]; }
  /// The same, for an id that a caller gave.
  [[nodiscard]] const Node& at(Id id) const;
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] int inputs() const { return inputs_; }

 private:
  std::vector<Node> nodes_;
  int inputs_ = 0;
};

/// The strides of a dense tensor whose axes are in order, but for `innermost` if that is given.
Dims dense_strides(const Dims& shape, std::optional<int> innermost = {});

/// Whether the strides give each element a place of its own, with no gaps.
bool is_dense(const Dims& shape, const Dims& strides);

/// The least and the greatest of the line's first `extent` positions, rounded down.
std::pair<int64_t, int64_t> reach(const Line& line, int64_t extent);

}  // namespace tilefold::graph
