#include "plan/phases.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace tilefold::testing {
namespace {

using Products = std::multiset<std::array<int64_t, 3>>;  // output, input, tap

Products by_definition(const Axis& axis, bool transposed) {
  Products products;
  for (int64_t at = 0; at < (transposed ? axis.in : axis.out); ++at) {
    for (int64_t j = 0; j < axis.kernel; ++j) {
      const int64_t other = at * axis.stride + j * axis.dilation - axis.pad;
      if (other < 0 || other >= (transposed ? axis.out : axis.in)) continue;
      products.insert({transposed ? other : at, transposed ? at : other, j});
    }
  }
  return products;
}

void check_lowering(const Axis& axis, bool transposed, PhaseForm form) {
  const LoweredAxis lowered = lower_axis(axis, transposed, form);
  Products products;
  std::vector<int> writes(axis.out);
  std::set<int64_t> offsets;
  for (const Phase& phase : lowered.phases) {
    for (size_t t = 0; t < phase.taps.size(); ++t) {
      offsets.insert(phase.taps[t].offset);
      if (t == 0) continue;
      const int64_t spacing = phase.taps[t].offset - phase.taps[t - 1].offset;
      ASSERT_TRUE(spacing > 0 && spacing == phase.taps[1].offset - phase.taps[0].offset);
    }
    for (int64_t q = 0; q < lowered.positions; ++q) {
      const int64_t out = q * lowered.out_step + phase.first_output;
      if (out < 0 || out >= axis.out) continue;
      ++writes[out];
      for (const Tap& tap : phase.taps) {
        const int64_t in = q * lowered.in_step + tap.offset;
        if (in >= 0 && in < axis.in) products.insert({out, in, tap.index});
      }
    }
  }
  ASSERT_TRUE(products == by_definition(axis, transposed));
  ASSERT_EQ(std::count(writes.begin(), writes.end(), 1), axis.out);
  ASSERT_EQ(lowered.min_offset, *offsets.begin());
  ASSERT_EQ(lowered.max_offset, *offsets.rbegin());
}

TEST(Phases, MakeEachProductOfTheDefinitionAndWriteEachOutputOnce) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int i = 0; i < 2000; ++i) {
    const Axis axis{up_to(9), up_to(30), up_to(7), up_to(6), up_to(4), up_to(12) - 1};
    ASSERT_NO_FATAL_FAILURE(check_lowering(axis, false, PhaseForm::aligned)) << i;
    ASSERT_NO_FATAL_FAILURE(check_lowering(axis, true, PhaseForm::aligned)) << i;
    ASSERT_NO_FATAL_FAILURE(check_lowering(axis, true, PhaseForm::shifted)) << i;
  }
}

TEST(Phases, TheShiftedFormSharesOneWindow) {
  const Axis axis{.in = 8, .out = 16, .kernel = 4, .stride = 2, .pad = 1};
  const auto window = [&](PhaseForm form) {
    const LoweredAxis lowered = lower_axis(axis, true, form);
    return lowered.max_offset - lowered.min_offset + 1;
  };
  EXPECT_EQ(window(PhaseForm::aligned), 3);
  EXPECT_EQ(window(PhaseForm::shifted), 2);
}

TEST(Phases, AreNotListedWhenThereAreTooMany) {
  Problem problem;
  problem.axes[1].stride = problem.axes[2].stride = 257;
  EXPECT_TRUE(can_lower(problem));
  problem.transposed = true;
  EXPECT_FALSE(can_lower(problem));
}

}  // namespace
}  // namespace tilefold::testing
