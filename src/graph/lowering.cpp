#include "graph/lowering.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/quantization.hpp"

namespace tilefold::graph {
namespace {

// Axes of extent 1 are left out, but there is always one of lanes.
Pass box_of(const Dims& shape, unsigned outer, int lane, std::vector<int>& box_axis) {
  Pass pass;
  box_axis.assign(shape.size(), kNone);
  const auto take = [&](int axis) {
    box_axis[axis] = pass.extents.size();
    pass.extents.push_back(shape[axis]);
  };
  for (const unsigned is_outer : {1U, 0U}) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (axis != lane && shape[axis] > 1 && (outer >> axis & 1U) == is_outer) take(axis);
    }
    if (is_outer != 0) pass.outer_axes = pass.extents.size();
  }
  if (shape.empty()) {
    pass.extents.push_back(1);
  } else {
    take(lane);
  }
  return pass;
}

}  // namespace

Lowering::Lowering(const Graph& graph, Storage& storage, const Dims& shape, unsigned outer, int lane)
    : graph_(graph),
      storage_(storage),
      shape_(shape),
      pass_(box_of(shape, outer, lane, box_axis_)),
      indexer_(pass_.extents, pass_.outer_axes) {}

Position Lowering::own_position(Id id) const {
  Position at;
  for (int axis = 0; axis < shape_.size(); ++axis)
    at.push_back(graph_[id].shape[axis] == 1 ? Linear{} : indexer_.coordinate(box_axis_[axis]));
  return at;
}

int Lowering::add(Value value) {
  if (value.op != Value::Op::row_mean) {
    for (const int arg : value.args) value.varies |= arg == kNone ? 0 : pass_.values[arg].varies;
  }
  pass_.values.push_back(value);
  return static_cast<int>(pass_.values.size()) - 1;
}

int Lowering::compute(Id id) { return evaluate(id, own_position(id), kNone); }

int Lowering::round(int value, DType dtype) {
  if (dtype == DType::float32) return value;
  return add({Value::Op::function, {value, kNone, kNone}, kNone, {Function::round}, dtype});
}

int Lowering::select(int guard, int inside, int outside) {
  return add({.op = Value::Op::select,
              .args = {inside, outside, kNone},
              .source = indexer_.emit_guard(guard, pass_.indices),
              .varies = indexer_.varies(guard)});
}

int Lowering::value(Id id, const Position& at, int guard) {
  for (auto [known, end] = known_.equal_range(id); known != end; ++known) {
    if (known->second.at == at && (known->second.guard == guard || known->second.guard == kNone))
      return known->second.value;
  }
  int result = kNone;
  if (storage_.is_waiting(id) && guard == kNone && graph_[id].shape == shape_ && at == own_position(id)) {
    result = round(evaluate(id, at, guard), graph_[id].dtype);
    adopted_.emplace_back(id, result);
  } else {
    result = storage_.is_stored(id) ? load(storage_.fetch(id), at, guard) : evaluate(id, at, guard);
  }
  known_.emplace(id, Known{at, guard, result});
  return result;
}

int Lowering::evaluate(Id id, const Position& at, int guard) {
  const Node& node = graph_[id];
  if (const Constant* number = node.as<Constant>()) return constant(number->value);
  if (const View* view = node.as<View>())
    return value(node.args[0], indexer_.through(*view, graph_[node.args[0]].shape, at), guard);
  if (const Ramp* ramp = node.as<Ramp>()) {
    const Line& line = ramp->line;
    const Linear remainder = indexer_.expand(indexer_.modulo(at[0] * line.multiplier + line.offset, line.divisor));
    const int numerator = add({.op = Value::Op::integer,
                               .source = indexer_.emit(remainder, pass_.indices),
                               .varies = indexer_.varies(remainder)});
    return apply(Function::divide, numerator, constant(static_cast<float>(line.divisor)));
  }
  if (node.as<Remap>()) return remap(node, at, guard);
  if (node.as<Concat>()) return concat(node, at, guard);
  return node.as<Statistic>() ? row_statistic(id, at, guard) : pointwise(node, at, guard);
}

int Lowering::pointwise(const Node& node, const Position& at, int guard) {
  Value result{.op = Value::Op::function, .pointwise = *node.as<Pointwise>(), .dtype = node.dtype};
  for (size_t i = 0; i < node.args.size(); ++i) {
    const Dims& shape = graph_[node.args[i]].shape;
    Position within(at.end() - shape.size(), at.end());
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) within[axis] = {};
    }
    result.args[i] = value(node.args[i], within, guard);
  }
  return node.is(Function::copy) ? result.args[0] : add(result);
}

