// Builds one pass: follows nodes back to memory, turning index maps into indices and the rest into values.
#pragma once

#include <map>

#include "graph/indexer.hpp"
#include "graph/step.hpp"

namespace tilefold::graph {

/// What a pass asks of the schedule that it is part of.
class Storage {
 public:
  virtual ~Storage() = default;
  /// Whether the node is read from memory, now or once it has been asked for.
  [[nodiscard]] virtual bool is_stored(Id id) const = 0;
  /// Where the node is. Whatever has to run for that comes before the pass that asks.
  virtual Place fetch(Id id) = 0;
  /// Whether the node is waiting for a pass that meets all its elements to store it on the way.
  [[nodiscard]] virtual bool is_waiting(Id id) const = 0;
};

class Lowering {
 public:
  /// The pass covers `shape`. `outer` is a mask of its axes, and `lane` is not among them.
  Lowering(const Graph& graph, Storage& storage, const Dims& shape, unsigned outer, int lane);

  /// The value of a node of the pass's shape, or of its row statistic. The node itself is computed even if it is
  /// stored.
  int compute(Id id);
  /// The same, but a stored node is read.
  int read(Id id) { return value(id, own_position(id), kNone); }
  int round(int value, DType dtype);
  /// The place has the pass's shape, or an extent of 1 along the lanes.
  void store(int value, const Place& place);

  /// The waiting nodes that the pass computes, with their values.
  [[nodiscard]] const std::vector<std::pair<Id, int>>& adopted() const { return adopted_; }
  Pass& pass() { return pass_; }

 private:
  struct Known {
    Position at;
    int guard, value;
  };

  [[nodiscard]] Position own_position(Id id) const;
  int value(Id id, const Position& at, int guard);
  int evaluate(Id id, const Position& at, int guard);
  int pointwise(const Node& node, const Position& at, int guard);
  int remap(const Node& node, Position at, int guard);
  int concat(const Node& node, Position at, int guard);
  int row_statistic(Id id, Position at, int guard);
  int load(const Place& place, const Position& at, int guard);
  Access access(const Place& place, const Position& at, int guard);

  int add(Value value);
  int constant(float number) { return add({.op = Value::Op::constant, .number = number}); }
  int apply(Function function, int a, int b) { return add({Value::Op::function, {a, b, kNone}, kNone, {function}}); }
  int select(int guard, int inside, int outside);

  const Graph& graph_;
  Storage& storage_;
  Dims shape_;
  std::vector<int> box_axis_;  // of each axis of the shape
  Pass pass_;
  Indexer indexer_;
  std::multimap<Id, Known> known_;
  std::vector<std::pair<Id, int>> adopted_;
};

}  // namespace tilefold::graph
