// What a box of a node's elements reads of its arguments, and the node as it is within that box alone.
#pragma once

#include "core/problem.hpp"
#include "graph/fusion.hpp"

namespace tilefold::graph {

struct Box {
  Dims first, extent;

  static Box whole(const Dims& shape);
  [[nodiscard]] int64_t end(int axis) const { return first[axis] + extent[axis]; }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] bool contains(const Box& other) const;
  void set(int axis, int64_t begin, int64_t end) { first[axis] = begin, extent[axis] = end - begin; }
};

struct Part {
  Id node;
  Box box;
};

/// What a box of a node reads, and the numbers of the node's form that depend on where the box lies.
struct Piece {
  std::vector<Part> reads;
  std::vector<int64_t> numbers;
};

/// A step along the node's `axis` is `pitch` steps along the argument's `from`.
struct Link {
  int axis;
  Id arg;
  int from;
  double pitch;
};

/// Knows the nodes by their kind. One of any other kind is computed whole, from whole arguments.
class Windows {
 public:
  /// `fused` must outlive this.
  explicit Windows(const Fused& fused);

  [[nodiscard]] const Graph& graph() const { return fused_.graph; }

  /// Grows the box to one that the node can be cut to, and in which its block stays one call of a kernel.
  void widen(Id id, Box& box) const;
  /// The box must have been widened.
  void cut(Id id, const Box& box, Piece& piece) const;
  /// Adds the piece to `tile`, where `args` stand for its reads. Not for an input.
  Id build(Graph& tile, Id id, const Box& box, const Piece& piece, std::vector<Id> args) const;

  [[nodiscard]] std::vector<Link> links(Id id) const;

 private:
  /// Axes of a view's source that lie one within the other, from which no index of the view carries into another run.
  struct Run {
    int64_t unit, span;            ///< the source's stride of the innermost, and the elements of all
    std::vector<int> source, own;  ///< axes of the source, with the outermost last, and of the view
  };

  static std::vector<Run> runs_of(const Node& view, const Dims& source);
  [[nodiscard]] bool is_cuttable(Id id) const;
  void cut_view(Id id, const Box& box, Piece& piece) const;
  void cut_convolution(Id id, const Box& box, Piece& piece) const;

  const Fused& fused_;
  std::vector<std::vector<Run>> runs_;   // of views
  std::vector<std::vector<Axis>> axes_;  // of the convolutions that can be cut
};

}  // namespace tilefold::graph
