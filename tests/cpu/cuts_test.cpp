// The ways to cut up a layer that only one-off weights or many threads lead to. Each gives the bits of the plain way.
#include <cstring>

#include "cpu/harness.hpp"
#include "support/locality.hpp"

namespace tilefold::testing {
namespace {

// Whether the request's plan has `detail`. If so, it must give what one thread does with the weights packed beforehand.
bool check_cut(const Algorithm& algorithm, const LocalityTrial& trial, Request request, std::string_view detail) {
  const Candidate cut = ask(algorithm, request);
  if (cut.info.detail.find(detail) == std::string::npos) return false;
  SCOPED_TRACE(cat(cut.info.detail, "; ", trial.tried()));
  EXPECT_TRUE(execute(*cut.kernel, trial.tensors(),
                      request.target.workers - trial.tried().seed % 2 * (request.target.workers / 2), true));
  EXPECT_TRUE(trial.verify());
  const std::vector<double> values = trial.result().values();
  request.target.workers = 1;
  EXPECT_TRUE(execute(*ask(algorithm, request).kernel, trial.tensors(), 1));
  EXPECT_EQ(std::memcmp(values.data(), trial.result().values().data(), values.size() * sizeof(double)), 0);
  return true;
}

TEST(CpuCuts, DirectPacksLateWeightsAsItRuns) {
  const CaseSpace space{.groups = {1, 1, 2},
                        .in_channels = {24, 70, 301},
                        .out_channels = {5, 32, 70, 130},
                        .kernels = {1, 2, 3, 3, 5},
                        .longest = {12, 4, 3},
                        .most_flops = 2e6};
  int late = 0;
  for (uint64_t seed = 0; seed < seed_count(36) && !HasFailure(); ++seed) {
    const LocalityTrial trial(random_case(seed, space), LocalPass::forward, static_cast<Damage>(seed % kDamages));
    Request request = request_for(trial.tried(), 1 + static_cast<int>(seed % 5));
    request.target.packs_every_call = true;
    for (const Subject& subject : subjects()) {
      if (subject.algorithm.name == "direct")
        late += check_cut(subject.algorithm, trial, request, "late weights") ? 1 : 0;
    }
  }
  EXPECT_GE(late, seed_count(36) / 4);
}

TEST(CpuCuts, ManyThreadsShareWinogradsInputs) {
  const CaseSpace space{.groups = {1, 1, 2},
                        .in_channels = {40, 70},
                        .out_channels = {260, 520},
                        .kernels = {3, 3, 4, 7},
                        .strides = {1, 1, 2},
                        .dilations = {1, 1, 3},
                        .longest = {40, 8, 4},
                        .most_flops = 3e7};
  int shared = 0;
  for (uint64_t seed = 0; seed < seed_count(18) && !HasFailure(); ++seed) {
    const LocalityTrial trial(random_case(seed, space), LocalPass::forward, static_cast<Damage>(seed % kDamages));
    Request request = request_for(trial.tried(), 6 + static_cast<int>(seed % 11));
    request.target.packs_every_call = seed % 3 == 0;
    for (const Subject& subject : subjects()) {
      if (subject.algorithm.name == cat("winograd:", 2 + seed % 5))
        shared += check_cut(subject.algorithm, trial, request, "shared inputs") ? 1 : 0;
    }
  }
  EXPECT_GE(shared, seed_count(18) / 4);
}

}  // namespace
}  // namespace tilefold::testing
