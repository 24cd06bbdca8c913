#include <iostream>
#include <sstream>

#include "calibrate.hpp"
#include "cuda/operands.hpp"
#include "suite.hpp"

namespace tilefold::calibrate {
namespace {

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> parts;
  std::istringstream stream(list);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

NamedWorkload workload_of(const cli::SuiteLayer& layer, const std::string& mode) {
  const Precision precision = mode == "first" ? Precision::fp16 : parse_precision(mode, "MODES");
  const DType dtype = precision == Precision::fp16   ? DType::float16
                      : precision == Precision::bf16 ? DType::bfloat16
                                                     : DType::float32;
  const MemoryFormat format = mode == "first" ? MemoryFormat::channels_first : MemoryFormat::channels_last;
  const auto tensor = [&](const Dims& shape) {
    return TensorView(nullptr, {dtype, shape, format, {DeviceKind::cuda}});
  };
  Workload w{layer.op,
             {.x = tensor(layer.x),
              .w = ConstTensorView(nullptr, {dtype, layer.w, MemoryFormat::channels_first, {DeviceKind::cuda}})},
             layer.options};
  w.options.precision = precision;
  w.options.activation = {ActivationKind::relu};
  w.tensors.y = tensor(output_desc(w.op, w.tensors.x, w.tensors.w, w.options).shape);
  w.tensors.bias = tensor({w.tensors.y.shape[1]});
  return {cat(layer.name, '/', mode), w, cuda::with_pixels_merged(make_problem(w.op, w.tensors, w.options))};
}

std::vector<NamedWorkload> workloads_of(const std::string& suites, const std::string& modes,
                                        const std::string& filter) {
  const std::vector<std::string> parts = split(filter == "all" ? "." : filter);
  std::vector<NamedWorkload> workloads;
  for (const std::string& suite : split(suites)) {
    for (const cli::SuiteLayer& layer : cli::read_suite(suite)) {
      const auto matches = [&](const std::string& part) { return layer.name.find(part) != std::string::npos; };
      if (!layer.skipped.empty() || std::none_of(parts.begin(), parts.end(), matches)) continue;
      for (const std::string& mode : split(modes)) workloads.push_back(workload_of(layer, mode));
    }
  }
  return workloads;
}

int run(const std::vector<std::string>& words) {
  if (words.size() == 6 && words[0] == "measure") {
    measure(workloads_of(words[1], words[2], words[3]), words[4], std::stoul(words[5]));
  } else if (words.size() == 6 && words[0] == "inspect") {
    inspect(workloads_of(words[1], words[2], words[3]), words[4], words[5]);
  } else if (words.size() == 4 && words[0] == "fit") {
    fit(workloads_of(words[1], words[2], words[3]));
  } else {
    std::cerr << "usage: tilefold_calibrate measure SUITES MODES LAYERS ALGORITHM COUNT > times.tsv\n"
                 "       tilefold_calibrate inspect SUITES MODES LAYERS ALGORITHM FOLDER\n"
                 "       tilefold_calibrate fit SUITES MODES LAYERS < times.tsv\n"
                 "The first three are lists with commas. MODES: fp16, bf16, tf32, mixed, fp32, first (fp16, "
                 "channels-first).\n"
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
