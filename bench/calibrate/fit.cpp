// Fits the rates by a seeded random walk. What counts is the order of one layer's plans, so the loss is mostly the
// error of each time relative to the layer's others, and the time lost by the plan that the model would pick.
#include <fmt/core.h>

#include <bit>
#include <iostream>
#include <map>
#include <random>

#include "calibrate.hpp"
#include "cuda/conv/halo/cost.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::calibrate {
namespace {

template <class Rates>
struct Sample {
  std::function<double(const Rates&)> cycles;
  double log_cycles;
};
template <class Rates>
using Layer = std::vector<Sample<Rates>>;
using Times = std::map<std::string, double>;  // microseconds, by a kernel's detail

struct Score {
  double absolute = 0, relative = 0, regret = 0, expected_regret = 0;
  [[nodiscard]] double loss() const { return 0.3 * absolute + relative + 1.5 * expected_regret; }
};

template <class Rates>
Score score(const std::vector<Layer<Rates>>& layers, const Rates& rates) {
  // How far apart two estimates must be, as a logarithm, for the lower to be picked with some confidence.
  constexpr double kSoftness = 0.02;
  Score total;
  const double share = 1 / static_cast<double>(layers.size());
  std::vector<double> estimates;
  for (const Layer<Rates>& layer : layers) {
    const auto count = static_cast<double>(layer.size());
    double bias = 0, fastest = 1e9, weights = 0, lost = 0;
    estimates.clear();
    for (const Sample<Rates>& sample : layer) {
      estimates.push_back(std::log(sample.cycles(rates)));
      bias += (estimates.back() - sample.log_cycles) / count;
      fastest = std::min(fastest, sample.log_cycles);
    }
    const size_t picked = std::min_element(estimates.begin(), estimates.end()) - estimates.begin();
    for (size_t i = 0; i < layer.size(); ++i) {
      const double weight = std::exp((estimates[picked] - estimates[i]) / kSoftness);
      total.relative += std::abs(estimates[i] - layer[i].log_cycles - bias) / count * share;
      weights += weight;
      lost += weight * (layer[i].log_cycles - fastest);
    }
    total.absolute += std::abs(bias) * share;
    total.regret += (layer[picked].log_cycles - fastest) * share;
    total.expected_regret += lost / weights * share;
  }
  return total;
}

// Adds the plan if it was timed. Its tile is a quicker first test than its whole detail.
template <class Rates, class Make, class Cycles>
double match(Times& times, const cuda::TileShape& shape, const Make& make, const Cycles& cycles, Layer<Rates>& layer) {
  const std::string tile = cat("; tile ", Dims(shape.tile));
  if (std::any_of(times.begin(), times.end(),
                  [&](const auto& entry) { return entry.first.find(tile) != std::string::npos; })) {
    if (const auto found = times.extract(make()->needs().detail))
      layer.push_back({cycles(), std::log(found.mapped() * 1e-6 * cuda::chip_of(kH100).cycles_per_second)});
  }
  return std::numeric_limits<double>::infinity();
}

void find_plans(const Problem& problem, Times& times, Layer<cuda::Rates>& layer) {
  cuda::for_each_halo_plan(problem, kH100, nullptr, [&](const cuda::HaloPlan& plan) {
    const auto model = [&] {
      return [demands = demands_of(problem, kH100, plan)](const cuda::Rates& r) { return cycles(demands, r); };
    };
    return match(
        times, plan.shape, [&] { return make_halo_kernel(problem, kH100, plan); }, model, layer);
  });
}

void find_plans(const Problem& problem, Times& times, Layer<cuda::GradientRates>& layer) {
  cuda::for_each_gradient_plan(problem, kH100, nullptr, [&](const cuda::HaloGradientPlan& plan) {
    const auto model = [&] { return [plan](const cuda::GradientRates& r) { return cycles(plan, kH100, r); }; };
    return match(
        times, plan.shape, [&] { return make_halo_gradient(plan, kH100); }, model, layer);
  });
}

template <class Rates>
std::vector<Layer<Rates>> read_layers(const std::vector<NamedWorkload>& workloads) {
  std::map<std::string, Times> times;
  for (std::string line; std::getline(std::cin, line);) {
    const double microseconds = std::strtod(line.c_str() + line.find('\t') + 1, nullptr);
    if (microseconds > 0) times[line.substr(0, line.find('\t'))][line.substr(line.rfind('\t') + 1)] = microseconds;
  }
  std::vector<Layer<Rates>> layers;
  for (const NamedWorkload& w : workloads) {
    Layer<Rates> layer;
    if (times.contains(w.name)) find_plans(w.problem, times[w.name], layer);
    if (!layer.empty()) layers.push_back(std::move(layer));
  }
  require(!layers.empty(), "standard input has no time of these layers");
  return layers;
}

void print(const char* when, const Score& s) {
  fmt::print("{}: mean error {:.1f}% between layers and {:.1f}% within one; the pick loses {:.1f}%\n", when,
             s.absolute * 100, s.relative * 100, s.regret * 100);
}

template <class Rates>
void fit_rates(const std::vector<NamedWorkload>& workloads) {
  using Vector = std::array<double, sizeof(Rates) / sizeof(double)>;
  constexpr int kSteps = 30000;
  // Holds a rate that the times say little about near where it was.
  constexpr double kPull = 2e-4;
  const std::vector<Layer<Rates>> layers = read_layers<Rates>(workloads);
  const auto start = std::bit_cast<Vector>(Rates());
  const auto loss = [&](const Vector& rates) {
    double moved = 0;
    for (size_t i = 0; i < rates.size(); ++i) moved += std::pow(std::log(rates[i] / start[i]), 2);
    return score(layers, std::bit_cast<Rates>(rates)).loss() + kPull * moved;
  };
  print("before", score(layers, Rates()));
  Vector best = start;
  double lowest = loss(best);
  std::mt19937_64 random(1);
  for (int step = 0; step < kSteps; ++step) {
    Vector trial = best;
    std::normal_distribution<double> change(0, step % 2 == 0 ? 0.4 : 0.06);
    for (int i = 0; i <= step % 3; ++i) trial[random() % trial.size()] *= std::exp(change(random));
    if (const double value = loss(trial); value < lowest) {
      lowest = value;
      best = trial;
    }
  }
  print("after", score(layers, std::bit_cast<Rates>(best)));
  fmt::print("{} layers; the rates, in the order of their declaration:\n", layers.size());
  for (const double rate : best) fmt::print("{:.3g} ", rate);
  fmt::print("\n");
}

}  // namespace

void fit(const std::vector<NamedWorkload>& workloads, const std::string& algorithm) {
  if (algorithm == "wgrad:wgmma") return fit_rates<cuda::GradientRates>(workloads);
  require(algorithm == "halo:wgmma", "ALGORITHM is \"", algorithm, "\", but must be halo:wgmma or wgrad:wgmma");
  fit_rates<cuda::Rates>(workloads);
}

}  // namespace tilefold::calibrate
