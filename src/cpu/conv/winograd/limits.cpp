// On which tiles a layer's filters can be trusted to Winograd's algorithm.
//
// An output may be off by bound * sum|w| * max|x| over its own window. The transforms mix all inputs of a tile, so its
// rounding error follows the filter's Euclidean norm times the largest input of the whole tile. A tile is therefore
// safe while that input is within some ratio of every window's largest, and the ratio is a property of the weights.
//
// Trained layers have a few filters whose weights mostly share a sign. Their partial sums grow with the number of loud
// channels, but never past the filter's norm times a pixel's, so a second pair of limits serves pixels with few of
// them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "cpu/conv/winograd/task.hpp"
#include "reference/check.hpp"

namespace tilefold::cpu::winograd {
namespace {

// The room for an output's error, in standard deviations, where every input of its tile has the largest magnitude.
constexpr double kDeviations = 6.5;
// Beyond float32, this is what the bound leaves once the result has been rounded to 16 bits.
constexpr double kLowPrecisionBudget = 4e-4;
// The transforms of three axes enlarge no sum by more than this.
constexpr double kMostGrowth = 0x1p30;
constexpr float kLargestFloat = std::numeric_limits<float>::max();
constexpr Limits kNoLimits{kLargestFloat, kLargestFloat, kLargestFloat, kLargestFloat / kMostGrowth}, kNoTile{};
// The square of a tap's sum over the inputs, relative to the sum of their squares, that noise may reach.
constexpr double kChanceAgreement = 3;
// A filter whose partial sums grow by less than this keeps one ratio for all tiles.
constexpr double kLeastSparseGrowth = 1.5;

Limits tighter(Limits a, Limits b) {
  return {std::min(a.ratio, b.ratio), std::min(a.sparse_ratio, b.sparse_ratio), std::min(a.norm_ratio, b.norm_ratio),
          std::min(a.largest, b.largest)};
}

// One column of a panel that lies as [in][tap][column].
struct Filter {
  const float* weights;
  int64_t ins, taps, width;
  const FilterSurvey& survey;
};

// How many others of its tap a weight nearly equals, as a mean by their squares. A hash counts them, and errs upwards.
double mean_repeats(const Filter& filter) {
  constexpr int kIgnoredBits = 12;  // weights that differ in more round independently in any block of a sum
  constexpr uint64_t kSlotsPerWeight = 4, kMostSlots = 8192, kGoldenRatio = 0x9e3779b97f4a7c15;
  std::array<uint16_t, kMostSlots> slots;  // NOLINT(*-member-init): filled as far as it is read
  const std::span counts(slots.data(), std::min(std::bit_ceil(kSlotsPerWeight * filter.ins), kMostSlots));
  const int shift = std::countl_zero(uint64_t{counts.size()}) + 1;
  float pairs = 0;
  for (int64_t tap = 0; tap < filter.taps; ++tap) {
    std::ranges::fill(counts, 0);
    for (int64_t in = 0; in < filter.ins; ++in) {
      const float weight = filter.weights[(in * filter.taps + tap) * filter.width];
      const uint64_t slot = (std::bit_cast<uint32_t>(weight) >> kIgnoredBits) * kGoldenRatio >> shift;
      pairs += weight * weight / filter.survey.squares * static_cast<float>(counts[slot]++);
    }
  }
  return 2 * pairs;
}

Limits limits_of(const Filter& filter, double most_gain, double ratio_per_norm) {
  const FilterSurvey& survey = filter.survey;
  if (survey.magnitudes == 0) return kNoLimits;
  // Only plain sums keep the sign of a non-negative filter's results, and the reach of a non-finite weight.
  if (survey.least == 0 || !(survey.magnitudes < kNoLimits.largest)) return kNoTile;
  const float largest = kNoLimits.largest / std::max(survey.magnitudes, 1.F);
  const auto ratio_for = [&](double norm) { return static_cast<float>(ratio_per_norm * survey.magnitudes / norm); };
  const auto for_all_tiles = [&](double norm) {
    return Limits{ratio_for(norm), ratio_for(norm), kLargestFloat, largest};
  };
  if (survey.largest < kLeastSquarable || survey.largest > kMostSquarable)
    return for_all_tiles(std::sqrt(most_gain * survey.magnitudes * survey.largest));
  // Where a tap's weights agree in sign, partial sums are larger. Where they are nearly equal, all round the same way.
  const double norm = std::sqrt(survey.gained_squares), agreement = survey.tap_squares / survey.squares;
  const double growth = std::sqrt(std::max(agreement / kChanceAgreement, 1.0));
  const double most_drift = std::max(agreement * agreement / real(filter.ins) / growth, 1.0);
  const double drift =
      most_drift == 1 ? 1 : std::clamp(std::sqrt(kChanceAgreement * mean_repeats(filter)), 1.0, most_drift);
  if (growth < kLeastSparseGrowth) return for_all_tiles(norm * growth * drift);
  return {ratio_for(norm * growth * drift), ratio_for(norm * drift),
          ratio_for(norm * drift / std::sqrt(kChanceAgreement)), largest};
}

}  // namespace

Limits find_limits(const Arrangement& arrangement, const PackArgs& args) {
  const Problem& problem = arrangement.problem;
  const Lowering& lowering = arrangement.lowering;
  const PackedLayout& layout = arrangement.layout.taps;
  float* taps = static_cast<float*>(args.packed) + arrangement.layout.taps_offset();
  const double expected_error = arrangement.tiling.scheme.expected_error(arrangement.tiling.depth);
  const double budget =
      problem.precision == Precision::fp32 ? reference::error_bound(Precision::fp32) : kLowPrecisionBudget;
  const int64_t products = std::ssize(lowering.products), blocks = layout.blocks.count();
  const int64_t tasks = problem.groups * blocks * products;
  const auto start_of = [&](int64_t task) {
    return taps + layout.offset(task / products / blocks, task / products % blocks, task % products);
  };
  run_evenly(*args.context.executor, tasks, real(layout.floats()) / 16, [&](int64_t task) {
    const Product& product = lowering.products[task % products];
    const int64_t columns = product.phases * layout.blocks.size_of(task / products % blocks);
    const float* weights = start_of(task) + layout.panels.padded(columns);
    const std::vector<float>& gains = arrangement.tables[task % products].tap_gains;
    const double most_gain = std::ranges::max(gains);
    Limits limits = kNoLimits;
    layout.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
      std::array<FilterSurvey, kWidestPanel> filters;  // NOLINT(*-member-init): filled as far as it is read
      const float* panel = weights + first * problem.in_channels * product.taps;
      const float* tallies =
          static_cast<const float*>(args.packed) +
          arrangement.layout.tallies_offset(task / products / blocks, task / products % blocks, task % products, first);
      arrangement.isa.survey(
          {tallies, arrangement.layout.slabs.count(), product.taps, width, gains.data(), filters.data()});
      for (int64_t i = 0; i < count; ++i) {
        const Filter filter{panel + i, problem.in_channels, product.taps, width, filters[i]};
        limits = tighter(limits, limits_of(filter, most_gain, budget / kDeviations / expected_error));
      }
    });
    std::memcpy(start_of(task), &limits, sizeof limits);
  });
  Limits all = kNoLimits;
  for (int64_t task = 0; task < tasks; ++task) {
    const float* own = start_of(task);
    all = tighter(all, {own[0], own[1], own[2], own[3]});
  }
  return all;
}

}  // namespace tilefold::cpu::winograd
