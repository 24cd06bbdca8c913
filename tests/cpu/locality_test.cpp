// The locality rules, for every algorithm of the CPU in all three passes.
#include "support/locality.hpp"

#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "cpu/harness.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

// Layers of many tiles, with enough channels for Winograd's algorithm.
CaseSpace dense_layers() {
  return {.dtypes = {DType::float32, DType::float32, DType::float32, DType::bfloat16},
          .batches = {1, 1, 2},
          .groups = {1, 1, 1, 2},
          .in_channels = {8, 13, 16, 32, 48},
          .out_channels = {8, 9, 16, 70},
          .kernels = {3, 3, 3, 4, 5, 7},
          .strides = {1, 1, 1, 2},
          .most_flops = 4e6};
}

// Output i of an unpadded 3x3 convolution of a square picture, and the sum of its filter's magnitudes.
std::pair<double, double> sums_at(const std::vector<float>& x, const std::vector<float>& w, int64_t ins, int64_t side,
                                  int64_t i) {
  const int64_t out = side - 2, row = i / out % out, column = i % out;
  double sum = 0, weights = 0;
  for (int64_t k = 0; k < ins * 9; ++k) {
    const double weight = w[i / (out * out) * ins * 9 + k];
    sum += weight * x[(k / 9 * side + row + k % 9 / 3) * side + column + k % 3];
    weights += std::abs(weight);
  }
  return {sum, weights};
}

constexpr int64_t kSide = 38, kOut = kSide - 2, kOuts = 8, kPeriod = 11;

// Checks Winograd's outputs at the quiet windows, which stand kPeriod apart and hold magnitudes of at most 1.431.
void check_quiet_windows(std::vector<float>& x, std::vector<float>& w, int64_t ins) {
  std::vector<float> y(kOuts * kOut * kOut);
  for (const char* algorithm : {"winograd:4", "winograd:6"}) {
    conv({.x = {x.data(), {DType::float32, {1, ins, kSide, kSide}}},
          .w = {w.data(), {DType::float32, {kOuts, ins, 3, 3}}},
          .y = {y.data(), {DType::float32, {1, kOuts, kOut, kOut}}}},
         {.algorithm = algorithm});
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      if (i / kOut % kOut % kPeriod != 0 || i % kOut % kPeriod != 0) continue;
      const auto [sum, weights] = sums_at(x, w, ins, kSide, i);
      ASSERT_NEAR(y[i], sum, 1e-5 * weights * 1.431) << algorithm;
    }
  }
}

TEST(CpuLocality, RandomLayersKeepItOnEveryAlgorithm) {
  CaseSpace space;
  space.most_flops = 1e6;
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(72); ++seed) {
    EXPECT_TRUE(keeps_locality(random_case(seed, space), kCpu, runs));
    EXPECT_TRUE(keeps_locality(random_case(seed, dense_layers()), kCpu, runs));
  }
  // Few random layers are pointwise, so a short search may have met none.
  for (uint64_t seed = 0; seed < 72 && runs["pointwise"] == 0; ++seed)
    EXPECT_TRUE(keeps_locality(random_case(seed, {.kernels = {1}, .strides = {1}, .most_flops = 1e5}), kCpu, runs));
  for (const Algorithm& algorithm : cpu::algorithms_on(*cpu::supported_isas()[0]))
    EXPECT_GT(runs[algorithm.name], 0) << algorithm.name;
  for (const char* name : {"wgrad:depthwise", "wgrad:planar", "wgrad:winograd", "wgrad:mirrored", "wgrad:direct"})
    EXPECT_GT(runs[name], 0) << name;
}

// The worst that a tile can hold: quiet windows, with every input around them louder by one factor, which sweeps past
// the limit. Filters are noise, have most of their weight in a corner, or are the same for all inputs.
TEST(CpuLocality, WinogradKeepsItOnTilesAtTheirLimit) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int turn = 0; turn < 6; ++turn) {
    const int64_t ins = turn < 3 ? 8 : 40;
    std::vector<float> w(kOuts * ins * 9), x(ins * kSide * kSide);
    for (int64_t i = 0; i < std::ssize(w); ++i) {
      w[i] = normal(random) * (turn % 3 == 1 && i % 9 == 0 ? 50.F : 1.F);
      if (turn % 3 == 2) w[i] = w[i / (ins * 9) * ins * 9 + i % 9];
    }
    for (const float factor : {1.F, 1.5F, 2.F, 3.F, 4.F, 6.F, 8.F, 12.F, 16.F, 24.F}) {
      for (int64_t i = 0; i < std::ssize(x); ++i) {
        const bool quiet = i % kSide % kPeriod < 3 && i / kSide % kSide % kPeriod < 3;
        x[i] = std::copysign(quiet ? 1.431F : 1.431F * factor, normal(random));
      }
      ASSERT_NO_FATAL_FAILURE(check_quiet_windows(x, w, ins)) << "turn " << turn << ", factor " << factor;
    }
  }
}

