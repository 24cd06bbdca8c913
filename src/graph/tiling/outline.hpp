// A graph as tiling sees it: the row of values that an untiled run stores, and how long it keeps each.
//
// Position p of the row lies after its first p values. A run can stop at any position, with only those values whole in
// memory that are still needed there.
#pragma once

#include "graph/placement.hpp"
#include "graph/step.hpp"
#include "graph/tiling/grid.hpp"

namespace tilefold::graph {

class Outline {
 public:
  struct Value {
    Id node;
    Dims strides;        ///< when it is whole
    int output = kNone;  ///< of the graph
    /// A statistic over more than a pixel's channels. It counts itself and the other moment that follows it, if any,
    /// and that one has 0.
    std::optional<int> moments{};
  };
  /// The last two values that read a node, which may be the same one.
  struct Readers {
    int last = kNone, before = kNone;
  };

  Outline(Graph graph, std::span<const Output> outputs);
  Outline(const Outline&) = delete;
  Outline& operator=(const Outline&) = delete;

  [[nodiscard]] const Graph& graph() const { return fused_.graph; }
  [[nodiscard]] const Block* block(int value) const { return fused_.block(values_[value].node); }
  [[nodiscard]] const Windows& windows() const { return windows_; }
  [[nodiscard]] const Directions& directions() const { return directions_; }

  [[nodiscard]] int size() const { return static_cast<int>(values_.size()); }
  [[nodiscard]] int outputs() const { return static_cast<int>(outputs_.size()); }
  [[nodiscard]] const Value& operator[](int value) const { return values_[value]; }
  [[nodiscard]] const Node& node(int value) const { return graph()[values_[value].node]; }
  /// The node's place in the row, or kNone.
  [[nodiscard]] int value_of(Id id) const { return value_of_[id]; }
  [[nodiscard]] const Readers& readers(Id id) const { return readers_[id]; }
  /// Whether a value from before the position is still needed there.
  [[nodiscard]] bool outlives(int value, int position) const {
    return values_[value].output != kNone || readers_[values_[value].node].last >= position;
  }

  /// Those for the values that outlive the position. The last of them that is no statistic decides.
  [[nodiscard]] std::vector<Grid> grids_before(int position) const;
  /// Those for what a statistic is taken of.
  [[nodiscard]] std::vector<Grid> grids_of_statistic(int value) const;
  /// Whether some statistic is taken across the grid's tiles. If none is, each tile can take its own.
  [[nodiscard]] bool splits_statistics(const Grid& grid) const;

 private:
  static Fused fuse_apart(Graph graph, std::vector<Output>& outputs);
  void list_values();
  void find_readers();

  std::vector<Output> outputs_;
  Fused fused_;
  std::vector<Placement> placements_;
  Windows windows_;
  Directions directions_;
  std::vector<Value> values_;
  std::vector<int> value_of_;
  std::vector<Readers> readers_;
};

}  // namespace tilefold::graph
