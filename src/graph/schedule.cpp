#include "graph/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "core/text.hpp"
#include "core/views.hpp"
#include "graph/lowering.hpp"
#include "graph/placement.hpp"

namespace tilefold::graph {
namespace {

using Need = Placement::Need;

// Axis 0 is an outer one if each of its positions has this many rows to share what is worked out once.
constexpr int64_t kLeastRowsOfOuter = 32;

class Scheduler final : Storage {
 public:
  Scheduler(Graph graph, std::span<const Output> outputs)
      : fused_(fuse(std::move(graph), outputs)),
        graph_(fused_.graph),
        placements_(place(fused_, outputs)),
        homes_(graph_.size()),
        within_(graph_.size()),
        done_(graph_.size()) {
    schedule_.inputs = graph_.inputs();
    schedule_.buffer_bytes.resize(graph_.inputs());
    std::multimap<Id, Place> copies;
    for (const Output& output : outputs) {
      if (!house(output)) copies.emplace(output.node, schedule_.outputs.back());
    }
    for (auto id = fused_.order.rbegin(); id != fused_.order.rend(); ++id) note_parts(*id);
    for (const Id id : fused_.order) {
      visit(id);
      for (auto [copy, end] = copies.equal_range(id); copy != end; ++copy) write(id, copy->second);
    }
    stop_waiting();
  }

  Schedule result() && { return std::move(schedule_); }

 private:
  [[nodiscard]] bool is_stored(Id id) const override {
    return done_[id] || placements_[id].need != Need::none || graph_[id].as<Input>();
  }
  [[nodiscard]] bool is_waiting(Id id) const override { return id == waiting_ && !done_[id]; }

  Place fetch(Id id) override {
    const Node& node = graph_[id];
    if (const Input* input = node.as<Input>())
      return {input->index, node.dtype, node.shape, input->strides, 0, input->alignment};
    if (done_[id]) return home(id);
    if (const Block* block = fused_.block(id)) {
      convolve(id, *block);
    } else if (node.as<Statistic>()) {
      reduce(id);
    } else if (node.as<Concat>()) {
      join(id);
    } else {
      Lowering lowering = start(id);
      lowering.store(lowering.compute(id), home(id));
      finish(lowering);
    }
    done_[id] = true;
    return home(id);
  }

  Place allocate(DType dtype, const Dims& shape, const Dims& strides) {
    schedule_.buffer_bytes.push_back(Node{{}, dtype, shape}.bytes());
    return {static_cast<int>(schedule_.buffer_bytes.size()) - 1, dtype, shape, strides};
  }

  [[nodiscard]] Dims own_strides(Id id) const {
    const Dims& shape = graph_[id].shape;
    return shape.empty() ? Dims{} : dense_strides(shape, placements_[id].lane_axis);
  }

  // Gives the output its buffer. Returns whether the node itself will be stored there.
  bool house(const Output& output) {
    const Id id = output.node;
    const Node& node = graph_[id];
    require(!output.strides || output.window_alignment || is_dense(node.shape, *output.strides),
            "an output has the strides ", output.strides.value_or(Dims{}), ", but they must be dense for ", node.shape);
    Place& place =
        schedule_.outputs.emplace_back(allocate(output.dtype, node.shape, output.strides.value_or(own_strides(id))));
    place.alignment = output.window_alignment.value_or(place.alignment);
    const bool suits =
        placements_[id].readers == 0 || node.shape.empty() || place.strides[placements_[id].lane_axis] == 1;
    if (placements_[id].need == Need::none || homes_[id] || node.as<Statistic>() || output.dtype != node.dtype ||
        !suits)
      return false;
    homes_[id] = place;
    return true;
  }

  // A stored part of a stored concatenation is made in its place there, if it keeps its alignment.
  void note_parts(Id id) {
    const Node& node = graph_[id];
    if (!node.as<Concat>() || placements_[id].need == Need::none) return;
    const int axis = node.as<Concat>()->axis, lane = placements_[id].lane_axis;
    const auto aligned = [&](int64_t lanes) { return axis != lane || lanes * element_bytes(node.dtype) % 16 == 0; };
    // So is one that the next begins with, as in a dense block.
    const auto [longer, is_first] = longest_from_.emplace(std::pair(node.args[0], axis), id);
    const Node& whole = graph_[longer->second];
    if (!is_first && !homes_[id] && !within_[id] && whole.dtype == node.dtype &&
        placements_[longer->second].lane_axis == lane && aligned(whole.shape[axis]) &&
        std::mismatch(node.args.begin(), node.args.end(), whole.args.begin(), whole.args.end()).first ==
            node.args.end()) {
      within_[id] = {longer->second, 0};
    }
    int64_t first = 0;
    for (const Id part : node.args) {
      if (placements_[part].need != Need::none && !homes_[part] && !within_[part] && !graph_[part].as<Statistic>() &&
          graph_[part].dtype == node.dtype && placements_[part].lane_axis == lane && aligned(first) &&
          aligned(node.shape[axis])) {
        within_[part] = {id, first};
      }
      first += graph_[part].shape[axis];
    }
  }

