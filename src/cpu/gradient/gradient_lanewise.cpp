// Weight gradients of small groups, whose channels would leave a matrix product's vectors empty. A block is some
// groups, and each pair of an input and an output within a group is correlated lane by lane over a halo tile.
//
// In "depthwise" the lanes are groups, and a tile is [member of the group][pixel][group]. In "planar" the lanes are
// neighbouring pixels, a tile is [channel][pixel], and the lanes are added up at the end.
#include <cstring>
#include <numeric>

#include "cpu/gradient/tiles.hpp"

namespace tilefold::cpu::gradient {
namespace {

constexpr int64_t kMostPairs = 64, kMostSumVectors = 8192;
// A tile of x and y together takes about this share of the cache.
constexpr double kTileCacheShare = 0.4;

// One call of the microkernel, in which each product takes a load.
double correlate_cycles(const Microkernels& isa, int64_t taps, double depth) {
  constexpr double kCall = 30, kBlock = 40;
  const double blocks = real(ceil_div(taps, 9));
  return kCall +
         blocks * (kBlock + depth * std::max(rates().fma_latency, (real(taps) / blocks + 2) * vector_cycles(isa.dot)));
}

// The sums are [output][input][tap][group] in "depthwise", and so is the result of both.
class LanewiseKernel : public ReductionKernel {
 protected:
  LanewiseKernel(const Problem& problem, const Microkernels& isa, int64_t groups, int64_t run)
      : ReductionKernel(problem, isa),
        groups_(groups),
        pitch_(run == 1 ? round_up(groups, isa_.lanes) : groups),
        pairs_(problem.in_channels * problem.out_channels),
        tiles_(problem, run) {}

  void write(int64_t block, const float* result, void* w) const final {
    const Problem& p = problem_;
    const Range groups(block, groups_, p.groups);
    const int64_t pair_floats = p.taps() * pitch_;
    for (int64_t out = 0; out < p.out_channels; ++out) {
      store(result + out * p.in_channels * pair_floats, {groups.count, 1, p.w.group_stride},
            {p.in_channels, pair_floats, p.w.in_stride}, pitch_, w, p.w.offset(groups.first, out, 0, {}));
    }
  }

  [[nodiscard]] bool fits(const Tiles::Shape& shape) const {
    const double pixels = shape.x_rows * shape.x_pixels * real(problem_.in_channels) +
                          shape.y_rows * shape.y_pixels * real(problem_.out_channels);
    return shape.depth == 1 || pixels * real(pitch_) * sizeof(float) <= kTileCacheShare * cache_budget();
  }

  [[nodiscard]] Work work(int64_t sums_per_result) const {
    const int64_t floats = pairs_ * problem_.taps() * pitch_;
    return {ceil_div(problem_.groups, groups_),  tiles_.count(), floats * sums_per_result, floats, tiles_.mean_cycles(),
            real(floats * (sums_per_result - 1))};
  }

  const int64_t groups_, pitch_, pairs_;
  Tiles tiles_;
  std::vector<int64_t> taps_;
  ScratchLayout::Part<float> x_tile_, y_tile_;
  ScratchLayout::Part<int64_t> steps_;
};

class DepthwiseKernel final : public LanewiseKernel {
 public:
  DepthwiseKernel(const Problem& problem, const Microkernels& isa, const Target& target, int64_t groups)
      : LanewiseKernel(problem, isa, groups, 1), tile_pitch_(spread_pitch(pitch_)) {
    tiles_.choose([&](const Tiles::Shape& shape) { return tile_cycles(shape); });
    taps_ = tiles_.tap_offsets(tile_pitch_);
    x_floats_ = tiles_.halo_pixels() * tile_pitch_;
    y_floats_ = tiles_.most_depth() * tile_pitch_;
    x_tile_ = scratch_.add<float>(x_floats_ * problem.in_channels);
    y_tile_ = scratch_.add<float>(y_floats_ * problem.out_channels);
    steps_ = scratch_.add<int64_t>(tiles_.most_depth());
    settle(work(1), target, cat(groups, " groups, ", tiles_.describe()));
  }

