#include "cpu/gradient/covers.hpp"

#include <cmath>
#include <numeric>

#include "cpu/conv/winograd/error.hpp"
#include "cpu/conv/winograd/matrices.hpp"
#include "cpu/gradient/dense.hpp"
#include "cpu/tile/lowering.hpp"

namespace tilefold::cpu::gradient {
namespace {

constexpr std::array<int64_t, 4> kChannels{32, 64, 128, 256};
constexpr std::array<int64_t, 3> kDepths{32, 64, 128};
// Cycles for each vector that a transform writes, and for each call.
constexpr double kPerPoint = 5, kPerTransform = 120;

// Transforms wait on the cache, so units of a whole line's width do not speed them up.
double point_cycles(const Microkernels& isa) {
  return kPerPoint * std::max(vector_cycles(isa.dot), real(isa.lanes) / kLineFloats);
}

// To load and transform one strip of x, for one piece, or of y.
LoadCost strip_cost(const Problem& p, const Microkernels& isa, const Covering& c, bool of_x, double cells) {
  const auto& [z, y, x] = c.axes;
  const auto given = [&](const Cover& cover) { return real(of_x ? cover.points : cover.pixels); };
  const double channels = real(of_x ? c.inputs : c.outputs), pixels = (cells - 1) * x.pixels + given(x);
  const Steps steps = of_x ? row_steps(p.x, p.axes[2].stride * x.gap) : row_steps(p.y, x.gap);
  LoadCost cost = load_cost(p, isa, steps, true, given(z) * given(y), pixels, channels);
  const double points = (z.pixels > 1 ? z.points * given(y) * pixels : 0) +
                        (y.pixels > 1 ? z.points * y.points * pixels : 0) + real(c.points()) * cells;
  cost.moving += 3 * kPerTransform + points * std::ceil(channels / isa.lanes) * point_cycles(isa);
  return cost;
}

// False if it does not fit.
bool weigh(const Problem& p, const Microkernels& isa, Covering& c) {
  const int64_t pitch = round_up(c.outputs, isa.lanes), rows = c.pieces() * c.inputs;
  const double sum_bytes = real(c.points()) * real(rows) * real(pitch) * sizeof(float);
  const double tile_bytes =
      real(c.points()) * real(c.depth) * real(c.pieces() * round_up(c.inputs, isa.lanes) + pitch) * sizeof(float);
  const int64_t result_floats = p.taps() * c.inputs * pitch;
  if (sum_bytes + tile_bytes + 2 * real(result_floats) * sizeof(float) > kMaxScratchBytes / 2.0) return false;

  const int64_t comb = c.axes[2].comb_cells;
  const double cells = real(comb) / real(ceil_div(comb, c.strip_cells())), strips = real(c.depth) / cells;
  const LoadCost x = strip_cost(p, isa, c, true, cells), y = strip_cost(p, isa, c, false, cells);
  const double products = real(c.points()) * panels_cycles(isa, rows, c.outputs, real(c.depth));
  // The share that has left the second-level cache is read and written again for each tile.
  constexpr double kPerSpilledByte = 0.06;
  const double held = sum_bytes + tile_bytes, spilled = overflow(held) * held * kPerSpilledByte;
  const double loading = strips * (real(c.pieces()) * (x.moving + x.fetching) + y.moving + y.fetching);
  const double sum_vectors = sum_bytes / sizeof(float) / isa.lanes;
  c.work = {.blocks = dense_blocks(p, c.inputs, c.outputs),
            .tiles = ceil_div(p.batch * c.cells(), c.depth),
            .sum_floats = static_cast<int64_t>(sum_bytes / sizeof(float)),
            .result_floats = result_floats,
            .tile_cycles = rates().task + loading + products + spilled,
            .condense_cycles = 2 * point_cycles(isa) * sum_vectors + spilled};
  return true;
}

std::vector<int64_t> block_sizes(int64_t channels, int64_t unit) {
  std::vector<int64_t> sizes;
  for (const int64_t most : kChannels) {
    const int64_t size = even_part(channels, most, unit);
    if (sizes.empty() || size != sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

struct RatedCover {
  Cover cover;
  double gain;
};

// The covers of an axis that take fewer products than its taps and pixels do, after the one that transforms nothing.
std::vector<RatedCover> covers_of(const Axis& axis) {
  std::vector<RatedCover> covers{{Cover(axis, 1), 1}};
  for (int pixels = 2; pixels <= kMostTaps; ++pixels) {
    const Cover cover(axis, pixels);
    if (cover.taps > 1 && real(cover.cells) * real(cover.pieces * cover.points) < real(axis.out) * real(axis.kernel))
      covers.push_back({cover, winograd::error_variance_gain(cover.taps, pixels)});
  }
  return covers;
}

}  // namespace

Cover::Cover(const Axis& axis, int pixels)
    : pixels(pixels), pieces(axis.kernel), comb_cells(axis.out), cells(axis.out) {
  if (pixels == 1) return;
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  gap = axis.dilation / common;
  tap_step = axis.stride / common;
  remainders = std::min(tap_step, axis.kernel);
  const int64_t longest = ceil_div(axis.kernel, tap_step);
  const int64_t cuts = ceil_div(longest, std::min(kMostOutputs, kMostPoints + 1 - pixels));
  pieces = remainders * cuts;
  taps = static_cast<int>(ceil_div(longest, cuts));
  points = taps + pixels - 1;
  comb_cells = ceil_div(axis.out, gap * pixels);
  cells = comb_cells * std::min(gap, axis.out);
}

int64_t Covering::strip_cells() const {
  constexpr int64_t kStripFloats = 8192;
  const int64_t cell_floats = std::max(inputs, outputs) * axes[0].points * axes[1].points * axes[2].pixels;
  return std::clamp<int64_t>(kStripFloats / cell_floats, 2,
                             std::min<int64_t>(32, (kMostStripPixels - kMostPoints) / axes[2].pixels));
}

Index3 Covering::taps_of(const Problem& problem, const Index3& piece) const {
  Index3 taps{};
  for (int i = 0; i < kAxes; ++i) {
    const int64_t left = problem.axes[i].kernel - axes[i].first_tap(piece[i]);
    taps[i] = std::clamp<int64_t>(ceil_div(left, axes[i].tap_step), 0, axes[i].taps);
  }
  return taps;
}

std::optional<Covering> best_covering(const Problem& problem, const Microkernels& isa, size_t workspace_limit) {
  const std::array covers{covers_of(problem.axes[0]), covers_of(problem.axes[1]), covers_of(problem.axes[2])};
  const auto inputs = block_sizes(problem.in_channels, isa.lanes),
             outputs = block_sizes(problem.out_channels, isa.lanes);
  // The sums are float32 whatever the tensors are, and so may dw be.
  const double allowed = winograd::allowed_error(Precision::fp32);
  std::optional<Covering> best;
  double least = kDoesNotFit;
  for_each_index({std::ssize(covers[0]), std::ssize(covers[1]), std::ssize(covers[2])}, [&](const Index3& at) {
    if (at == Index3{}) return;
    Covering c{.axes = {covers[0][at[0]].cover, covers[1][at[1]].cover, covers[2][at[2]].cover}, .work = {}};
    const double gain = covers[0][at[0]].gain * covers[1][at[1]].gain * covers[2][at[2]].gain;
    for_each_index({std::ssize(inputs), std::ssize(outputs), std::ssize(kDepths)}, [&](const Index3& size) {
      c.inputs = inputs[size[0]];
      c.outputs = outputs[size[1]];
      c.depth = even_part(problem.batch * c.cells(), kDepths[size[2]], 1);
      if (!weigh(problem, isa, c)) return;
      c.expected_error = winograd::expected_error(gain, real(c.depth), real(std::min(c.work.tiles, kTilesInRun)));
      if (c.expected_error > allowed) return;
      const double cycles = split_work(c.work, workspace_limit / 2).cycles;
      if (cycles < least) least = cycles, best = c;
    });
  });
  return best;
}

}  // namespace tilefold::cpu::gradient
