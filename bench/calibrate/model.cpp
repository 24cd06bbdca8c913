// Lends a cost model to fit.py: finds the plan behind each measured time, and estimates them all for any rates.
#include <fmt/format.h>

#include <bit>
#include <fstream>
#include <iostream>
#include <map>

#include "arch/gpu.hpp"
#include "calibrate.hpp"
#include "cuda/conv/halo/cost.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::calibrate {
namespace {

template <class Rates>
struct Sample {
  std::function<double(const Rates&)> cycles;
  double measured_cycles;
};
template <class Rates>
using Layer = std::vector<Sample<Rates>>;
using Times = std::map<std::string, double>;  // microseconds, by a kernel's detail

// Adds the plan if it was timed. Its tile is a quicker first test than its whole detail.
template <class Rates, class Make, class Cycles>
double match(Times& times, const cuda::TileShape& shape, const Make& make, const Cycles& cycles, Layer<Rates>& layer) {
  const std::string tile = cat("; tile ", Dims(shape.tile));
  if (std::any_of(times.begin(), times.end(),
                  [&](const auto& entry) { return entry.first.find(tile) != std::string::npos; })) {
    if (const auto found = times.extract(make()->needs().detail))
      layer.push_back({cycles(), found.mapped() * 1e-6 * cuda::chip_of(kH100).cycles_per_second});
  }
  return std::numeric_limits<double>::infinity();
}

void find_plans(const Problem& problem, Times& times, Layer<cuda::Rates>& layer) {
  cuda::for_each_halo_plan(
      problem, kH100, nullptr,
      [&](const cuda::HaloPlan& plan) {
        const auto model = [&] {
          return [demands = demands_of(problem, kH100, plan)](const cuda::Rates& r) { return cycles(demands, r); };
        };
        return match(
            times, plan.shape, [&] { return make_halo_kernel(problem, kH100, plan); }, model, layer);
      },
      problem.precision == Precision::fp8);
}

void find_plans(const Problem& problem, Times& times, Layer<cuda::GradientRates>& layer) {
  cuda::for_each_gradient_plan(problem, kH100, nullptr, [&](const cuda::HaloGradientPlan& plan) {
    const auto model = [&] { return [plan](const cuda::GradientRates& r) { return cycles(plan, kH100, r); }; };
    return match(
        times, plan.shape, [&] { return make_halo_gradient(plan, kH100); }, model, layer);
  });
}

template <class Rates>
std::vector<Layer<Rates>> read_layers(const std::vector<NamedWorkload>& workloads, const std::string& path) {
  std::ifstream file(path);
  require(file.is_open(), "TIMES is \"", path, "\", which cannot be read");
  std::map<std::string, Times> times;
  for (std::string line; std::getline(file, line);) {
    const double microseconds = std::strtod(line.c_str() + line.find('\t') + 1, nullptr);
    if (microseconds > 0) times[line.substr(0, line.find('\t'))][line.substr(line.rfind('\t') + 1)] = microseconds;
  }
  std::vector<Layer<Rates>> layers;
  for (const NamedWorkload& w : workloads) {
    Layer<Rates> layer;
    if (times.contains(w.name)) find_plans(w.problem, times[w.name], layer);
    if (!layer.empty()) layers.push_back(std::move(layer));
  }
  require(!layers.empty(), path, " has no time of these layers");
  return layers;
}

template <class Rates>
void serve(const std::vector<NamedWorkload>& workloads, const std::string& path, const Rates& present) {
  const std::vector<Layer<Rates>> layers = read_layers<Rates>(workloads, path);
  const auto print = [](const auto& values) {
    fmt::print("{}\n", fmt::join(values, " "));
    std::fflush(stdout);
  };
  const auto print_each = [&](const auto& value_of) {
    std::vector<double> values;
    for (size_t i = 0; i < layers.size(); ++i) {
      for (const Sample<Rates>& sample : layers[i]) values.push_back(value_of(i, sample));
    }
    print(values);
  };
  auto rates = std::bit_cast<std::array<double, sizeof(Rates) / sizeof(double)>>(present);
  print(rates);
  print_each([](size_t layer, const Sample<Rates>&) { return static_cast<double>(layer); });
  print_each([](size_t, const Sample<Rates>& sample) { return sample.measured_cycles; });
  for (;;) {
    for (double& rate : rates) std::cin >> rate;
    if (!std::cin) return;
    const auto tried = std::bit_cast<Rates>(rates);
    print_each([&](size_t, const Sample<Rates>& sample) { return sample.cycles(tried); });
  }
}

}  // namespace

void serve_model(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, const std::string& times) {
  const cuda::GpuArch& chip = cuda::chip_of(kH100);
  if (algorithm == "wgrad:halo") return serve(workloads, times, chip.gradient);
  require(algorithm == "halo", "ALGORITHM is \"", algorithm, "\", but must be halo or wgrad:halo");
  serve(workloads, times, chip.halo);
}

}  // namespace tilefold::calibrate
