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
constexpr double kMostExcess = 2.5;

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

// One thread does the work of all, and only its own time counts, so a busy machine disturbs little.
double seconds_of(const Testbed& testbed, Candidate candidate) {
  Entrant entrant = entrant_of(std::shared_ptr<const Kernel>(std::move(candidate.kernel)));
  double least = std::numeric_limits<double>::infinity();
  entrant.run = [&, run = entrant.run](const Addresses& at, Buffer packed, Buffer workspace, const Context& context) {
    for (int i = 0; i < kRuns; ++i) {
      const std::clock_t start = std::clock();
      run(at, packed, workspace, context);
      least = std::min(least, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    }
  };
  static_cast<void>(testbed.measure(entrant, 0));
  return least / cpu::kRatedWorkers;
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
    const Testbed testbed(forward_job(w.workload)->scene());
    cpu::probed_cpu().rates = std::bit_cast<cpu::Rates>(rates);
    const double lowest =
        choose(cpu::algorithms(), {w.problem, {.workers = cpu::kRatedWorkers}}).info.estimated_seconds;
    for (const Algorithm& algorithm : cpu::algorithms()) {
      std::set<std::string> seen;
      for (int tiling = 0; tiling < kTilings && !algorithm.last_resort; ++tiling) {
        RateList tried = rates;
        for (size_t i = kFacts; i < rates.size() && tiling > 0; ++i)
          tried[i] *= std::lognormal_distribution(0.0, kJitter)(random);
        Candidate candidate = plan_with(tried, algorithm, w.problem);
        const AlgorithmInfo plan = candidate.info;
        if (!candidate.kernel || (tiling == 0 && plan.estimated_seconds > kMostExcess * lowest)) break;
        if (!seen.insert(plan.detail).second) continue;
        const std::vector<double> slopes = slopes_of(tried, algorithm, w.problem, plan);
        if (slopes.empty()) continue;
        fmt::print("{}\t{}: {}\t{} {}\t{}\t{}\n", w.name, plan.name, plan.detail,
                   seconds_of(testbed, std::move(candidate)), plan.estimated_seconds, fmt::join(tried, " "),
                   fmt::join(slopes, " "));
      }
    }
  }
}

}  // namespace tilefold::calibrate
