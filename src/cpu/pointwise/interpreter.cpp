#include "cpu/pointwise/interpreter.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "core/element.hpp"
#include "core/integer.hpp"

namespace tilefold::cpu {
namespace {

using graph::Index;
using graph::kNone;
using graph::kWithLane;
using graph::kWithRow;
using graph::Value;

constexpr int64_t kTileFloats = 1024;
constexpr int64_t kLineBytes = 64;
// With more rows than this, the indices would take more room than the values.
constexpr int64_t kMostTileRows = 256;
// Rows that are turned need this many, whatever the vector length, to read whole cache lines.
constexpr int64_t kTurnedRows = 32;
constexpr int64_t kWidestVector = 16;
constexpr int kSpares = 3;

bool is_turned(const graph::Pass& pass) {
  const auto strided = [&](const graph::Access& access) {
    return std::abs(access.lane_stride) >= kWidestVector && (pass.indices[access.start].varies & kWithRow) != 0;
  };
  return std::any_of(pass.loads.begin(), pass.loads.end(), strided) ||
         std::any_of(pass.stores.begin(), pass.stores.end(), [&](const graph::Store& s) { return strided(s.access); });
}

// What is squared, if the value is a row's mean of squares.
int root_of(const graph::Pass& pass, const Value& value) {
  if (value.op != Value::Op::row_mean) return kNone;
  const Value& term = pass.values[value.args[0]];
  const bool multiplies = term.op == Value::Op::function && term.pointwise.function == graph::Function::multiply;
  return multiplies && term.args[0] == term.args[1] ? term.args[0] : kNone;
}

}  // namespace

TilePlan::TilePlan(const graph::Pass& pass)
    : lanes(pass.has_row_means() ? pass.lanes()
                                 : std::min(pass.lanes(), is_turned(pass) ? kTileFloats / kTurnedRows : kTileFloats)),
      rows(std::clamp<int64_t>(kTileFloats / lanes, 1, std::min(pass.rows(), kMostTileRows))) {
  if (rows > kWidestVector) rows -= rows % kWidestVector;
  floats = round_up(rows * lanes, kWidestVector) + kWidestVector;
  const int count = static_cast<int>(pass.values.size());
  std::vector<int> last_use(count, kNone), idle;
  for (int id = 0; id < count; ++id) {
    for (const int arg : pass.values[id].args) {
      if (arg != kNone) last_use[arg] = id;
    }
    if (const int root = root_of(pass, pass.values[id]); root != kNone) last_use[root] = id;
  }
  for (const graph::Store& store : pass.stores) last_use[store.value] = count;
  if (pass.moments) last_use[pass.moments->value] = count;
  spare_registers = 0;
  for (int id = 0; id < count; ++id) {
    const Value& value = pass.values[id];
    const bool reuses = (value.varies & kWithRow) != 0 && !idle.empty();
    register_of_value.push_back(reuses ? idle.back() : spare_registers++);
    if (reuses) idle.pop_back();
    for (const int arg : value.args) {
      if (arg == kNone || last_use[arg] != id || (pass.values[arg].varies & kWithRow) == 0) continue;
      idle.push_back(register_of_value[arg]);
      last_use[arg] = kNone;
    }
  }
  turns = std::ranges::count_if(pass.values, [](const Value& value) { return (value.varies & kWithRow) != 0; });
  spare_integers = 0;
  for (const Index& index : pass.indices) {
    place_of_index.push_back(spare_integers);
    spare_integers += ((index.varies & kWithRow) != 0 ? rows : 1) * ((index.varies & kWithLane) != 0 ? lanes : 1);
  }
  spare_integers = round_up(spare_integers, kWidestVector);
}

int64_t TilePlan::scratch_bytes() const {
  return (spare_registers + kSpares) * floats * int64_t{sizeof(float)} +
         (spare_integers + 2 * rows) * int64_t{sizeof(int64_t)};
}

Interpreter::Interpreter(const graph::Pass& pass, const TilePlan& plan, const PointwiseKernels& kernels,
                         std::span<void* const> buffers, char* scratch, int64_t outer, int64_t first_lane)
    : pass_(pass),
      plan_(plan),
      kernels_(kernels),
      buffers_(buffers),
      integers_(reinterpret_cast<int64_t*>(scratch + (plan.spare_registers + kSpares) * plan.floats * sizeof(float))),
      registers_(reinterpret_cast<float*>(scratch)),
      outer_(outer),
      first_lane_(first_lane),
      lanes_(std::min(plan.lanes, pass.lanes() - first_lane)) {}

Interpreter::Integers Interpreter::integers(int index) const {
  const unsigned varies = pass_.indices[index].varies;
  const int64_t lane_step = (varies & kWithLane) != 0 ? 1 : 0;
  return {integers_ + plan_.place_of_index[index],
          (varies & kWithRow) == 0 ? 0
          : lane_step != 0         ? lanes_
                                   : 1,
          lane_step};
}

void Interpreter::coordinate(int axis, int64_t* to) const {
  const int64_t extent = pass_.extents[axis];
  if (axis == pass_.lane_axis()) {
    for (int64_t lane = 0; lane < lanes_; ++lane) to[lane] = first_lane_ + lane;
    return;
  }
  const bool outer = axis < pass_.outer_axes;
  int64_t period = 1;
  for (int inner = axis + 1; inner < (outer ? pass_.outer_axes : pass_.lane_axis()); ++inner)
    period *= pass_.extents[inner];
  const int64_t first = outer ? outer_ : first_row_, count = outer ? 1 : rows_;
  int64_t at = first / period % extent, left = period - first % period;
  for (int64_t row = 0; row < count; ++row) {
    to[row] = at;
    if (--left == 0) left = period, at = at + 1 == extent ? 0 : at + 1;
  }
}

void Interpreter::compute_index(int id) {
  const Index& index = pass_.indices[id];
  int64_t* to = integers(id).data;
  const int64_t rows = (index.varies & kWithRow) != 0 ? rows_ : 1, lanes = (index.varies & kWithLane) != 0 ? lanes_ : 1;
  const int64_t a = index.a;
  const int shift = std::has_single_bit(static_cast<uint64_t>(a)) ? std::countr_zero(static_cast<uint64_t>(a)) : -1;
  // Replaces each element with f(itself, the other index there).
  const auto update = [&](int other, auto f) {
    const Integers from = integers(other);
    if (lanes == 1 && from.row_step == 1) {
      std::transform(to, to + rows, from.data, to, f);
      return;
    }
    if (lanes == 1) {
      std::transform(to, to + rows, to, [f, same = from.data[0]](int64_t old) { return f(old, same); });
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t lane = 0; lane < lanes; ++lane) to[row * lanes + lane] = f(to[row * lanes + lane], from(row, lane));
    }
  };
  const auto map = [&](auto f) { update(index.arg, [f](int64_t /*old*/, int64_t x) { return f(x); }); };
  switch (index.op) {
    case Index::Op::coordinate:
      return coordinate(static_cast<int>(a), to);
    case Index::Op::sum:
      std::fill_n(to, rows * lanes, a);
      for (const graph::Term& term : index.terms)
        update(term.index, [factor = term.factor](int64_t sum, int64_t x) { return sum + x * factor; });
      return;
    case Index::Op::divide:
      if (shift >= 0)
        return map([shift](int64_t x) { return static_cast<int64_t>(static_cast<uint64_t>(x) >> shift); });
      return map([a](int64_t x) { return x / a; });
    case Index::Op::modulo:
      if (shift >= 0) return map([a](int64_t x) { return x & (a - 1); });
      return map([a](int64_t x) { return x % a; });
    case Index::Op::clamp:
      return map([a](int64_t x) { return std::clamp<int64_t>(x, 0, a); });
    case Index::Op::reflect:
      return map([a](int64_t x) { return a - std::abs(a - std::abs(x)); });
    case Index::Op::inside:
      map([a](int64_t x) { return x >= 0 && x <= a ? 1 : 0; });
      if (index.also != kNone) update(index.also, [](int64_t here, int64_t there) { return here & there; });
  }
}