 private:
  [[nodiscard]] double tile_cycles(const Tiles::Shape& shape) const {
    const Problem& p = problem_;
    if (!fits(shape)) return kDoesNotFit;
    const auto cost = [&](Steps steps, int64_t members, double rows, double pixels) {
      const LoadCost each =
          load_cost(p, isa_, {steps.pixel, steps.channel * members}, true, rows * real(members), pixels, real(groups_));
      return each.moving + each.fetching;
    };
    return rates().task + cost(row_steps(p.x, shape.x_step), p.in_channels, shape.x_rows, shape.x_pixels) +
           cost(row_steps(p.y), p.out_channels, shape.y_rows, shape.y_pixels) +
           real(pairs_ * pitch_ / isa_.lanes) * correlate_cycles(isa_, p.taps(), shape.depth);
  }

  const float* sum_tiles(const Sources& sources, int64_t block, int64_t first, int64_t end, float* sums,
                         char* scratch) const override {
    const Problem& p = problem_;
    const Range groups(block, groups_, p.groups);
    float *x = x_tile_.in(scratch), *y = y_tile_.in(scratch);
    if (groups.count % isa_.lanes != 0) {  // some processors are slow on denormals in the unused lanes
      std::memset(x, 0, x_floats_ * p.in_channels * sizeof(float));
      std::memset(y, 0, y_floats_ * p.out_channels * sizeof(float));
    }
    for (int64_t tile = first; tile < end; ++tile) {
      const Box box = tiles_.box(tile);
      tiles_.halo().for_each_row(box, groups.first * p.in_channels, groups.count, [&](const Row& row, int64_t pixel) {
        sources.x.load_members(row, p.in_channels, x + pixel * tile_pitch_, tile_pitch_, x_floats_);
      });
      Tiles::for_each_y_row(box, groups.first * p.out_channels, groups.count, [&](const Row& row, int64_t position) {
        sources.y.load_members(row, p.out_channels, y + position * tile_pitch_, tile_pitch_, y_floats_);
      });
      const int64_t depth = tiles_.list_steps(box, tile_pitch_, steps_.in(scratch));
      for (int64_t lane = 0; lane < groups.count; lane += isa_.lanes) {
        for (int64_t pair = 0; pair < pairs_; ++pair) {
          isa_.correlate_taps({x + pair % p.in_channels * x_floats_ + lane, taps_.data(), p.taps(), steps_.in(scratch),
                               depth, y + pair / p.in_channels * y_floats_ + lane, tile_pitch_,
                               sums + pair * p.taps() * pitch_ + lane, pitch_});
        }
      }
    }
    return sums;
  }

  int64_t tile_pitch_, x_floats_ = 0, y_floats_ = 0;  // the last two for one member
};

class PlanarKernel final : public LanewiseKernel {
 public:
  PlanarKernel(const Problem& problem, const Microkernels& isa, const Target& target, int64_t groups)
      : LanewiseKernel(problem, isa, groups, isa.lanes) {
    tiles_.choose([&](const Tiles::Shape& shape) { return tile_cycles(shape); });
    // The inputs of a group are further taps, so that a 1x1 layer too has several sums in flight.
    x_floats_ = spread_pitch(tiles_.halo_pixels());
    y_floats_ = spread_pitch(tiles_.most_depth() * isa_.lanes);
    const std::vector<int64_t> offsets = tiles_.tap_offsets(1);
    for (int64_t in = 0; in < problem.in_channels; ++in) {
      for (const int64_t offset : offsets) taps_.push_back(in * x_floats_ + offset);
    }
    x_tile_ = scratch_.add<float>(x_floats_ * groups * problem.in_channels);
    y_tile_ = scratch_.add<float>(y_floats_ * groups * problem.out_channels);
    steps_ = scratch_.add<int64_t>(tiles_.most_depth());
    settle(work(isa_.lanes), target, cat(groups, " groups, ", tiles_.describe()));
  }