  Place part_of(Id whole, Id part, int64_t first) {
    Place place = home(whole);
    place.offset += first * place.strides[graph_[whole].as<Concat>()->axis];
    place.shape = graph_[part].shape;
    return place;
  }

  Place home(Id id) {
    if (!homes_[id]) {
      homes_[id] = within_[id] ? part_of(within_[id]->first, id, within_[id]->second)
                               : allocate(graph_[id].dtype, graph_[id].shape, own_strides(id));
    }
    return *homes_[id];
  }

  void visit(Id id) {
    const Node& node = graph_[id];
    if (placements_[id].need == Need::none) return;
    // A block's folded scale and bias come one after the other, and share a pass.
    if (const Id other = waiting_; placements_[id].need == Need::now && !is_folded(id)) {
      fetch(id);
      stop_waiting();
    } else if (node.as<Concat>() || node.as<Statistic>()) {
      fetch(id);
    } else if (other != kNone && !done_[other] && is_folded(other) && is_folded(id) &&
               graph_[other].shape == node.shape) {
      Lowering lowering = start(id);
      lowering.read(other);
      lowering.store(lowering.compute(id), home(id));
      finish(lowering);
      done_[id] = true;
    } else {
      stop_waiting();
      waiting_ = id;
    }
  }

  [[nodiscard]] bool is_folded(Id id) const { return graph_[id].shape.size() == 1 && graph_[id].as<Pointwise>(); }

  void stop_waiting() {
    if (waiting_ != kNone) fetch(std::exchange(waiting_, kNone));
  }

  Lowering start(const Dims& shape, int lane) {
    int64_t rows = 1;
    for (int axis = 1; axis < shape.size(); ++axis) rows *= axis == lane ? 1 : shape[axis];
    return {graph_, *this, shape, lane != 0 && rows >= kLeastRowsOfOuter ? 1U : 0U, lane};
  }
  Lowering start(Id id) { return start(graph_[id].shape, placements_[id].lane_axis); }

  void finish(Lowering& lowering) {
    for (const auto& [id, value] : lowering.adopted()) {
      if (!done_[id]) lowering.store(value, home(id));
      done_[id] = true;
    }
    schedule_.steps.emplace_back(std::move(lowering.pass()));
  }

  // Copies a node, as its own type holds it, to a place that is not its home.
  void write(Id id, const Place& place) {
    Lowering lowering = start(id);
    const int value = lowering.read(id);
    lowering.store(place.dtype == graph_[id].dtype ? value : lowering.round(value, graph_[id].dtype), place);
    finish(lowering);
  }

  void join(Id id) {
    int64_t first = 0;
    for (const Id part : graph_[id].args) {
      const Place place = part_of(id, part, first);
      const auto is_there = [&](const Place& other) {
        return other.buffer == place.buffer && other.offset == place.offset;
      };
      if (within_[part]) fetch(part);
      if (!(within_[part] && is_there(home(part))) && copied_.emplace(place.buffer, place.offset, part).second)
        write(part, place);
      first += graph_[part].shape[graph_[id].as<Concat>()->axis];
    }
  }

  // The lanes of a statistic over rows: an axis that it keeps, if that costs little.
  [[nodiscard]] int column_lane(const Statistic& statistic, Id x) const {
    const int lane = placements_[x].lane_axis;
    if (statistic.group > 1) return 1;
    for (int axis = graph_[x].shape.size() - 1; axis >= 0 && statistic.axes == 1U << lane; --axis) {
      if (axis != lane && graph_[x].shape[axis] > 1) return axis;
    }
    return lane;
  }

  void reduce(Id id) {
    const Statistic& statistic = *graph_[id].as<Statistic>();
    const Id x = graph_[id].args[0];
    const Dims &shape = graph_[x].shape, &kept = graph_[id].shape;
    if (const std::optional<int> axis = row_axis(graph_, placements_, id)) {
      Lowering lowering = start(shape, *axis);
      lowering.store(lowering.compute(id), home(id));
      return finish(lowering);
    }
    const int lane = column_lane(statistic, x);
    const bool pooled = (statistic.axes >> lane & 1U) != 0;
    const Dims strides = kept.empty() ? Dims{} : dense_strides(kept, lane);
    const Place mean = allocate(DType::float32, kept, strides), variance = allocate(DType::float32, kept, strides);
    Lowering lowering(graph_, *this, shape, ~statistic.axes, lane);
    lowering.pass().moments = {kNone, pooled ? shape[lane] : statistic.group, pooled, mean.buffer, variance.buffer};
    lowering.pass().moments->value = lowering.read(x);
    finish(lowering);
    // A norm's other moment is the next node.
    for (Id each = id; each < std::min(id + 2, graph_.size()); ++each) {
      const Statistic* other = graph_[each].as<Statistic>();
      if (other == nullptr || graph_[each].args[0] != x || other->axes != statistic.axes ||
          other->group != statistic.group)
        break;
      homes_[each] = other->moment == Moment::mean ? mean : variance;
      done_[each] = true;
    }
  }

