#include "cpu/conv/winograd/tiling.hpp"

#include <cmath>

#include "cpu/conv/winograd/error.hpp"
#include "cpu/conv/winograd/weights.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu::winograd {
namespace {

constexpr int64_t kMostInterleaved = 8;
// Input channels that are staged together: enough of each pixel for the hardware to prefetch.
constexpr int64_t kChunkChannels = 256;
// Channels-first input wants long rows instead.
constexpr int64_t kPlanarChunkChannels = 16;
// The staged rows of a strip: long enough to share their halo, short enough to stay near the core.
constexpr int64_t kStripFloats = 32 << 10;
// Shorter blocks of a sum round less, and cost more.
constexpr int64_t kLongestDepth = 512, kShortestDepth = 64;
// The input channels of late weights that are transformed together; half as many if along z too, to stay in the cache.
constexpr int64_t kLateDepth = 64;
// For each vector that transforming them leaves.
constexpr double kLateCycles = 7;
// What transforming a vector of under 16 lanes takes, as a share.
constexpr double kNarrowTransform = 0.625;

// Shorter filters are allowed less error, or their Limits would leave many tiles of ordinary data to plain sums.
constexpr double kTermsForFullError = 1500;
// But enough for any tile that is transformed along one axis only.
constexpr double kLeastShare = 0.3;

// Null unless the chunks of channels are whole blocks, and blocks whole vectors.
const ProductKernels* reader_of_blocks(int64_t block, Pieces chunks, const ProductKernels& dot) {
  if (block == 0 || chunks.total % block != 0 || chunks.size % block != 0) return nullptr;
#if defined(__x86_64__)
  // The usual block is half of an AVX-512 vector. AVX2 gives the same bits.
  if (dot.lanes == 2 * kAvx2.lanes && block % dot.lanes == kAvx2.lanes) return &kAvx2.dot;
#endif
  return block % dot.lanes == 0 ? &dot : nullptr;
}

}  // namespace

Tiling::Tiling(const Problem& problem, const ProductKernels& dot, std::shared_ptr<const Lowering> lowered,
               const Scheme& given, Pieces blocks, bool late, double cycles_to_beat)
    : lowering(std::move(lowered)),
      scheme(given),
      blocks(blocks),
      chunks(Pieces::even(round_up(problem.in_channels, dot.lanes),
                          is_planar(problem.x) ? kPlanarChunkChannels : kChunkChannels, dot.lanes)),
      late(late),
      piece_pitch(chunks.total),
      problem_(&problem),
      dot_(&dot) {
  grid.cycles = kDoesNotFit;
  const double terms = real(problem.in_channels * lowering->most_taps);
  const double allowed =
      allowed_error(problem.precision) * std::clamp(std::sqrt(terms / kTermsForFullError), kLeastShare, 1.0);
  depth = !late ? kLongestDepth : scheme.axes[0].outputs > 1 ? kLateDepth / 2 : kLateDepth;
  if (late && problem.in_channels < depth) return;
  for (; !problem.quantized() && scheme.expected_error(depth) > allowed; depth /= 2) {
    if (depth <= kShortestDepth) return;
  }
  int64_t bundles = problem.batch;
  for (int i = 0; i < kAxes; ++i) {
    remainders_[i] = std::min(scheme.axes[i].gap, lowering->axes[i].positions);
    if (i == 2) {
      interleaved = Pieces::even(remainders_[i], kMostInterleaved, 1).size;
      remainders_[i] = ceil_div(remainders_[i], interleaved);
    }
    bundles *= remainders_[i] * scheme.axes[i].tiles;
  }
  grid.extent = {problem.groups * std::ssize(lowering->units) * blocks.count(), 1, 1, 1, bundles};
  const bool contiguous = interleaved == scheme.axes[2].gap;
  Problem unblocked = problem;
  unblocked.x.block = 0;
  block_reader = reader_of_blocks(problem.x.block, chunks, dot);
  reads_plainly = contiguous && cpu::reads_plainly(unblocked) && problem.in_channels % dot.lanes == 0 &&
                  (problem.x.block == 0 || block_reader != nullptr);
  writes_plainly = contiguous && !problem.quantized() && cpu::writes_plainly(problem) &&
                   lowering->units[0].phases == lowering->axes[2].out_step;
  measure();
  const double columns = real(grid.extent[kColumns]) * real(blocks.total) / real(blocks.count() * blocks.size);
  const double least =
      real(bundles) *
      (columns * (real(interleaved) * load_.terms * vector_cycles(dot) + bundle_output_cycles_) + bundle_input_cycles_);
  if (!fits_) return;
  packed_floats = columns * dot.lanes * (load_.tap_vectors + (late ? 0 : load_.terms));
  grid.cycles = least / kRatedWorkers;
  if (grid.cycles < cycles_to_beat) grid = search(kRatedWorkers);
}

