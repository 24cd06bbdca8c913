#include "graph/merging/places.hpp"

namespace tilefold::graph {

std::vector<std::vector<size_t>> uses_of(const Schedule& schedule) {
  std::vector<std::vector<size_t>> uses(schedule.buffer_bytes.size());
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    for (const int buffer : buffers_of(schedule.steps[step])) {
      if (uses[buffer].empty() || uses[buffer].back() != step) uses[buffer].push_back(step);
    }
  }
  return uses;
}

bool is_private(const Schedule& schedule, int buffer) {
  return buffer >= schedule.inputs + std::ssize(schedule.outputs);
}

std::vector<int> box_axes(const Place& y) {
  std::vector<int> axes;
  for (int axis = 0; axis < y.shape.size(); ++axis) {
    if (axis != 1 && y.shape[axis] > 1) axes.push_back(axis);
  }
  axes.push_back(1);
  return axes;
}

std::optional<Place> place_of(const Pass& pass, const Access& access, const Place& y) {
  if (access.scatter != kNone || access.guard != kNone) return std::nullopt;
  const std::vector<int> axes = box_axes(y);
  const Index& start = pass.indices[access.start];
  const bool is_sum = start.op == Index::Op::sum;
  Place place{access.buffer, access.dtype,         y.shape,
              y.strides,     is_sum ? start.a : 0, static_cast<int>(access.alignment)};
  for (const int axis : axes) place.strides[axis] = 0;
  place.strides[1] = access.lane_stride;
  for (const Term& term : is_sum ? start.terms : std::vector<Term>{{access.start, 1}}) {
    const Index& index = pass.indices[term.index];
    if (index.op != Index::Op::coordinate) return std::nullopt;
    place.strides[axes[index.a]] += term.factor;
  }
  return place;
}

bool lie_alike(const Place& a, const Place& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides && a.offset == b.offset;
}

bool runs_over(const Pass& pass, const Place& y) {
  Dims box;
  for (const int axis : box_axes(y)) box.push_back(y.shape[axis]);
  return pass.extents == box;
}

}  // namespace tilefold::graph
