#include <iostream>
#include <sstream>

#include "calibrate.hpp"
#include "cuda/conv/operands.hpp"
#include "layers.hpp"

namespace tilefold::calibrate {
namespace {

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> parts;
  std::istringstream stream(list);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

NamedWorkload workload_in(cli::SuiteLayer layer, const std::string& mode, bool gradient) {
  const bool variant = mode == "first" || mode == "blocked" || mode == "leaky";
  layer.options.precision = variant ? Precision::fp16 : parse_precision(mode, "MODES");
  if (mode == "leaky") layer.options.input_activation = {ActivationKind::leaky_relu, 0.1F};
  layer.pass = gradient ? cli::Pass::weight_gradient : cli::Pass::forward;
  cli::Form form{{DeviceKind::cuda}, cli::dtype_of(layer.options.precision)};
  if (mode == "first") form.layout = MemoryFormat::channels_first;
  if (mode == "blocked") form.c0 = 0;
  Workload w = cli::workload_of(layer, form);
  if (gradient) {
    const ConvTensors& t = w.tensors;
    w.options.activation = {};
    const BackwardTensors backward{.x = t.x, .w = t.w, .dy = t.y, .dw = TensorView(nullptr, t.w)};
    return {cat(layer.name, '/', mode), w,
            make_backward_steps(w.op, backward, w.options).weight_gradient.value_or(Problem())};
  }
  return {cat(layer.name, '/', mode), w, cuda::with_pixels_merged(make_problem(w.op, w.tensors, w.options))};
}

std::vector<NamedWorkload> workloads_of(const std::string& suites, const std::string& modes, const std::string& filter,
                                        const std::string& algorithm) {
  const std::vector<std::string> parts = split(filter == "all" ? "." : filter);
  std::vector<NamedWorkload> workloads;
  for (const std::string& suite : split(suites)) {
    for (const cli::SuiteLayer& layer : cli::read_suite(suite)) {
      const auto matches = [&](const std::string& part) { return layer.name.find(part) != std::string::npos; };
      if (layer.w.empty() || std::none_of(parts.begin(), parts.end(), matches)) continue;
      for (const std::string& mode : split(modes))
        workloads.push_back(workload_in(layer, mode, pins_weight_gradient(algorithm)));
    }
  }
  return workloads;
}

// One layer in four is channels-first.
std::vector<NamedWorkload> cpu_workloads(const std::string& suites) {
  std::vector<NamedWorkload> workloads;
  for (const std::string& suite : split(suites)) {
    for (const cli::SuiteLayer& layer : cli::read_suite(suite)) {
      if (layer.w.empty()) continue;
      const MemoryFormat layout =
          workloads.size() % 4 == 3 ? MemoryFormat::channels_first : MemoryFormat::channels_last;
      const Workload w = cli::workload_of(layer, {.layout = layout});
      workloads.push_back({layer.name, w, make_problem(w.op, w.tensors, w.options)});
    }
  }
  return workloads;
}

int run(const std::vector<std::string>& words) {
  if (words.size() == 6 && words[0] == "measure") {
    measure(workloads_of(words[1], words[2], words[3], words[4]), words[4], std::stoul(words[5]));
  } else if (words.size() == 6 && words[0] == "inspect") {
    inspect(workloads_of(words[1], words[2], words[3], words[4]), words[4], words[5]);
  } else if (words.size() == 6 && words[0] == "model") {
    serve_model(workloads_of(words[1], words[2], words[3], words[4]), words[4], words[5]);
  } else if (words.size() >= 2 && words[0] == "cpu") {
    std::vector<double> rates;
    for (size_t i = 2; i < words.size(); ++i) rates.push_back(std::stod(words[i]));
    measure_cpu(cpu_workloads(words[1]), rates);
  } else {
    std::cerr << "usage: tilefold_calibrate measure SUITES MODES LAYERS ALGORITHM COUNT > times.tsv\n"
                 "       tilefold_calibrate inspect SUITES MODES LAYERS ALGORITHM FOLDER\n"
                 "       tilefold_calibrate model SUITES MODES LAYERS ALGORITHM TIMES, which fit.py runs\n"
                 "       tilefold_calibrate cpu SUITES [RATES...], which fit_cpu.py runs\n"
                 "The first three are lists with commas. MODES: fp16, bf16, tf32, mixed, fp32, fp8, and in fp16 first "
                 "(channels-first), blocked and leaky (an input activation).\n"
                 "LAYERS: parts of names, or all.\n";
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace tilefold::calibrate

int main(int count, char** words) {
  try {
    return tilefold::calibrate::run({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
