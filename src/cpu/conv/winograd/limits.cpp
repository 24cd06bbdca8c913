#include "cpu/conv/winograd/limits.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/runtime/grid.hpp"
#include "reference/check.hpp"

namespace tilefold::cpu::winograd {
namespace {

// The largest error to expect anywhere in a large tensor whose inputs all have the tile's largest magnitude, in units
// of the scheme's mean error: some five deviations, at the place in the tile that rounds worst.
constexpr double kDeviations = 9;
// Beyond float32, this is what the bound leaves once the result has been rounded to 16 bits.
constexpr double kLowPrecisionBudget = 4e-4;
// The transforms of three axes enlarge no sum by more than this.
constexpr double kMostGrowth = 0x1p30;
constexpr float kLargestFloat = std::numeric_limits<float>::max();
constexpr Limits kNoLimits{kLargestFloat, kLargestFloat / kMostGrowth}, kNoTile{0, 0};

Limits tighter(Limits a, Limits b) { return {std::min(a.ratio, b.ratio), std::min(a.largest, b.largest)}; }

// What a filter's rounding errors are proportional to.
double error_norm(const FilterSurvey& filter) {
  constexpr float kLeastSquarable = 1e-15F, kMostSquarable = 1e15F;
  if (filter.largest < kLeastSquarable || filter.largest > kMostSquarable)
    return std::sqrt(double{filter.magnitudes} * filter.largest);
  // Where a tap's weights agree in sign, sums grow with their length and equal terms all round the same way.
  constexpr double kChanceAgreement = 4;
  return std::sqrt(filter.squares) * std::max(1.0, filter.tap_squares / filter.squares / kChanceAgreement);
}

Limits limits_of(const FilterSurvey& filter, double ratio_per_norm) {
  if (filter.magnitudes == 0) return kNoLimits;
  // Only plain sums keep the sign of a non-negative filter's results, and the reach of a non-finite weight.
  if (filter.least == 0 || !(filter.magnitudes < kNoLimits.largest)) return kNoTile;
  return {static_cast<float>(ratio_per_norm * filter.magnitudes / error_norm(filter)),
          kNoLimits.largest / std::max(filter.magnitudes, 1.F)};
}

}  // namespace

Limits find_limits(const Problem& problem, const Lowering& lowering, const Microkernels& isa,
                   const PackedLayout& layout, float* taps, double expected_error, Executor& executor) {
  const double budget =
      problem.precision == Precision::fp32 ? reference::error_bound(Precision::fp32) : kLowPrecisionBudget;
  const int64_t products = std::ssize(lowering.products), blocks = layout.blocks.count();
  const int64_t tasks = problem.groups * blocks * products;
  const auto start_of = [&](int64_t task) {
    return taps + layout.offset(task / products / blocks, task / products % blocks, task % products);
  };
  run_evenly(executor, tasks, real(layout.floats()) / 2, [&](int64_t task) {
    const Product& product = lowering.products[task % products];
    const int64_t columns = product.phases * layout.blocks.size_of(task / products % blocks);
    const float* weights = start_of(task) + layout.panels.padded(columns);
    Limits limits = kNoLimits;
    layout.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
      std::array<FilterSurvey, kWidestPanel> filters;  // NOLINT(*-member-init): filled as far as it is read
      isa.survey({weights + first * problem.in_channels * product.taps, problem.in_channels, product.taps, width,
                  filters.data()});
      for (int64_t i = 0; i < count; ++i)
        limits = tighter(limits, limits_of(filters[i], budget / kDeviations / expected_error));
    });
    std::memcpy(start_of(task), &limits, sizeof limits);
  });
  Limits all = kNoLimits;
  for (int64_t task = 0; task < tasks; ++task) all = tighter(all, {start_of(task)[0], start_of(task)[1]});
  return all;
}

}  // namespace tilefold::cpu::winograd
