// On which tiles a layer's filters can be trusted to Winograd's algorithm.
//
// An output may be off by bound * sum|w| * max|x| over its own window. The transforms mix all inputs of a tile, so its
// rounding error follows the filter's Euclidean norm times the largest input of the whole tile. A tile is therefore
// safe while that input is within some ratio of every window's largest, and the ratio is a property of the weights.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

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
constexpr Limits kNoLimits{kLargestFloat, kLargestFloat / kMostGrowth}, kNoTile{0, 0};

Limits tighter(Limits a, Limits b) { return {std::min(a.ratio, b.ratio), std::min(a.largest, b.largest)}; }

// What a filter's rounding errors are proportional to.
double error_norm(const FilterSurvey& filter, double ins, double most_gain) {
  constexpr float kLeastSquarable = 1e-15F, kMostSquarable = 1e15F;
  if (filter.largest < kLeastSquarable || filter.largest > kMostSquarable)
    return std::sqrt(most_gain * filter.magnitudes * filter.largest);
  // Where a tap's weights agree in sign, partial sums are larger. Where they are nearly equal, all round the same way.
  constexpr double kChanceAgreement = 3;
  const double agreement = filter.tap_squares / filter.squares;
  return std::sqrt(filter.gained_squares) *
         std::max({1.0, std::sqrt(agreement / kChanceAgreement), agreement * agreement / ins});
}

Limits limits_of(const FilterSurvey& filter, double ins, double most_gain, double ratio_per_norm) {
  if (filter.magnitudes == 0) return kNoLimits;
  // Only plain sums keep the sign of a non-negative filter's results, and the reach of a non-finite weight.
  if (filter.least == 0 || !(filter.magnitudes < kNoLimits.largest)) return kNoTile;
  return {static_cast<float>(ratio_per_norm * filter.magnitudes / error_norm(filter, ins, most_gain)),
          kNoLimits.largest / std::max(filter.magnitudes, 1.F)};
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
  run_evenly(*args.context.executor, tasks, real(layout.floats()) / 2, [&](int64_t task) {
    const Product& product = lowering.products[task % products];
    const int64_t columns = product.phases * layout.blocks.size_of(task / products % blocks);
    const float* weights = start_of(task) + layout.panels.padded(columns);
    const std::vector<float>& gains = arrangement.tables[task % products].tap_gains;
    const double most_gain = std::ranges::max(gains);
    Limits limits = kNoLimits;
    layout.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
      std::array<FilterSurvey, kWidestPanel> filters;  // NOLINT(*-member-init): filled as far as it is read
      arrangement.isa.survey({weights + first * problem.in_channels * product.taps, problem.in_channels, product.taps,
                              width, gains.data(), filters.data()});
      for (int64_t i = 0; i < count; ++i)
        limits = tighter(
            limits, limits_of(filters[i], real(problem.in_channels), most_gain, budget / kDeviations / expected_error));
    });
    std::memcpy(start_of(task), &limits, sizeof limits);
  });
  Limits all = kNoLimits;
  for (int64_t task = 0; task < tasks; ++task) all = tighter(all, {start_of(task)[0], start_of(task)[1]});
  return all;
}

}  // namespace tilefold::cpu::winograd