const int64_t* Interpreter::for_each_row(int index, int spare) const {
  if (index == kNone) return nullptr;
  const Integers found = integers(index);
  if (found.row_step != 0) return found.data;
  int64_t* all = integers_ + plan_.spare_integers + spare * plan_.rows;
  std::fill_n(all, rows_, found.data[0]);
  return all;
}

void Interpreter::load(const graph::Access& access, unsigned varies, float* to) const {
  const int64_t rows = varies == 0 ? 1 : rows_, lanes = (varies & kWithLane) != 0 ? lanes_ : 1;
  const int64_t shift = first_lane_ * access.lane_stride;
  const bool guards_lanes = access.guard != kNone && (pass_.indices[access.guard].varies & kWithLane) != 0;
  if (access.scatter == kNone && !guards_lanes) {
    char* base =
        static_cast<char*>(buffers_[access.buffer]) + shift * static_cast<int64_t>(element_bytes(access.dtype));
    return kernels_.load({access.dtype, base, for_each_row(access.start, 0), for_each_row(access.guard, 1), rows, lanes,
                          lanes == 1 ? 1 : access.lane_stride},
                         to);
  }
  int64_t zero = 0, one = 1;
  const Integers start = integers(access.start);
  const Integers scatter = access.scatter == kNone ? Integers{&zero, 0, 0} : integers(access.scatter);
  const Integers guard = access.guard == kNone ? Integers{&one, 0, 0} : integers(access.guard);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const int64_t at = start(row, 0) + shift + lane * access.lane_stride + scatter(row, lane);
      *to++ = guard(row, lane) == 0 ? 0 : static_cast<float>(load_element(access.dtype, buffers_[access.buffer], at));
    }
  }
}