// Trained layers have filters whose weights mostly share a sign. Few loud channels are safe with them, and many are
// not.
TEST(CpuLocality, WinogradKeepsItWithFiltersOfMostlyOneSign) {
  constexpr int64_t kIns = 192;
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  std::vector<float> w(kOuts * kIns * 9), x(kIns * kSide * kSide), pixels(kSide * kSide);
  for (const int64_t loud : {6, 24, 192}) {
    for (int64_t i = 0; i < std::ssize(w); ++i) w[i] = normal(random) + (i / 9 % kIns < loud ? 2.F : 0.3F);
    for (const float factor : {1.F, 2.F, 3.F, 5.F, 8.F, 12.F, 20.F, 40.F}) {
      for (int64_t i = 0; i < std::ssize(pixels); ++i)
        pixels[i] = std::copysign(i % kSide % kPeriod < 3 && i / kSide % kPeriod < 3 ? 1 : factor, normal(random));
      for (int64_t i = 0; i < std::ssize(x); ++i)
        x[i] = pixels[i % std::ssize(pixels)] * (i / std::ssize(pixels) < loud ? 1.431F : 0.01F);
      ASSERT_NO_FATAL_FAILURE(check_quiet_windows(x, w, kIns)) << loud << " loud, factor " << factor;
    }
  }
}

// Checks the rules, and that the result is `first` to the bit. The run on one thread sets that.
void check_same_bits(const LocalityTrial& trial, const Candidate& candidate, int threads, std::vector<double>& first) {
  ASSERT_TRUE(testing::execute(*candidate.kernel, trial.tensors(), threads));
  ASSERT_TRUE(trial.verify()) << candidate.info.detail;
  const std::vector<double> values = trial.result().values();
  if (threads == 1) first = values;
  ASSERT_EQ(std::memcmp(values.data(), first.data(), values.size() * sizeof(double)), 0) << trial.tried();
}

TEST(CpuLocality, LateWeightsKeepItWithTheSameBitsOnAnyThreads) {
  CaseSpace space = dense_layers();
  space.in_channels = {64, 70, 130};
  space.most_flops = 1e7;
  int late = 0;
  const uint64_t seeds = seed_count(24);
  for (uint64_t seed = 0; seed < seeds || (late <= 20 && seed < seeds + 12); ++seed) {
    // With vectors of four floats, the planner takes late weights only for layers as wide as this.
    const Case wide{.x = {1, 256, 5, 5}, .w = {256, 256, 4, 4}, .seed = seed};
    const LocalityTrial trial(seed < seeds ? random_case(seed, space) : wide, LocalPass::forward,
                              static_cast<Damage>(seed % kDamages));
    for (const Subject& subject : subjects()) {
      std::vector<double> first;
      for (const int threads : {1, 7}) {
        Request request = request_for(trial.tried(), threads);
        request.target.packs_every_call = true;
        const Candidate candidate = ask(subject.algorithm, request);
        if (!subject.algorithm.name.starts_with("winograd") ||
            candidate.info.detail.find("late weights") == std::string::npos)
          break;
        ++late;
        ASSERT_NO_FATAL_FAILURE(check_same_bits(trial, candidate, threads, first)) << subject;
      }
    }
  }
  EXPECT_GT(late, 20);
}

TEST(CpuLocality, WinogradKeepsItOnEveryInstructionSetWithTheSameBitsOnAnyThreads) {
  for (uint64_t seed = 100; seed < 100 + seed_count(36); ++seed) {
    const LocalityTrial trial(random_case(seed, dense_layers()), LocalPass::forward,
                              static_cast<Damage>(seed % kDamages));
    for (const Subject& subject : subjects()) {
      if (!subject.algorithm.name.starts_with("winograd")) continue;
      std::vector<double> first;
      for (const int threads : {1, 7}) {
        const Candidate candidate = ask(subject.algorithm, request_for(trial.tried(), threads));
        if (!candidate.kernel) break;
        ASSERT_NO_FATAL_FAILURE(check_same_bits(trial, candidate, threads, first)) << subject;
      }
    }
  }
}

}  // namespace
}  // namespace tilefold::testing