// The argument is transformed first and masked afterwards, so the fill is not transformed.
int Lowering::remap(const Node& node, Position at, int guard) {
  const Remap& map = *node.as<Remap>();
  const int64_t extent = graph_[node.args[0]].shape[map.axis];
  const Linear position = indexer_.along(map.line, at[map.axis]);
  const int inside = map.edge == Edge::fill ? indexer_.inside(position, extent, guard) : guard;
  const auto fill = [&] { return round(constant(map.fill), node.dtype); };
  if (inside == Indexer::kNever) return fill();
  at[map.axis] = indexer_.confine(position, extent, map.edge);
  const int found = value(node.args[0], at, inside);
  return inside == guard ? found : select(inside, found, fill());
}

int Lowering::concat(const Node& node, Position at, int guard) {
  const int axis = node.as<Concat>()->axis;
  Linear position = at[axis];
  int result = kNone;
  for (const Id part : node.args) {
    const int64_t extent = graph_[part].shape[axis];
    if (const int inside = indexer_.inside(position, extent, guard); inside != Indexer::kNever) {
      at[axis] = indexer_.confine(position, extent, Edge::fill);
      const int found = value(part, at, inside);
      result = result == kNone ? found : select(inside, found, result);
    }
    position.constant -= extent;
  }
  return result;
}

int Lowering::row_statistic(Id id, Position at, int guard) {
  const Node& node = graph_[id];
  const int axis = std::countr_zero(node.as<Statistic>()->axes);
  unsigned varies = indexer_.varies(guard);
  for (const Linear& index : at) varies |= indexer_.varies(index);
  if (pass_.moments || (varies & kWithLane) != 0 || graph_[node.args[0]].shape[axis] != pass_.lanes())
    return load(storage_.fetch(id), at, guard);
  at[axis] = indexer_.coordinate(pass_.lane_axis());
  const auto mean_of = [&](int x) {
    const auto same = [&](const Value& other) { return other.op == Value::Op::row_mean && other.args[0] == x; };
    const auto found = std::find_if(pass_.values.begin(), pass_.values.end(), same);
    if (found != pass_.values.end()) return static_cast<int>(found - pass_.values.begin());
    return add({.op = Value::Op::row_mean, .args = {x, kNone, kNone}, .varies = pass_.values[x].varies & kWithRow});
  };
  const int x = value(node.args[0], at, guard), mean = mean_of(x);
  if (node.as<Statistic>()->moment == Moment::mean) return mean;
  const int deviation = apply(Function::subtract, x, mean);
  return mean_of(apply(Function::multiply, deviation, deviation));
}

Access Lowering::access(const Place& place, const Position& at, int guard) {
  const Linear address = indexer_.address(at, place.strides, place.offset);
  // What is in bounds anyway, and the same for all rows, is loaded once and needs no guard.
  if (!indexer_.assumes(address) && (indexer_.varies(address) & kWithRow) == 0) guard = kNone;
  const Linear whole = indexer_.expand(address);
  Linear start{{}, whole.constant}, scatter;
  int64_t lane_stride = 0, step = whole.constant;
  for (const Term& term : whole.terms) {
    if (term.index == pass_.lane_axis()) {
      lane_stride = term.factor;
    } else {
      ((indexer_.varies(Linear{{term}}) & kWithLane) != 0 ? scatter : start).terms.push_back(term);
      step = std::gcd(step, term.factor);
    }
  }
  return {place.buffer,
          place.dtype,
          indexer_.emit(start, pass_.indices),
          lane_stride,
          scatter.terms.empty() ? kNone : indexer_.emit(scatter, pass_.indices),
          indexer_.emit_guard(guard, pass_.indices),
          std::gcd<int64_t>(step * static_cast<int64_t>(element_bytes(place.dtype)), place.alignment)};
}

int Lowering::load(const Place& place, const Position& at, int guard) {
  const Access made = access(place, at, guard);
  unsigned varies = made.lane_stride != 0 ? kWithLane : 0U;
  for (const int index : {made.start, made.scatter, made.guard})
    varies |= index == kNone ? 0 : pass_.indices[index].varies;
  pass_.loads.push_back(made);
  return add({.op = Value::Op::load, .source = static_cast<int>(pass_.loads.size()) - 1, .varies = varies});
}

void Lowering::store(int value, const Place& place) {
  Position at;
  for (int axis = 0; axis < shape_.size(); ++axis)
    at.push_back(place.shape[axis] == 1 ? Linear{} : indexer_.coordinate(box_axis_[axis]));
  // A store of floats rounds anyway.
  const Value& stored = pass_.values[value];
  const bool rounded =
      stored.op == Value::Op::function && stored.pointwise.function == Function::round && !is_integer(place.dtype);
  pass_.stores.push_back({rounded && stored.dtype == place.dtype ? stored.args[0] : value, access(place, at, kNone)});
}

}  // namespace tilefold::graph
