// CARAFE on each instruction set against the reference, on any number of threads and in any scratchpad.
#include "cpu/carafe/carafe.hpp"

#include "cpu/harness.hpp"
#include "cpu/runtime/pool.hpp"
#include "support/carafe_cases.hpp"

namespace tilefold::testing {
namespace {

void check(const CarafeCase& c, const cpu::Microkernels& isa) {
  PretendThreads three(3);
  const auto plan = [&](const CarafeProblem& p) { return cpu::carafe_algorithm(isa).plan(p, {.workers = 3}); };
  for (const CarafePass pass : kCarafePasses) {
    EXPECT_TRUE(carafe_passes(c, pass, kCpu, plan, {&cpu::default_executor(), &three}));
  }
}

TEST(CpuCarafe, MatchesTheReferenceOnEachInstructionSet) {
  uint64_t seed = 0;
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    for (uint64_t i = 0; i < seed_count(30, 5); ++i, ++seed) {
      CarafeCase c = random_carafe_case(seed, {DType::float32, DType::float32, DType::float16, DType::bfloat16});
      c.options.scratchpad_bytes = std::array{0, 0, 4096, 0, 600}[seed % 5];
      check(c, *isa);
    }
  }
}

TEST(CpuCarafe, TakesWideImagesLargeWindowsLargeScalesAndManyGroups) {
  const auto all = [](CarafeLayout layout) { return std::array{layout, layout, layout, layout}; };
  const cpu::Microkernels& isa = *cpu::supported_isas()[0];
  check({DType::float32, {1, 19, 5, 70}, {}, all(CarafeLayout::last)}, isa);
  check({DType::float32, {1, 3, 14, 13}, {.kernel_size = 11, .logits = true}, all(CarafeLayout::first)}, isa);
  check({DType::float16, {1, 40, 2, 3}, {.kernel_size = 3, .scale_factor = 12, .scratchpad_bytes = 4096}}, isa);
  check({DType::float32, {1, 32, 6, 7}, {.groups = 16}, all(CarafeLayout::last)}, isa);
  check({DType::float32, {1, 5, 3, 4}, {.kernel_size = 3, .scale_factor = 17}, all(CarafeLayout::last)}, isa);
  check({DType::float32, {1, 2, 12, 11}, {.kernel_size = 19, .scale_factor = 1, .logits = true}}, isa);
}

TEST(CpuCarafe, LongSumsOfOneValueKeepToTheBound) { check_long_carafe_sums(kCpu); }

}  // namespace
}  // namespace tilefold::testing