// A value that varies with the lanes has all of a tile's elements, one that varies with the rows alone has one for
// each row, and any other fills one vector.
TileOperand Interpreter::operand(int value, unsigned varies, int spare) {
  const unsigned own = pass_.values[value].varies;
  if (own == kWithRow && (varies & kWithLane) != 0) return {whole(value, spare), false};
  return {floats(value), own == 0};
}

const float* Interpreter::whole(int value, int spare) {
  const unsigned varies = pass_.values[value].varies;
  const float* from = floats(value);
  if ((varies & kWithLane) != 0) return from;
  float* to = registers_ + (plan_.spare_registers + spare) * plan_.floats;
  kernels_.spread(from, varies == 0 ? 0 : 1, rows_, lanes_, to);
  return to;
}

void Interpreter::select(const Value& value, float* to) {
  const int64_t rows = value.varies == 0 ? 1 : rows_, lanes = (value.varies & kWithLane) != 0 ? lanes_ : 1;
  const TileOperand sides[] = {operand(value.args[1], value.varies, 0), operand(value.args[0], value.varies, 1)};
  const Integers guard = integers(value.source);
  const int64_t run = guard.lane_step == 0 ? lanes : 1;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t lane = 0; lane < lanes; lane += run) {
      const TileOperand& side = sides[guard(row, lane)];
      const int64_t at = row * lanes + lane;
      if (side.uniform) std::fill_n(to + at, run, side.data[0]);
      if (!side.uniform) std::copy_n(side.data + at, run, to + at);
    }
  }
}

// A term or a sum may overflow float32 where the mean does not. Such a row is added up again in double.
void Interpreter::row_means(const Value& value, int64_t rows, float* means) {
  kernels_.row_means(whole(value.args[0]), rows, lanes_, means);
  const int root = root_of(pass_, value);
  for (int64_t row = 0; row < rows; ++row) {
    if (!std::isinf(means[row])) continue;
    double sum = 0;
    for (const double x : std::span(whole(root != kNone ? root : value.args[0]) + row * lanes_, lanes_))
      sum += root != kNone ? x * x : x;
    means[row] = static_cast<float>(sum / static_cast<double>(lanes_));
  }
}

