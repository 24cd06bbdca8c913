// One tile: the boxes of every node that some boxes of the results need, and the graph that computes just those.
#pragma once

#include <functional>

#include "graph/tiling/windows.hpp"

namespace tilefold::graph {

/// The boxes that are asked of each node. Near ones become one. Far ones stay apart, as the two ends of an axis that
/// wraps do.
class Demand {
 public:
  explicit Demand(const Windows& windows) : windows_(windows), boxes_(windows.graph().size()) {}

  void clear();
  void ask(Id id, Box box);
  /// Widens the node's boxes, and asks its arguments for what those read. All that read the node must have had their
  /// turn.
  void pass_on(Id id);

  [[nodiscard]] const std::vector<Box>& boxes(Id id) const { return boxes_[id]; }
  [[nodiscard]] int64_t elements(Id id) const;
  /// No node before this one has been asked for.
  [[nodiscard]] Id earliest() const { return earliest_; }

 private:
  const Windows& windows_;
  std::vector<std::vector<Box>> boxes_;
  Id earliest_ = 0;
  Piece piece_;
};

class Tile {
 public:
  /// Adds to a graph the input that stands for a part of a source.
  using Source = std::function<Id(Graph& graph, const Part& part)>;

  /// `stored` tells the nodes that are read from memory.
  Tile(const Windows& windows, const std::vector<bool>& stored)
      : windows_(windows), stored_(stored), demand_(windows) {}

  /// Becomes the tile with these results.
  void trace(std::span<const Part> results);

  /// What it reads of stored nodes, in the order of the graph's inputs.
  [[nodiscard]] const std::vector<Part>& sources() const { return sources_; }
  /// Tiles with equal signatures have the same graph, wherever they lie.
  [[nodiscard]] const std::vector<int64_t>& signature() const { return signature_; }

  /// Returns the node of each result.
  std::vector<Id> build(Graph& graph, const Source& source) const;

 private:
  [[nodiscard]] size_t holder(const Part& part) const;
  void sign(const Part& part);

  const Windows& windows_;
  const std::vector<bool>& stored_;
  Demand demand_;
  std::vector<Part> results_, sources_;
  Id last_ = 0;
  std::vector<int64_t> signature_;
};

}  // namespace tilefold::graph
