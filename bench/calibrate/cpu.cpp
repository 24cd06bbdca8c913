// Times the CPU's algorithms under several tilings, and says how each estimate moves with each rate, for fit_cpu.py.
#include "arch/cpu.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <ctime>
#include <random>
#include <set>

#include "calibrate.hpp"
#include "cpu/backend.hpp"
#include "cpu/runtime/cost.hpp"
#include "plan/choice.hpp"

namespace tilefold::calibrate {
namespace {

using RateList = std::array<double, sizeof(cpu::Rates) / sizeof(double)>;

// The clock and the width of the units are facts, which come first and are not fitted.
constexpr size_t kFacts = 2;
// Other rates give other tilings. This is the deviation of their logarithms.
constexpr double kJitter = 0.35;
constexpr int kTilings = 3, kRuns = 3;
// Algorithms whose estimates are further from the lowest are not worth their time.
constexpr double kMostExcess = 2;

Candidate plan_with(const RateList& rates, const Algorithm& algorithm, const Problem& problem) {
  cpu::probed_cpu().rates = std::bit_cast<cpu::Rates>(rates);
  return ask(algorithm, {problem, {.workers = cpu::kRatedWorkers}});
}

// The logarithmic derivatives of the estimate; empty if the plan is about to change.
std::vector<double> slopes_of(const RateList& rates, const Algorithm& algorithm, const Problem& problem,
                              const AlgorithmInfo& plan) {
  constexpr double kStep = 1e-5;
  std::vector<double> slopes(rates.size());
  for (size_t i = kFacts; i < rates.size(); ++i) {
    RateList moved = rates;
    moved[i] *= 1 + kStep;
    slopes[i] = (plan_with(moved, algorithm, problem).info.estimated_seconds / plan.estimated_seconds - 1) / kStep;
    if (std::abs(slopes[i]) > 10) return {};
  }
  return slopes;
}

struct Trial {
  Entrant entrant;
  RateList rates;
  std::vector<double> slopes;
  double seconds = std::numeric_limits<double>::infinity();
};

std::vector<Trial> trials_of(const Problem& problem, const RateList& rates, std::mt19937& random) {
  cpu::probed_cpu().rates = std::bit_cast<cpu::Rates>(rates);
  const double lowest = choose(cpu::algorithms(), {problem, {.workers = cpu::kRatedWorkers}}).info.estimated_seconds;
  std::vector<Trial> trials;
  for (const Algorithm& algorithm : cpu::algorithms()) {
    std::set<std::string> seen;
    for (int tiling = 0; tiling < kTilings && !algorithm.last_resort; ++tiling) {
      RateList tried = rates;
      for (size_t i = kFacts; i < rates.size() && tiling > 0; ++i)
        tried[i] *= std::lognormal_distribution(0.0, kJitter)(random);
      Candidate plan = plan_with(tried, algorithm, problem);
      if (!plan.kernel || (tiling == 0 && plan.info.estimated_seconds > kMostExcess * lowest)) break;
      if (!seen.insert(plan.info.detail).second) continue;
      std::vector<double> slopes = slopes_of(tried, algorithm, problem, plan.info);
      if (slopes.empty()) continue;
      trials.push_back({entrant_of(std::shared_ptr<const Kernel>(std::move(plan.kernel))), tried, std::move(slopes)});
      trials.back().entrant.info = plan.info;
    }
  }
  return trials;
}

// Plans take turns, so each finds its weights as cold as a model's layer does, and all meet the same disturbances. One
// thread does the work of all, and only its own time counts.
void time_in_turns(std::vector<Trial>& trials, const Addresses& at, const Context& context) {
  std::vector<Memory> packed;
  size_t workspace_bytes = 0;
  for (const Trial& trial : trials) {
    packed.push_back(Memory::lasting({}, trial.entrant.info.packed_bytes));
    trial.entrant.pack(at, packed.back().buffer(), {}, context);
    workspace_bytes = std::max(workspace_bytes, trial.entrant.info.workspace_bytes);
  }
  const Memory workspace = Memory::lasting({}, workspace_bytes);
  for (size_t turn = 0; turn < kRuns * trials.size(); ++turn) {
    Trial& trial = trials[turn % trials.size()];
    const std::clock_t start = std::clock();
    trial.entrant.run(at, packed[turn % trials.size()].buffer(), workspace.buffer(), context);
    trial.seconds =
        std::min(trial.seconds, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / cpu::kRatedWorkers);
  }
}

}  // namespace

void measure_cpu(const std::vector<NamedWorkload>& workloads, const std::vector<double>& given) {
  auto rates = std::bit_cast<RateList>(cpu::rates());
  require(given.empty() || given.size() == rates.size(), "there are ", given.size(), " RATES, not ", rates.size());
  std::ranges::copy(given, rates.begin());
  fmt::print("{}\n", fmt::join(rates, " "));
  set_num_threads(1);
  std::mt19937 random(given.size());
  for (const NamedWorkload& w : workloads) {
    std::vector<Trial> trials = trials_of(w.problem, rates, random);
    if (trials.size() < 2) continue;
    // The testbed lends its tensors, and checks what the last plan leaves in them.
    const Entrant all{
        .info = {}, .compile = {}, .run = [&](const Addresses& at, Buffer, Buffer, const Context& context) {
          time_in_turns(trials, at, context);
        }};
    static_cast<void>(Testbed(forward_job(w.workload)->scene()).measure(all, 0));
    for (const Trial& trial : trials) {
      const AlgorithmInfo& plan = trial.entrant.info;
      fmt::print("{}\t{}: {}\t{} {}\t{}\t{}\n", w.name, plan.name, plan.detail, trial.seconds, plan.estimated_seconds,
                 fmt::join(trial.rates, " "), fmt::join(trial.slopes, " "));
    }
  }
}

}  // namespace tilefold::calibrate
