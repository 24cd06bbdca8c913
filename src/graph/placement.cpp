#include "graph/placement.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "graph/pass.hpp"

namespace tilefold::graph {
namespace {

using Need = Placement::Need;

// The most nodes that a pass may hold for one value, counted as a tree. It bounds the time to compile.
constexpr int64_t kMostWork = 160;
// Passes are told apart up to this many readers of a value.
constexpr size_t kMostTracked = 8;
// A value that this many remaps read is a window's source.
constexpr int kLeastTaps = 3;

void merge(std::vector<Id>& set, const std::vector<Id>& more, size_t most) {
  for (const Id id : more) {
    if (set.size() < most && std::find(set.begin(), set.end(), id) == set.end()) set.push_back(id);
  }
}

// The axis of `to` that shares the most positions with an axis of this stride and extent, in one dense memory.
std::optional<int> matching_axis(int64_t stride, int64_t extent, const Dims& shape, const Dims& strides) {
  std::optional<int> best;
  int64_t most = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (strides[axis] == 0) continue;
    const int64_t shared = std::min(stride * extent, strides[axis] * shape[axis]) / std::max(stride, strides[axis]);
    if (shared > most) best = axis, most = shared;
  }
  return best;
}

class Placer {
 public:
  Placer(const Fused& fused, std::span<const Output> outputs)
      : fused_(fused), graph_(fused.graph), placements_(graph_.size()), facts_(graph_.size()) {
    pass_lanes_back();
    for (const Id id : fused.order) choose_lane(id);
    for (const Output& output : outputs) {
      facts_[output.node].passes.push_back(-1 - static_cast<Id>(&output - outputs.data()));
      facts_[output.node].widest_reader = 1;
      facts_[output.node].free_output |= !output.strides && output.dtype == graph_[output.node].dtype;
    }
    for (auto id = fused.order.rbegin(); id != fused.order.rend(); ++id) tell_arguments(*id);
    for (const Id id : fused.order) decide(id);
  }

  std::vector<Placement> result() && { return std::move(placements_); }

 private:
  struct Facts {
    std::optional<int> wanted_lane;
    std::vector<Id> passes;     // that would read it if nothing were stored by choice
    size_t widest_reader = 0;   // the most passes that one of its readers has
    int later_blocks = 0;       // blocks that come after it
    int blocks_after_use = -1;  // and after the last pass that reads it
    int taps = 0;
    bool operand = false, convolved = false, free_output = false;
    // What a reader meets on its way to memory:
    std::vector<Id> sources;
    int64_t work = 1;
    bool computed = false;
  };

  [[nodiscard]] bool is_block(Id id) const { return fused_.block(id) != nullptr; }
  [[nodiscard]] bool is_column_statistic(Id id) const {
    return graph_[id].as<Statistic>() && !row_axis(graph_, placements_, id);
  }

  // A convolution wants its channels innermost, and so do the nodes that lead to it.
  void pass_lanes_back() {
    for (auto id = fused_.order.rbegin(); id != fused_.order.rend(); ++id) {
      const Node& node = graph_[*id];
      const std::optional<int> lane = facts_[*id].wanted_lane;
      if (const Block* block = fused_.block(*id)) {
        facts_[block->x].wanted_lane = 1;
        if (block->residual && graph_[*block->residual].shape == node.shape) facts_[*block->residual].wanted_lane = 1;
      } else if (lane && !node.as<Statistic>()) {
        for (const Id arg : node.args) {
          const Dims& shape = graph_[arg].shape;
          std::optional<int> axis = *lane + shape.size() - node.shape.size();
          if (const View* view = node.as<View>())
            axis = matching_axis(view->strides[*lane], node.shape[*lane], shape, view->source_strides);
          if (axis && *axis >= 0 && shape[*axis] > 1) facts_[arg].wanted_lane = axis;
        }
      }
    }
  }

  [[nodiscard]] std::optional<int> inherited_lane(const Node& node) const {
    if (const Input* input = node.as<Input>()) {
      std::optional<int> best;
      for (int axis = 0; axis < node.shape.size(); ++axis) {
        const int64_t step = std::abs(input->strides[axis]);
        if (node.shape[axis] > 1 && step > 0 && (!best || step < std::abs(input->strides[*best]))) best = axis;
      }
      return best;
    }
    if (node.args.empty()) return std::nullopt;
    // What comes from outside has the least say.
    const Id largest = *std::max_element(node.args.begin(), node.args.end(), [&](Id a, Id b) {
      return std::pair(graph_[a].elements(), !graph_[a].as<Input>()) <
             std::pair(graph_[b].elements(), !graph_[b].as<Input>());
    });
    const Dims& shape = graph_[largest].shape;
    const int lane = placements_[largest].lane_axis;
    if (shape.empty()) return std::nullopt;
    if (const View* view = node.as<View>())
      return matching_axis(view->source_strides[lane], shape[lane], node.shape, view->strides);
    return lane + node.shape.size() - shape.size();
  }

  void choose_lane(Id id) {
    const Node& node = graph_[id];
    std::optional<int> lane = is_block(id) ? 1 : facts_[id].wanted_lane ? facts_[id].wanted_lane : inherited_lane(node);
    if (lane && node.shape[*lane] == 1) lane.reset();
    for (int axis = node.shape.size() - 1; axis >= 0 && !lane; --axis) {
      if (node.shape[axis] > 1) lane = axis;
    }
    placements_[id].lane_axis = lane.value_or(0);
  }

