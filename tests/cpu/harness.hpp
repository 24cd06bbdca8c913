// Runs an algorithm of any instruction set that this processor has, not only of the one that the library picked.
#pragma once

#include <cstdlib>
#include <vector>

#include "cpu/conv/algorithms.hpp"
#include "cpu/runtime/machine.hpp"
#include "plan/choice.hpp"
#include "support/trial.hpp"

namespace tilefold::testing {

/// Under emulation it is `emulated_divisor` times less. TILEFOLD_TEST_SEEDS=5000 makes a longer search.
inline uint64_t seed_count(uint64_t usual, [[maybe_unused]] uint64_t emulated_divisor = 3) {
  const char* asked = std::getenv("TILEFOLD_TEST_SEEDS");
#ifdef TILEFOLD_EMULATED
  usual = (usual + emulated_divisor - 1) / emulated_divisor;
#endif
  return asked != nullptr ? std::strtoull(asked, nullptr, 10) : usual;
}

/// Large kernels, strides and dilations.
inline CaseSpace large_windows(double most_flops) {
  return {.groups = {1, 1, 2},
          .in_channels = {1, 2, 5, 17},
          .out_channels = {1, 1, 3, 20, 70},
          .kernels = {1, 2, 9, 16, 33, 200, 1100},
          .strides = {1, 2, 5, 8, 17, 64, 600},
          .dilations = {1, 1, 1, 4, 50},
          .longest = {1500, 60, 14},
          .most_flops = most_flops};
}

struct Subject {
  const cpu::Microkernels* isa;
  Algorithm algorithm;
};

inline std::ostream& operator<<(std::ostream& out, const Subject& subject) {
  return out << subject.algorithm.name << " on " << subject.isa->name;
}

/// Every algorithm on every instruction set.
inline std::vector<Subject> subjects() {
  std::vector<Subject> all;
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    for (const Algorithm& algorithm : cpu::algorithms_on(*isa)) all.push_back({isa, algorithm});
  }
  return all;
}

inline Request request_for(const Case& c, int workers) {
  return {make_problem(c.op, describe(c), c.options), {.workers = workers}};
}

/// Packs and runs, in one call if `at_once`, in guarded buffers of just the sizes asked for, on `threads` pretended
/// threads.
inline ::testing::AssertionResult execute(const Kernel& kernel, const ConvTensors& tensors, int threads,
                                          bool at_once = false) {
  const Kernel::Needs needs = kernel.needs();
  const Edge edge = threads % 2 == 0 ? Edge::end : Edge::start;
  const auto aligned = [](size_t bytes) {
    return (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
  };
  const GuardedBytes packed(kCpu, aligned(needs.packed_bytes), edge);
  const GuardedBytes workspace(kCpu, aligned(needs.workspace_bytes), edge);
  PretendThreads executor(threads);
  const PackArgs weights = pack_args(tensors, packed.host(), {&executor});
  const RunArgs args{tensors.x.data, packed.host(),    tensors.residual ? tensors.residual->data : nullptr,
                     tensors.y.data, workspace.host(), {&executor}};
  if (!at_once) kernel.pack(weights);
  at_once ? kernel.pack_and_run(weights, args) : kernel.run(args);
  if (packed.download() && workspace.download()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "wrote outside its buffers";
}

inline ::testing::AssertionResult execute(const Kernel& kernel, const Trial& trial, int threads) {
  trial.reset();
  return execute(kernel, trial.tensors(), threads);
}

}  // namespace tilefold::testing
