// The layers of bench/workloads/edge-cases.jsonl, each from a public bug report against another library. What they ask
// of speed is measured by `tilefold bench`. Here they must be right, keep off the slow fallback, and stay in bounds.
#include <fstream>
#include <set>

#include "core/json.hpp"
#include "core/quantization.hpp"
#include "large/large.hpp"
#include "operators/backends.hpp"

namespace tilefold::testing {
namespace {

Case case_of(const json::Value& line) {
  const auto dims = [&](const char* key) {
    Dims values;
    if (const json::Value* list = line.find(key)) {
      for (const json::Value& item : list->items) values.push_back(static_cast<int64_t>(item.number));
    }
    return values;
  };
  const std::string& type = line.find("dtype")->text;
  return {.op = line.find("op")->text == "conv" ? Operator::conv : Operator::conv_transpose,
          .x = dims("x"),
          .w = dims("w"),
          .options = {.stride = dims("stride"),
                      .padding = dims("padding"),
                      .dilation = dims("dilation"),
                      .groups = static_cast<int64_t>(line.find("groups")->number),
                      .output_padding = dims("output_padding")},
          .dtype = type == "fp16"   ? DType::float16
                   : type == "bf16" ? DType::bfloat16
                   : type == "int8" ? DType::int8
                                    : DType::float32};
}

// The documented bounds, which no size may pass.
void expect_bounded(const Case& c, const AlgorithmInfo& info, Device device) {
  const size_t mebibytes = device.kind == DeviceKind::cuda ? 64 : 8 * complete({}, device).executor->concurrency();
  EXPECT_LE(info.workspace_bytes, (mebibytes << 20) + kBufferAlignment) << info.name << " for " << c;
  // Where nearly every output is the bias alone, the GPU's general kernel is the one for the job.
  if (device.kind == DeviceKind::cuda && c.options.stride[0] > 16 * c.w[2]) return;
  EXPECT_NE(info.name, algorithms_for(device.kind).back().name) << c;
}

void expect_within_limits(Case c, Device device) {
  const ConvTensors tensors = describe(c, device);
  const AlgorithmInfo info = Plan(c.op, tensors, c.options).info();
  expect_bounded(c, info, device);
  if (const size_t weights = bytes_of(tensors.w); weights > size_t{1} << 30) {
    EXPECT_LE(info.packed_bytes, weights + weights / 4) << info.name;
  }
  c.options.workspace_limit = size_t{1} << 20;
  EXPECT_LE(Plan(c.op, tensors, c.options).info().workspace_bytes, c.options.workspace_limit);
}

// A layer keeps one packed copy for each format, so few formats mean that its memory does not grow.
void expect_few_formats(Case c, Device device) {
  const int64_t longest = c.x[2];
  std::set<std::string> formats;
  for (c.x[2] = longest / 10; c.x[2] <= longest; c.x[2] += longest / 40 + 1) {
    const AlgorithmInfo info = Plan(c.op, describe(c, device), c.options).info();
    expect_bounded(c, info, device);
    formats.insert(info.packed_format);
  }
  EXPECT_LE(formats.size(), 3U);
}

}  // namespace

void add_edge_cases(Checks& checks, Device device) {
  // The second path serves a build that was carried to another machine.
  std::ifstream file(TILEFOLD_SOURCE_DIR "/bench/workloads/edge-cases.jsonl");
  if (!file) file.open("bench/workloads/edge-cases.jsonl");
  require(file.is_open(), "cannot read bench/workloads/edge-cases.jsonl; run this from the project's root");
  for (std::string text; std::getline(file, text);) {
    const json::Value line = json::parse(text);
    const Case given = case_of(line);
    const std::string& must = line.find("must")->text;
    const bool large = line.find("large")->text == "true";
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      const Case c = recast(given, given.dtype, layout);
      const std::string name = cat("edge_", line.find("name")->text, '_', name_of(layout));
      const double flops = make_problem(c.op, describe(c), c.options).flops();
      const bool repeated = layout == Layout::channels_last && flops > 1e10;
      checks.push_back(convolution_check(large || repeated ? Tier::slow : Tier::quick, name, c, device, {""}));
      checks.push_back({Tier::quick, name + "_bounds", 0, [=] { expect_within_limits(c, device); }});
      if (must.find("no stall") != std::string::npos)
        checks.push_back({Tier::quick, name + "_lengths", 0, [=] { expect_few_formats(c, device); }});
      if (must.find("gradients") != std::string::npos)
        checks.push_back(gradient_check(flops > 1e10 ? Tier::slow : Tier::quick, name + "_gradients", c, device, {""}));
    }
  }
}

}  // namespace tilefold::testing