void Interpreter::compute_value(int id) {
  const Value& value = pass_.values[id];
  float* to = floats(id);
  const int64_t rows = value.varies == 0 ? 1 : rows_, lanes = (value.varies & kWithLane) != 0 ? lanes_ : 1;
  switch (value.op) {
    case Value::Op::load:
      load(pass_.loads[value.source], value.varies, to);
      break;
    case Value::Op::constant:
      to[0] = value.number;
      break;
    case Value::Op::integer: {
      const Integers from = integers(value.source);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t lane = 0; lane < lanes; ++lane) to[row * lanes + lane] = static_cast<float>(from(row, lane));
      }
      break;
    }
    case Value::Op::function: {
      TileOperand args[3];
      for (int i = 0; i < arity(value.pointwise.function); ++i) args[i] = operand(value.args[i], value.varies, i);
      kernels_.apply(value.pointwise, value.dtype, args, to, rows * lanes);
      break;
    }
    case Value::Op::select:
      select(value, to);
      break;
    case Value::Op::row_mean:
      row_means(value, rows, to);
  }
  if (value.varies == 0) std::fill_n(to + 1, kWidestVector - 1, to[0]);
}

void Interpreter::store(const graph::Store& store) {
  const graph::Access& access = store.access;
  const int64_t size = static_cast<int64_t>(element_bytes(access.dtype));
  char* base = static_cast<char*>(buffers_[access.buffer]) + first_lane_ * access.lane_stride * size;
  const int64_t* starts = for_each_row(access.start, 0);
  if (access.lane_stride != 0 || lanes_ == 1)
    return kernels_.store({access.dtype, base, starts, nullptr, rows_, lanes_, lanes_ == 1 ? 1 : access.lane_stride},
                          whole(store.value));
  const bool same = pass_.values[store.value].varies == 0;
  for (int64_t row = 0; row < rows_; ++row)
    store_element(access.dtype, base, starts[row], floats(store.value)[same ? 0 : row]);
}

void Interpreter::look_ahead(const graph::Access& access) {
  if (access.lane_stride != 1 || access.scatter != kNone || rows_ < 2 || stream_count_ == kMostStreams) return;
  const Integers start = integers(access.start);
  if (start(rows_ - 1, 0) - start(0, 0) != (rows_ - 1) * lanes_) return;
  const auto size = static_cast<int64_t>(element_bytes(access.dtype));
  streams_[stream_count_++] = {
      static_cast<const char*>(buffers_[access.buffer]) + (start(0, 0) + rows_ * lanes_) * size, rows_ * lanes_ * size};
}

void Interpreter::run(int64_t first_row, int64_t rows) {
  const unsigned stale = rows_ == 0 ? 0U : kWithRow;
  first_row_ = first_row, rows_ = rows;
  for (int id = 0; id < static_cast<int>(pass_.indices.size()); ++id) {
    if ((pass_.indices[id].varies & stale) == stale) compute_index(id);
  }
  stream_count_ = 0;
  for (const graph::Access& access : pass_.loads) look_ahead(access);
  for (const graph::Store& each : pass_.stores) look_ahead(each.access);
  for (int id = 0, turn = 0; id < static_cast<int>(pass_.values.size()); ++id) {
    if ((pass_.values[id].varies & stale) != stale) continue;
    compute_value(id);
    if ((pass_.values[id].varies & kWithRow) == 0) continue;
    for (const auto& [first, bytes] : std::span(streams_).first(stream_count_)) {
      const int64_t share = round_up(ceil_div(bytes, plan_.turns), kLineBytes);
      for (int64_t at = turn * share; at < std::min(bytes, (turn + 1) * share); at += kLineBytes)
        __builtin_prefetch(first + at, 0, 2);
    }
    ++turn;
  }
  for (const graph::Store& each : pass_.stores) store(each);
}

}  // namespace tilefold::cpu