bool Tiling::same_input(const Unit& a, const Unit& b) const {
  return std::ranges::equal(lowering->products_of(a), lowering->products_of(b),
                            [&](const Product& p, const Product& q) {
                              for (int i = 0; i < kAxes; ++i) {
                                if (!std::ranges::equal(lowering->taps_of(a, p, i), lowering->taps_of(b, q, i), {},
                                                        &Tap::offset, &Tap::offset))
                                  return false;
                              }
                              return true;
                            });
}

void Tiling::measure() {
  const ProductKernels& dot = *dot_;
  const Scheme::Axis& along = scheme.axes[2];
  const int64_t in_step = lowering->axes[2].in_step;
  const double units = real(std::ssize(lowering->units));
  for (const Unit& unit : lowering->units) {
    int64_t inputs = 0, sums = 0, unit_points = 0;
    if (&unit == lowering->units.data() || !same_input(unit, (&unit)[-1])) load_.stagings += 1 / units;
    for (const Product& product : lowering->products_of(unit)) {
      const auto covers = scheme.covers(unit, product);
      const auto& [z, y, x] = covers;
      fits_ = fits_ && WeightLayout::fits(covers, dot);
      const std::vector<Tap>& taps = lowering->taps_of(unit, product, 2);
      reach = std::max(reach, (taps.back().offset - taps[0].offset) / along.gap + along.outputs * in_step + 1);
      const int64_t rows = int64_t{z.points} * y.points, points = rows * x.points;
      const int64_t vectors = ceil_div(product.phases * blocks.size, dot.lanes);
      load_.tap_vectors += real(product.taps * vectors * problem_->in_channels) / units;
      if (late) {
        fits_ = fits_ && std::ranges::all_of(covers, [](const Cover& c) { return c.pieces * c.taps == c.tap_count; });
        const int64_t places = (int64_t{z.points} * y.taps + y.points) * x.taps + x.points;
        late_floats = std::max(late_floats, places * (depth * dot.lanes * dot.panel_vectors + 2 * odd_lines(1)));
      }
      staged_rows = std::max(staged_rows, rows);
      unit_points += points;
      inputs += points * spread_pitch(z.pieces * y.pieces * x.pieces * piece_pitch);
      sums += points * vectors * dot.lanes;
      const double live_rows = real(z.terms() * y.terms()) / units;
      load_.staged_rows += live_rows;
      load_.transformed_rows += live_rows * ((z.taps > 1 ? 1 : 0) + (y.taps > 1 ? 1 : 0));
      load_.input_points += live_rows * real(x.pieces * x.points);
      load_.panels += real(points * ceil_div(vectors, dot.panel_vectors)) / units;
      load_.vectors += real(points * vectors) / units;
      load_.terms += live_rows * real(x.terms() * vectors * problem_->in_channels);
      const int64_t passed = (z.taps > 1 ? points : 0) + (y.taps > 1 ? z.outputs * points / z.points : 0);
      load_.output_vectors += real((passed + int64_t{z.outputs} * y.outputs * x.points) * vectors) / units;
    }
    input_floats = std::max(input_floats, inputs);
    sum_floats = std::max(sum_floats, sums);
    most_points = std::max(most_points, unit_points);
  }
  bundle_step = along.outputs * in_step * interleaved;
  if (real(staged_rows) * real(reach) * real(interleaved * chunks.size) > kMaxScratchBytes / 16.0 ||
      bundle_step > kMaxScratchBytes / 16) {
    fits_ = false;
    return;
  }
  const int64_t phases = lowering->units[0].phases;
  const int64_t floats = std::max(staged_rows * chunks.size, phases * blocks.size) * bundle_step;
  strip_bundles = Pieces::even(along.tiles, std::max<int64_t>(kStripFloats / floats, 1), 1).size;

  // The moves and transforms of a whole strip, shared among its bundles.
  const auto& own = rates().winograd;
  const double width = dot.lanes >= 16 ? 1 : kNarrowTransform, bundles = real(strip_bundles),
               tiles = bundles * real(interleaved);
  const double pixels = real(row_pixels(strip_bundles)), vectors = real(chunks.size / dot.lanes);
  const double in_run = interleaved == along.gap ? pixels : real(interleaved);
  const double load =
      reads_plainly ? 0
                    : pixels / in_run * move_cycles(dot.lanes, row_steps(problem_->x), true, in_run, real(chunks.size));
  bundle_input_cycles_ =
      real(chunks.total) / real(chunks.size) / bundles *
      (load_.staged_rows * (load + own.pass) +
       (load_.transformed_rows * pixels + load_.input_points * tiles) * vectors * own.per_input_vector * width);
  const double positions = tiles * along.outputs, rows = scheme.axes[0].outputs * scheme.axes[1].outputs;
  const double out_run = phases < lowering->axes[2].out_step ? 1
                         : interleaved == along.gap          ? positions
                                                             : real(interleaved);
  const double store =
      writes_plainly ? 0
                     : move_cycles(dot.lanes, row_steps(problem_->y), true, out_run * real(phases), real(blocks.size));
  bundle_output_cycles_ =
      (rows * (positions / out_run * store + own.pass) +
       (load_.output_vectors * own.per_output_vector + load_.vectors * own.per_point) * tiles * width) /
      bundles;
}