  // The node as strides over memory that holds something else, if it is so.
  std::optional<Place> as_strides(Id id) {
    const Dims& shape = graph_[id].shape;
    Indexer indexer(shape, 0);
    Position at;
    for (int axis = 0; axis < shape.size(); ++axis) at.push_back(indexer.coordinate(axis));
    for (; !is_stored(id); id = graph_[id].args[0]) {
      const Node& node = graph_[id];
      if (!is_strided(graph_, id)) return std::nullopt;
      if (const View* view = node.as<View>()) at = indexer.through(*view, graph_[node.args[0]].shape, at);
      if (const Remap* map = node.as<Remap>()) at[map->axis] = indexer.along(map->line, at[map->axis]);
    }
    Place place = fetch(id);
    const Linear address = indexer.address(at, place.strides, place.offset);
    const std::optional<Dims> strides = indexer.strides_of(address);
    if (!strides) return std::nullopt;
    place.shape = shape, place.strides = *strides, place.offset = address.constant;
    return place;
  }

  // Kernels are fast on a tensor that is contiguous along its channels or along its last axis.
  static bool is_walkable(const Place& place) {
    const int last = place.shape.size() - 1;
    return std::none_of(place.strides.begin(), place.strides.end(), [](int64_t stride) { return stride < 0; }) &&
           (place.strides[1] == 1 || place.strides[last] == 1 || (place.shape[1] == 1 && place.shape[last] == 1));
  }

  Place operand(Id id, DType dtype, bool walked = false) {
    if (const std::optional<Place> place = as_strides(id);
        place && place->dtype == dtype && (!walked || is_walkable(*place)))
      return *place;
    const Place place =
        allocate(dtype, graph_[id].shape, walked ? dense_strides(graph_[id].shape, 1) : own_strides(id));
    write(id, place);
    return place;
  }

  static Place broadcast(Place place, const Dims& shape) {
    Dims strides;
    for (int axis = place.shape.size() - shape.size(); axis < place.shape.size(); ++axis)
      strides.push_back(axis < 0 || place.shape[axis] == 1 ? 0 : place.strides[axis]);
    place.shape = shape, place.strides = strides;
    return place;
  }

  void convolve(Id id, const Block& block) {
    const DType dtype = graph_[id].dtype;
    const auto own_or_float = [&](Id operand) {
      return graph_[operand].dtype == dtype || block.levels ? graph_[operand].dtype : DType::float32;
    };
    ConvStep step{block.op,
                  block.options,
                  operand(block.x, block.levels ? graph_[block.x].dtype : dtype, true),
                  operand(block.w, own_or_float(block.w)),
                  home(id),
                  {},
                  {},
                  {},
                  block.levels};
    if (const Input* w = graph_[block.w].as<Input>()) step.weights = w->weights;
    if (block.bias)
      step.bias =
          operand(*block.bias, step.w.dtype == dtype || block.levels ? own_or_float(*block.bias) : DType::float32);
    if (block.scale) step.scale = operand(*block.scale, DType::float32);
    if (block.residual) step.residual = broadcast(operand(*block.residual, dtype), step.y.shape);
    // A kernel's output must be seen to lie apart from what it reads, as other channels of the same pixels are.
    const auto within_buffer = [](const Place& place) {
      return TensorView(address_of(place, kFullAlignment), stand_in(place, {}));
    };
    const auto meets = [&](const Place& read) {
      return read.buffer == step.y.buffer && may_overlap(within_buffer(read), within_buffer(step.y));
    };
    if (!meets(step.x) && !meets(step.w) && !(step.residual && meets(*step.residual))) {
      schedule_.steps.emplace_back(std::move(step));
      return;
    }
    const Place whole = std::exchange(step.y, allocate(dtype, step.y.shape, own_strides(id)));
    homes_[id] = step.y, done_[id] = true;
    copied_.emplace(whole.buffer, whole.offset, id);
    schedule_.steps.emplace_back(std::move(step));
    write(id, whole);
  }

  Fused fused_;
  const Graph& graph_;
  std::vector<Placement> placements_;
  std::vector<std::optional<Place>> homes_;
  std::vector<std::optional<std::pair<Id, int64_t>>> within_;  // the concatenation that it is made in, and where
  std::map<std::pair<Id, int>, Id> longest_from_;              // the last concatenation with this first part and axis
  std::set<std::tuple<int, int64_t, Id>> copied_;  // parts, by the buffer and the offset that they were copied to
  std::vector<bool> done_;
  Id waiting_ = kNone;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(Graph graph, std::span<const Output> outputs) {
  return Scheduler(std::move(graph), outputs).result();
}

}  // namespace tilefold::graph