  void tell_arguments(Id id) {
    Facts& facts = facts_[id];
    facts.later_blocks = blocks_seen_;
    const bool own_pass = is_block(id) || is_column_statistic(id) || facts.operand || facts.free_output;
    const bool ends_here = own_pass || facts.blocks_after_use < 0;
    const int blocks_after_use = ends_here ? blocks_seen_ : facts.blocks_after_use;
    // A mean and a variance share their pass.
    const std::vector<Id> passes =
        !own_pass ? facts.passes : std::vector{is_column_statistic(id) ? graph_.size() + graph_[id].args[0] : id};
    const Remap* map = graph_[id].as<Remap>();
    for (const Id arg : fused_.reads(id)) {
      Facts& read = facts_[arg];
      ++placements_[arg].readers;
      merge(read.passes, passes, kMostTracked);
      read.widest_reader = std::max(read.widest_reader, passes.size());
      if (read.blocks_after_use < 0 || blocks_after_use < read.blocks_after_use)
        read.blocks_after_use = blocks_after_use;
      read.operand |= is_block(id);
      read.convolved |= is_block(id) && fused_.block(id)->residual != arg;
      if (map != nullptr) read.taps += map->line.divisor > 1 ? kLeastTaps : std::max(facts.taps, 1);
      if (graph_[id].as<View>()) read.taps += facts.taps;
    }
    if (is_block(id)) ++blocks_seen_;
  }

  void gather_sources(Id id) {
    Facts& facts = facts_[id];
    facts.work = 1, facts.sources.clear();
    facts.computed = !is_strided(graph_, id);
    for (const Id arg : graph_[id].args) {
      merge(facts.sources, facts_[arg].sources, kMostWork);
      facts.work += facts_[arg].work;
      facts.computed |= facts_[arg].computed;
    }
  }

  void store(Id id, Need need) {
    placements_[id].need = need;
    facts_[id].sources = {id}, facts_[id].work = 1, facts_[id].computed = false;
  }

  void decide(Id id) {
    const Node& node = graph_[id];
    if (node.as<Input>()) return store(id, Need::none);
    if (is_block(id) || is_column_statistic(id)) return store(id, Need::now);
    gather_sources(id);
    const Facts& facts = facts_[id];
    int64_t source_bytes = 0;
    for (const Id source : facts.sources) source_bytes += graph_[source].bytes();
    const bool forks = facts.passes.size() > facts.widest_reader ||
                       (facts.passes.size() == kMostTracked && placements_[id].readers > 1);
    const bool waits = facts.blocks_after_use >= 0 && facts.blocks_after_use < facts.later_blocks - 1;
    const Concat* joined = node.as<Concat>();

    // Its kernel cannot compute it; it would outgrow a pass; or lanes would have to choose among the parts.
    if ((facts.convolved && facts.computed) || facts.work > kMostWork ||
        (joined != nullptr && (forks || joined->axis == placements_[id].lane_axis))) {
      return store(id, Need::now);
    }
    // It would be computed or gathered for each tap, or would keep more memory in use than it takes itself.
    const bool shuffles = node.as<View>() && graph_[node.args[0]].as<View>();
    if ((facts.taps >= kLeastTaps && node.as<Pointwise>()) || (facts.taps > kLeastTaps && shuffles) ||
        (waits && facts.computed && source_bytes > node.bytes() * (node.is(Function::copy) ? 1 : 2))) {
      return store(id, Need::now);
    }
    // Reading it back is cheaper than reading its sources again. An upsampled source counts at the size that it is read
    // at.
    const bool is_vector = node.shape.empty() || node.elements() == node.shape[placements_[id].lane_axis];
    const bool costly = 4 * source_bytes > 5 * node.bytes() || (facts.sources.size() > 1 && facts.work > kMostWork / 4);
    if (facts.free_output || (facts.computed && (facts.operand || (forks && costly && !is_vector))))
      store(id, Need::soon);
  }

  const Fused& fused_;
  const Graph& graph_;
  std::vector<Placement> placements_;
  std::vector<Facts> facts_;
  int blocks_seen_ = 0;
};

}  // namespace

std::optional<int> row_axis(const Graph& graph, std::span<const Placement> placements, Id id) {
  const Statistic& statistic = *graph[id].as<Statistic>();
  const Id x = graph[id].args[0];
  const int lane = placements[static_cast<size_t>(x)].lane_axis;
  if (statistic.group == 1 && statistic.axes == 1U << lane && graph[x].shape[lane] <= kLongestRow) return lane;
  return std::nullopt;
}

bool is_strided(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (const Remap* map = node.as<Remap>()) {
    const auto [low, high] = reach(map->line, node.shape[map->axis]);
    return map->line.divisor == 1 && low >= 0 && high < graph[node.args[0]].shape[map->axis];
  }
  return node.as<View>() || node.is(Function::copy);
}

std::vector<Placement> place(const Fused& fused, std::span<const Output> outputs) {
  return Placer(fused, outputs).result();
}

}  // namespace tilefold::graph
