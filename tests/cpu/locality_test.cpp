// The locality rules, for every algorithm of the CPU in all three passes.
#include "support/locality.hpp"

#include <cstring>

#include "cpu/harness.hpp"
#include "support/noise.hpp"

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

TEST(CpuLocality, RandomLayersKeepItOnEveryAlgorithm) {
  CaseSpace space;
  space.most_flops = 1e6;
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(72); ++seed) {
    EXPECT_TRUE(keeps_locality(random_case(seed, space), kCpu, runs));
    EXPECT_TRUE(keeps_locality(random_case(seed, dense_layers()), kCpu, runs));
  }
  for (const Algorithm& algorithm : cpu::algorithms_on(*cpu::supported_isas()[0]))
    EXPECT_GT(runs[algorithm.name], 0) << algorithm.name;
  for (const char* name : {"wgrad:depthwise", "wgrad:planar", "wgrad:winograd", "wgrad:mirrored", "wgrad:direct"})
    EXPECT_GT(runs[name], 0) << name;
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
        ASSERT_TRUE(testing::execute(*candidate.kernel, trial.tensors(), threads));
        ASSERT_TRUE(trial.verify()) << subject << ": " << candidate.info.detail;
        const std::vector<double> values = trial.result().values();
        if (threads == 1) first = values;
        ASSERT_EQ(std::memcmp(values.data(), first.data(), values.size() * sizeof(double)), 0)
            << subject << "; " << trial.tried();
      }
    }
  }
}

}  // namespace
}  // namespace tilefold::testing
