#include "cuda/gradient/slabs.hpp"

#include <numeric>

#include "cuda/conv/halo/hopper.hpp"
#include "cuda/layout/move.hpp"

namespace tilefold::cuda {
namespace {

// Leaves the rest of the workspace to the copies of the sums, and mostly stays in the L2.
constexpr int64_t kMostSlabBytes = int64_t{40} << 20;

// x if `which` is 0, else y.
struct Side {
  Side(const Problem& p, size_t which)
      : operand(which == 0 ? p.x : p.y),
        batch(p.batch),
        channels(p.groups * (which == 0 ? p.in_channels : p.out_channels)),
        size(static_cast<int64_t>(element_bytes(operand.dtype))),
        unit(16 / size) {
    for (int i = 0; i < kAxes; ++i) extent[i] = which == 0 ? p.axes[i].in : p.axes[i].out;
  }

  [[nodiscard]] bool suits_tma() const {
    const auto fits = [](int64_t count, int64_t stride) {
      return count == 1 || (stride > 0 && stride < kLargestTmaStride);
    };
    return has_channel_runs(operand, unit) && fits(batch, operand.batch_stride) && fits(extent[0], operand.stride[0]) &&
           fits(extent[1], operand.stride[1]) && fits(extent[2], operand.stride[2]);
  }

  [[nodiscard]] Operand dense() const {
    const int64_t pixel = round_up(channels, unit), line = pixel * extent[2], plane = line * extent[1];
    return {operand.dtype, 16, plane * extent[0], 1, {plane, line, pixel}};
  }

  // Lanes of up to 64 bytes keep both sides' accesses in whole sectors.
  [[nodiscard]] layout::Move move_to(const Operand& copy) const {
    const int64_t lanes = std::gcd(round_up(channels, unit), 4 * unit);
    layout::Move move(layout::Direction::to_blocked, size, channels, lanes, operand.channel_stride, 1);
    move.add({ceil_div(channels, lanes), lanes * operand.channel_stride, lanes, lanes});
    for (int i = 0; i < kAxes; ++i) move.add({extent[i], operand.stride[i], copy.stride[i]});
    return move.add({batch, operand.batch_stride, copy.batch_stride});
  }

  Operand operand;
  int64_t batch, channels;
  int64_t size, unit;  // the bytes of an element, and the elements of 16 bytes
  Index3 extent{};
};

int64_t reach_of(const Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

// The address may be one that only stands for its alignment.
const void* offset_by(const void* data, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + bytes);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

Slabs::Slabs(const Problem& problem)
    : whole_(problem), copied_{!Side(problem, 0).suits_tma(), !Side(problem, 1).suits_tma()} {
  size(-1, problem.batch);
}

void Slabs::size(int axis, int64_t length) {
  axis_ = axis, length_ = length, largest_ = whole_;
  largest_.batch = axis < 0 ? length : 1;
  count_ = ceil_div(whole_.batch, largest_.batch);
  if (axis >= 0) {
    Axis& cut = largest_.axes[axis];
    count_ *= ceil_div(cut.out, length);
    cut.out = length, cut.in = std::min(cut.in, reach_of(cut, length));
  }
  for (size_t which = 0; which < 2; ++which) {
    if (!copied_[which]) continue;
    const Side side(largest_, which);
    const Operand copy = side.dense();
    bytes_[which] = round_up(copy.batch_stride * largest_.batch * side.size, 128);
    (which == 0 ? largest_.x : largest_.y) = copy;
  }
}

std::optional<Slabs> Slabs::cut(const Problem& problem, const Target& target) {
  const auto room = static_cast<int64_t>(std::min<size_t>(kMostSlabBytes, target.workspace_limit / 2));
  Slabs slabs(problem);
  if (slabs.bytes() <= room) return slabs;
  for (int axis = -1; axis < kAxes; ++axis) {
    const int64_t extent = axis < 0 ? problem.batch : problem.axes[axis].out;
    // A slab that is mostly halo is not worth its copy.
    const int64_t least = axis < 0 ? 1 : 2 * reach_of(problem.axes[axis], 1) / problem.axes[axis].stride;
    for (int64_t pieces = 2; ceil_div(extent, pieces - 1) > std::max<int64_t>(least, 1); pieces += 1 + pieces / 8) {
      slabs.size(axis, ceil_div(extent, pieces));
      if (slabs.bytes() <= room) return slabs;
    }
  }
  return std::nullopt;
}

Slabs::Slab Slabs::in_place(int64_t index, const void* x, const void* y) const {
  Problem p = whole_;
  const int64_t in_image = axis_ < 0 ? 1 : ceil_div(p.axes[axis_].out, length_),
                image = index / in_image * largest_.batch;
  p.batch = std::min(largest_.batch, p.batch - image);
  int64_t x_start = image * p.x.batch_stride, y_start = image * p.y.batch_stride;
  if (axis_ >= 0) {
    Axis& axis = p.axes[axis_];
    const int64_t first = index % in_image * length_, start = first * axis.stride - axis.pad;
    axis.out = std::min(length_, axis.out - first);
    const int64_t begin = std::clamp<int64_t>(start, 0, axis.in - 1);
    axis.in = std::clamp(start + reach_of(axis, axis.out), begin + 1, axis.in) - begin;
    axis.pad = begin - start;
    x_start += begin * p.x.stride[axis_], y_start += first * p.y.stride[axis_];
  }
  const auto size = static_cast<int64_t>(element_bytes(p.x.dtype));
  return {p, offset_by(x, x_start * size), offset_by(y, y_start * size)};
}

std::vector<Program> Slabs::programs(const Target& target) const {
  std::vector<Program> programs;
  const Slab slab = in_place(0, offset_by(nullptr, whole_.x.alignment), offset_by(nullptr, whole_.y.alignment));
  for (size_t which = 0; which < 2; ++which) {
    if (!copied_[which]) continue;
    const Side side(slab.problem, which);
    programs.push_back(move_program(side.move_to(which == 0 ? largest_.x : largest_.y), which == 0 ? slab.x : slab.y,
                                    nullptr, target));
  }
  return programs;
}

Slabs::Slab Slabs::stage(int64_t index, const WeightGradientArgs& args) const {
  Slab slab = in_place(index, args.x, args.y);
  for (size_t which = 0; which < 2; ++which) {
    if (!copied_[which]) continue;
    const Operand& copy = which == 0 ? largest_.x : largest_.y;
    const void*& data = which == 0 ? slab.x : slab.y;
    char* to = static_cast<char*>(args.workspace) + (which == 0 ? 0 : bytes_[0]);
    move_on_device(Side(slab.problem, which).move_to(copy), data, to, whole_.device.index, args.context);
    data = to;
    (which == 0 ? slab.problem.x : slab.problem.y) = copy;
  }
  return slab;
}

}  // namespace tilefold::cuda
