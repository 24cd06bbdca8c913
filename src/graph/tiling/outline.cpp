#include "graph/tiling/outline.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace tilefold::graph {
namespace {

// The nodes that the outputs need. With `weights`, those that serve only as weights and biases too.
std::vector<bool> needed_by(const Graph& graph, std::span<const Output> outputs, bool weights) {
  std::vector<bool> needed(graph.size());
  for (const Output& output : outputs) needed[output.node] = true;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const std::vector<Id>& args = graph[id].args;
    const size_t count = graph[id].as<Convolution>() && !weights ? 1 : args.size();
    for (size_t i = 0; i < count && needed[id]; ++i) needed[args[i]] = true;
  }
  return needed;
}

bool share_a_pass(const Node& a, const Node& b) {
  const Statistic *first = a.as<Statistic>(), *second = b.as<Statistic>();
  return a.args == b.args && first->axes == second->axes && first->group == second->group;
}

}  // namespace

Outline::Outline(Graph graph, std::span<const Output> outputs)
    : outputs_(outputs.begin(), outputs.end()),
      fused_(fuse_apart(std::move(graph), outputs_)),
      placements_(place(fused_, outputs_)),
      windows_(fused_),
      directions_(windows_),
      value_of_(fused_.graph.size(), kNone),
      readers_(fused_.graph.size()) {
  list_values();
  find_readers();
}

// First gives each output a node of its own, which has its type and is no input.
Fused Outline::fuse_apart(Graph graph, std::vector<Output>& outputs) {
  std::set<Id> taken;
  for (Output& output : outputs) {
    const DType dtype = graph[output.node].dtype;
    if (dtype == output.dtype && !graph[output.node].as<Input>() && taken.insert(output.node).second) continue;
    if (dtype == DType::float16 || dtype == DType::bfloat16)
      output.node = graph.apply(Function::round, {output.node}, dtype);
    output.node = graph.apply(Function::copy, {output.node}, output.dtype);
  }
  return fuse(std::move(graph), outputs);
}

void Outline::list_values() {
  const std::vector<bool> needed = needed_by(graph(), outputs_, true), is_data = needed_by(graph(), outputs_, false);
  std::vector<int> output_of(graph().size(), kNone);
  for (int i = 0; i < outputs(); ++i) output_of[outputs_[i].node] = i;
  for (Id id = 0; id < graph().size(); ++id) {
    const Node& node = graph()[id];
    if (!needed[id] || (placements_[id].need == Placement::Need::none && output_of[id] == kNone)) continue;
    Value value{id, node.shape.empty() ? Dims{} : dense_strides(node.shape, placements_[id].lane_axis), output_of[id]};
    if (value.output != kNone) value.strides = outputs_[value.output].strides.value_or(value.strides);
    if (node.as<Statistic>() && is_data[id] && !row_axis(graph(), placements_, id)) {
      const bool follows =
          !values_.empty() && values_.back().moments == 1 && share_a_pass(this->node(size() - 1), node);
      if (follows) values_.back().moments = 2;
      value.moments = follows ? 0 : 1;
    }
    value_of_[id] = size();
    values_.push_back(value);
  }
}

void Outline::find_readers() {
  for (Id id = graph().size() - 1; id >= 0; --id) {
    const Readers through = value_of_[id] != kNone ? Readers{value_of_[id]} : readers_[id];
    for (const Id arg : graph()[id].args) {
      Readers& readers = readers_[arg];
      readers = {std::max(readers.last, through.last),
                 std::max({readers.before, through.before, std::min(readers.last, through.last)})};
    }
  }
}

std::vector<Grid> Outline::grids_before(int position) const {
  for (int value = position - 1; value >= 0; --value) {
    const Id id = values_[value].node;
    if (outlives(value, position) && !values_[value].moments)
      return directions_.grids(id, placements_[id].lane_axis, 0);
  }
  return {Grid{}};
}

std::vector<Grid> Outline::grids_of_statistic(int value) const {
  const Id x = node(value).args[0];
  return directions_.grids(x, placements_[x].lane_axis, node(value).as<Statistic>()->group > 1 ? 2 : 0);
}

bool Outline::splits_statistics(const Grid& grid) const {
  for (int value = 0; value < size(); ++value) {
    if (!values_[value].moments) continue;
    for (const Grid::Cut& cut : grid.cuts) {
      const std::optional<int> axis = directions_.axis_of(node(value).args[0], cut);
      if (axis && (node(value).as<Statistic>()->axes >> *axis & 1U) != 0) return true;
    }
  }
  return false;
}

}  // namespace tilefold::graph
