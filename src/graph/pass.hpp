// One pass over memory, as both back ends run it: for each point of a box, work out indices, load, compute, and store.
//
// The box's axes are the outer ones, then the rows', then one of lanes, which is the channels as a rule. Work that
// varies with neither rows nor lanes, or with the lanes alone, is done once for many rows.
#pragma once

#include <array>

#include "graph/graph.hpp"

namespace tilefold::graph {

/// What a quantity varies with, besides the outer axes.
enum Varies : unsigned { kWithRow = 1, kWithLane = 2 };

/// The longest row whose mean is taken within a pass. A row has to fit in a warp's registers.
constexpr int64_t kLongestRow = 2048;

constexpr int kNone = -1;

struct Term {
  int index;
  int64_t factor;
  auto operator<=>(const Term&) const = default;
};

/// An integer. Each comes after those that it reads.
struct Index {
  enum class Op {
    coordinate,  ///< of axis `a`
    sum,         ///< of the terms and `a`
    divide,      ///< `arg`, which is not negative, by `a`
    modulo,
    clamp,    ///< `arg` to [0, a]
    reflect,  ///< `arg` into [0, a]
    inside,   ///< 1 where `arg` is in [0, a] and the index `also`, if any, is 1; else 0
  };
  Op op;
  int arg = kNone, also = kNone;
  int64_t a = 0;
  std::vector<Term> terms{};
  unsigned varies = 0;
  bool wide = false;  ///< whether it may need more than 32 bits
  bool operator==(const Index&) const = default;
};

/// The element at `start + lane * lane_stride + scatter` of a buffer. Where `guard` is 0 it must not be touched.
struct Access {
  int buffer;
  DType dtype;
  int start;  ///< does not vary with the lane
  int64_t lane_stride;
  int scatter = kNone, guard = kNone;
  int64_t alignment = 0;  ///< bytes, up to 16, that the address of lane 0 is always a multiple of
};

/// A float32. Each comes after those that it reads.
struct Value {
  enum class Op {
    load,      ///< the access `source`, or anything where that is guarded
    constant,  ///< `number`
    integer,   ///< the index `source`
    function,
    select,    ///< the first argument where the index `source` is 1, else the second
    row_mean,  ///< over all lanes
  };
  Op op;
  std::array<int, 3> args{kNone, kNone, kNone};
  int source = kNone;
  Pointwise pointwise{};
  DType dtype = DType::float32;  ///< what `Function::round` rounds to
  float number = 0;
  unsigned varies = 0;
};

/// With a lane stride of 0, only lane 0 stores.
struct Store {
  int value;
  Access access;
  bool in_fp8 = false;  ///< on CUDA: each row in the form of `Problem::x_in_fp8`
};

/// A value's mean and variance over all rows and each `group` lanes, as float32 [outer][lane]. If `pooled`, there is
/// one group, and it has one result. A pass with moments has no row means.
struct Moments {
  int value;
  int64_t group;
  bool pooled;
  int mean_buffer, variance_buffer;
};

struct Pass {
  Dims extents;
  int outer_axes = 0;
  std::vector<Index> indices{};
  std::vector<Access> loads{};
  std::vector<Value> values{};
  std::vector<Store> stores{};
  std::optional<Moments> moments{};

  [[nodiscard]] int lane_axis() const { return extents.size() - 1; }
  [[nodiscard]] int64_t outer() const { return product(0, outer_axes); }
  [[nodiscard]] int64_t rows() const { return product(outer_axes, lane_axis()); }
  [[nodiscard]] int64_t lanes() const { return extents[lane_axis()]; }

  [[nodiscard]] bool has_row_means() const {
    for (const Value& value : values) {
      if (value.op == Value::Op::row_mean) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] int64_t product(int begin, int end) const {
    int64_t count = 1;
    for (int axis = begin; axis < end; ++axis) count *= extents[axis];
    return count;
  }
};

}  // namespace tilefold::graph
