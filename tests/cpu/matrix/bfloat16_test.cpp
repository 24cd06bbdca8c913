// The products of bfloat16 that this processor has, and the models of those of x86, against the reference.
#include <cmath>
#include <cstring>
#include <random>

#include "cpu/harness.hpp"
#include "cpu/matrix/products.hpp"
#include "support/locality.hpp"

namespace tilefold::testing {
namespace {

class CpuBfloat16 : public ::testing::Test {
 protected:
  void SetUp() override {
    const cpu::Microkernels& isa = *cpu::supported_isas()[0];
    for (const cpu::ProductKernels* dot : bfloat16_products()) {
      if (auto algorithm = cpu::bfloat16_algorithm(isa, {dot})) algorithms_.push_back(std::move(*algorithm));
    }
    if (algorithms_.empty()) GTEST_SKIP() << "this processor has neither a product of bfloat16 nor AVX-512";
  }

  // Holds each product's result to `verify`, and to its own bits on another count of threads.
  template <class Reset, class Verify>
  void check(const Case& c, const ConvTensors& tensors, const GuardedTensor& y, Reset reset, Verify verify) {
    for (const Algorithm& algorithm : algorithms_) {
      std::vector<double> first;
      for (const int threads : {1, 2 + static_cast<int>(c.seed % 15)}) {
        Request request = request_for(c, threads);
        request.target.packs_every_call = c.seed % 2 == 1;
        const Candidate candidate = ask(algorithm, request);
        if (!candidate.kernel) break;
        SCOPED_TRACE(cat(candidate.info.detail, "; ", c));
        reset();
        ASSERT_TRUE(execute(*candidate.kernel, tensors, threads, threads > 1));
        if (threads == 1) {
          ++runs_;
          ASSERT_TRUE(verify());
          first = y.values();
        }
        ASSERT_EQ(std::memcmp(first.data(), y.values().data(), first.size() * sizeof(double)), 0);
      }
    }
  }

  void check_space(CaseSpace space, uint64_t seeds) {
    space.dtypes = {DType::bfloat16};
    seeds = seed_count(seeds);
    for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
      const Case c = random_case(seed, space);
      const Trial trial(c);
      check(
          c, trial.tensors(), trial.y(), [&] { trial.reset(); }, [&] { return trial.verify(); });
    }
    EXPECT_GE(runs_, seeds * algorithms_.size() / 2);
  }

  std::vector<Algorithm> algorithms_;
  uint64_t runs_ = 0;
};

TEST_F(CpuBfloat16, AnyGeometry) { check_space({.most_flops = 1e6}, 90); }

TEST_F(CpuBfloat16, BlockedLayouts) { check_space({.most_flops = 5e5, .blocks = {4, 16}}, 18); }

TEST_F(CpuBfloat16, LargeKernelsStridesAndDilations) { check_space(large_windows(3e5), 24); }

TEST_F(CpuBfloat16, ManyChannels) {
  check_space({.groups = {1, 1, 2},
               .in_channels = {130, 301, 1024, 2100},
               .out_channels = {2, 17, 65},
               .kernels = {1, 2, 3, 5},
               .strides = {1, 2},
               .longest = {20, 6, 3},
               .most_flops = 3e6},
              18);
}

TEST_F(CpuBfloat16, AnOutputDependsOnItsOwnWindowOnly) {
  const CaseSpace space{.dtypes = {DType::bfloat16}, .most_flops = 5e5};
  for (uint64_t seed = 0; seed < seed_count(54) && !HasFailure(); ++seed) {
    const LocalityTrial trial(random_case(seed, space), LocalPass::forward, static_cast<Damage>(seed % kDamages));
    check(
        trial.tried(), trial.tensors(), trial.result(), [] {}, [&] { return trial.verify(); });
  }
  EXPECT_GE(runs_, seed_count(54) * algorithms_.size() / 2);
}

// The instructions flush denormal inputs, weights and products, of which each of these sums is made. Stretches of x
// have the first magnitude, 1 or nothing, and every third filter is faint beside the others.
TEST_F(CpuBfloat16, TheEndsOfTheRangeKeepTheBound) {
  constexpr int64_t kIns = 200, kOuts = 21, kTaps = 3, kLength = 60, kOutputs = kLength - kTaps + 1;
  const std::pair<int, int> exponents[] = {{-129, 100}, {-129, 4},  {100, -129}, {-64, -64}, {-70, -59},
                                           {-50, -79},  {126, -30}, {-30, 126},  {-122, 0}};
  std::mt19937 random(1);
  std::uniform_real_distribution<double> mantissa(1, 1.99);
  for (const auto& [of_x, of_w] : exponents) {
    const Case c{
        .x = {1, kIns, kLength}, .w = {kOuts, kIns, kTaps}, .dtype = DType::bfloat16, .bias = false, .seed = 3};
    const Trial trial(c);
    int64_t i = 0;
    trial.x().fill([&, of_x = of_x, of_w = of_w] {
      const int64_t stretch = i++ % kLength / 7 % 3;
      return stretch == 2 ? 0 : std::ldexp(mantissa(random), stretch == 0 || of_w > 100 ? of_x : 0);
    });
    i = 0;
    trial.w().fill(
        [&, of_w = of_w] { return std::ldexp(mantissa(random), of_w - (i++ / (kIns * kTaps) % 3 == 0 ? 3 : 0)); });
    const std::vector<double> x = trial.x().values(), w = trial.w().values();
    const auto verify = [&]() -> ::testing::AssertionResult {
      const std::vector<double> y = trial.y().values();
      for (int64_t at = 0; at < std::ssize(y); ++at) {
        double sum = 0;
        for (int64_t k = 0; k < kIns * kTaps; ++k)
          sum += w[at / kOutputs * kIns * kTaps + k] * x[k / kTaps * kLength + at % kOutputs + k % kTaps];
        // The last term is the output's own rounding, where that is denormal.
        if (std::abs(y[at] - sum) <= 5e-3 * sum + (sum > 0 ? 0x1p-134 : 0)) continue;
        return ::testing::AssertionFailure() << "output " << at << " is " << y[at] << ", not " << sum;
      }
      return ::testing::AssertionSuccess();
    };
    SCOPED_TRACE(cat("x of 2^", of_x, ", w of 2^", of_w));
    check(
        c, trial.tensors(), trial.y(), [&] { trial.reset(); }, verify);
  }
  EXPECT_EQ(runs_, std::size(exponents) * algorithms_.size());
}

}  // namespace
}  // namespace tilefold::testing