 private:
  [[nodiscard]] double tile_cycles(const Tiles::Shape& shape) const {
    constexpr double kUnaligned = 1.5;  // most loads of x cross a cache line
    const Problem& p = problem_;
    if (!fits(shape)) return kDoesNotFit;
    const LoadCost x = load_cost(p, isa_, row_steps(p.x, shape.x_step), false, shape.x_rows, shape.x_pixels,
                                 real(groups_ * p.in_channels));
    const LoadCost y =
        load_cost(p, isa_, row_steps(p.y), false, shape.y_rows, shape.y_pixels, real(groups_ * p.out_channels));
    return rates().task + x.moving + x.fetching + y.moving + y.fetching +
           kUnaligned * real(groups_ * p.out_channels) * correlate_cycles(isa_, p.in_channels * p.taps(), shape.depth);
  }

  const float* sum_tiles(const Sources& sources, int64_t block, int64_t first, int64_t end, float* sums,
                         char* scratch) const override {
    const Problem& p = problem_;
    const Range groups(block, groups_, p.groups);
    float *x = x_tile_.in(scratch), *y = y_tile_.in(scratch);
    for (int64_t tile = first; tile < end; ++tile) {
      const Box box = tiles_.box(tile);
      tiles_.halo().for_each_row(box, groups.first * p.in_channels, groups.count * p.in_channels,
                                 [&](const Row& row, int64_t pixel) {
                                   sources.x.load(row, x + pixel, {1, x_floats_});
                                 });
      Tiles::for_each_y_row(box, groups.first * p.out_channels, groups.count * p.out_channels,
                            [&](const Row& row, int64_t position) {
                              sources.y.load(row, y + position, {1, y_floats_});
                            });
      const int64_t depth = tiles_.list_steps(box, 1, steps_.in(scratch));
      for (int64_t channel = 0; channel < groups.count * p.out_channels; ++channel) {
        const int64_t group = channel / p.out_channels, out = channel % p.out_channels, taps = std::ssize(taps_);
        isa_.correlate_taps({x + group * p.in_channels * x_floats_, taps_.data(), taps, steps_.in(scratch), depth,
                             y + channel * y_floats_, isa_.lanes, sums + (out * taps * pitch_ + group) * isa_.lanes,
                             pitch_ * isa_.lanes});
      }
    }
    for (int64_t i = 0; i < pairs_ * problem_.taps() * pitch_; ++i)
      sums[i] = std::accumulate(sums + i * isa_.lanes, sums + (i + 1) * isa_.lanes, 0.0F);
    return sums;
  }

  int64_t x_floats_ = 0, y_floats_ = 0;  // of one channel
};

// How many vectors of sums a block has room for, at each pair and tap. 0 if the groups are too large.
int64_t room_for(const Problem& problem) {
  const int64_t pairs = problem.in_channels * problem.out_channels;
  return pairs > kMostPairs ? 0 : kMostSumVectors / (pairs * problem.taps());
}

std::string too_large() {
  return cat("needs groups of at most ", kMostPairs, " pairs of channels and ", kMostSumVectors, " weights");
}

}  // namespace

WeightGradientOffer plan_depthwise(const Problem& problem, const Microkernels& isa, const Target& target) {
  // With few taps, loading takes most of the time, and whole pixels are a stream that the hardware prefetches. With
  // many, narrow tiles can be larger, and so have less halo.
  constexpr int64_t kFewTaps = 16, kWide = 192, kNarrow = 64;
  const int64_t channels = problem.taps() <= kFewTaps ? kWide : kNarrow;
  if (problem.groups == 1) return "needs groups";
  if (room_for(problem) == 0) return too_large();
  const int64_t lanes = isa.lanes, members = std::max(problem.in_channels, problem.out_channels);
  const int64_t most = std::clamp(channels / members, lanes, room_for(problem) * lanes);
  return std::make_unique<const DepthwiseKernel>(problem, isa, target, even_part(problem.groups, most, lanes));
}

WeightGradientOffer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target) {
  // Rows of several channels share the cost of a load's call.
  constexpr int64_t kMostChannels = 8;
  if (room_for(problem) == 0) return too_large();
  const int64_t members = std::max(problem.in_channels, problem.out_channels);
  const int64_t most = std::clamp<int64_t>(kMostChannels / members, 1, room_for(problem));
  return std::make_unique<const PlanarKernel>(problem, isa, target, even_part(problem.groups, most, 1));
}

}  // namespace tilefold::cpu::gradient