Strip Tiling::strip_at(int64_t bundle, int64_t left, int64_t done) const {
  Strip strip{0, {}, 0, 0, done * interleaved};
  for (int i = kAxes - 1; i >= 0; --i) {
    const Scheme::Axis& axis = scheme.axes[i];
    const int64_t tile = bundle % axis.tiles,
                  remainder = bundle / axis.tiles % remainders_[i] * (i == 2 ? interleaved : 1);
    bundle /= axis.tiles * remainders_[i];
    strip.position[i] = tile * axis.outputs * axis.gap + remainder;
    if (i < 2) continue;
    strip.bundles = Pieces::even(std::min(left, axis.tiles - tile), strip_bundles, 1).size;
    strip.interleaved = std::min(interleaved, axis.gap - remainder);
  }
  strip.image = bundle;
  return strip;
}

double Tiling::task_cycles(const Index5& size, bool shared) const {
  constexpr double kFloat = sizeof(float), kFixedBytes = 3e6;  // staged rows, their peaks, the output row and tables
  const Problem& p = *problem_;
  const double bundles = real(size[kX]), tiles = bundles * real(interleaved), columns = real(size[kColumns]);
  const double input_bytes = tiles * real(input_floats) * kFloat, sum_bytes = tiles * real(sum_floats) * kFloat;
  const double late_bytes = real(late_floats) * kFloat;
  if (input_bytes + sum_bytes + late_bytes + kFixedBytes > kMaxScratchBytes) return kDoesNotFit;
  const double inputs = std::max(1.0, columns / real(blocks.count()) * load_.stagings);
  const double stagings = shared ? columns / real(grid.extent[kColumns]) * real(this->stagings()) : inputs;
  const double filled = real(blocks.total) / real(blocks.count() * blocks.size);
  const double terms = load_.terms / load_.vectors, calls = std::ceil(terms / real(depth));
  const double products = load_.panels * calls *
                          product_cycles(*dot_, tiles, load_.vectors / load_.panels, terms / calls) * filled * columns;
  const double column_bytes = (late ? load_.tap_vectors : load_.terms) * dot_->lanes * kFloat * filled,
               weights = column_bytes * columns;
  const double share = bundles / real(grid.extent[kX]), all_weights = column_bytes * real(grid.extent[kColumns]);
  const double element = p.x.dtype == DType::float32 ? 4 : 2;
  const double moved = share * element * real(p.batch) *
                       (stagings * real(p.in_pixels() * p.in_channels) +
                        columns * real(p.out_pixels() * blocks.size) / real(std::ssize(lowering->units)));
  const double held = input_bytes + sum_bytes + late_bytes + kStripFloats * kFloat,
               footprint = p.least_bytes() + all_weights;
  const double memory =
      fetch_cycles(moved, footprint) +
      fetch_cycles(fetched_share(held + weights, share) * weights * rates().winograd.weights, 2 * all_weights) +
      fetch_cycles(overflow(held) * input_bytes * columns, 0);
  const double handed = shared ? (stagings + (1 - overflow(held)) * inputs) * input_bytes : 0;
  const double spilled = overflow(held) * input_bytes * stagings + overflow(2 * sum_bytes) * 2 * sum_bytes * columns;
  const double strips = std::max(bundles, real(strip_bundles) / 2);
  const double transforms = late ? kLateCycles * load_.terms * filled * columns : 0;
  return rates().task + transforms + overlapped(products, memory) +
         fetch_cycles(handed + spilled * rates().winograd.spill, 0) +
         strips * (stagings * bundle_input_cycles_ + columns * bundle_output_cycles_);
}

int64_t Tiling::stagings() const {
  return problem_->groups * std::llround(load_.stagings * real(std::ssize(lowering->units)));
}

Grid Tiling::search(int workers, bool shared) const {
  // Shared inputs lie in the threads' own scratch memory, so there is room for as many.
  const int64_t most_parts = shared ? std::min(workers / stagings(), grid.extent[kX]) : grid.extent[kX];
  if (most_parts == 0) return {.cycles = kDoesNotFit};
  Grid found = search_grid(grid.extent, workers, [&](const Index5& size) { return task_cycles(size, shared); },
                           {grid.extent[kColumns], 1, 1, 1, most_parts});
  if (shared) found.cycles += rates().wake;
  return found;
}

}  // namespace tilefold::cpu::winograd
