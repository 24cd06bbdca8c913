// The layers of bench/workloads/edge-cases.jsonl, each from a public bug report against another library. What they ask
// of speed is measured by `tilefold bench`. Here they must be right, keep off the slow fallback, and stay in bounds.
#include <filesystem>
#include <set>

#include "core/quantization.hpp"
#include "dispatch/backends.hpp"
#include "large/large.hpp"
#include "suite.hpp"

namespace tilefold::testing {
namespace {

// The quick tier runs a layer that is past the first of these in one layout and forward only, and none past the others.
constexpr double kQuickFlops = 1e10, kLargeFlops = 2e11, kLargeBytes = 0x1p29;

Case case_of(const cli::SuiteLayer& layer) {
  Case c{.op = layer.op, .x = layer.x, .w = layer.w, .options = layer.options, .dtype = layer.dtype.value()};
  c.options.activation = {};
  return c;
}

// The documented bounds, which no size may pass.
void expect_bounded(const Case& c, const AlgorithmInfo& info, Device device) {
  const size_t mebibytes = device.kind == DeviceKind::cuda ? 64 : 8 * complete({}, device).executor->concurrency();
  EXPECT_LE(info.workspace_bytes, (mebibytes << 20) + kBufferAlignment) << info.name << " for " << c;
  // A GPU's last resort multiplies slowly but writes at full speed, so it may serve fewer products than outputs.
  const ConvTensors tensors = describe(c, device);
  const double products = make_problem(c.op, tensors, c.options).flops() / 2;
  if (device.kind == DeviceKind::cuda && products < static_cast<double>(tensors.y.elements())) return;
  EXPECT_FALSE(find_algorithm(algorithms_for(device.kind), info.name, device).last_resort) << c;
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
  // The last axis grows tenfold, from where the tiles are no longer bound by it.
  const int axis = c.x.size() - 1;
  const int64_t longest = std::max<int64_t>(c.x[axis], 5000);
  std::set<std::string> formats;
  for (c.x[axis] = longest / 10; c.x[axis] <= longest; c.x[axis] += longest / 40 + 1) {
    const AlgorithmInfo info = Plan(c.op, describe(c, device), c.options).info();
    expect_bounded(c, info, device);
    formats.insert(info.packed_format);
  }
  EXPECT_LE(formats.size(), 3U);
}

}  // namespace

void add_edge_cases(Checks& checks, Device device) {
  // The second path serves a build that was carried to another machine.
  const std::filesystem::path suite = "bench/workloads/edge-cases.jsonl", home = TILEFOLD_SOURCE_DIR / suite;
  for (const cli::SuiteLayer& layer : cli::read_suite((std::filesystem::exists(home) ? home : suite).string())) {
    const Case given = case_of(layer);
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      const Case c = recast(given, given.dtype, layout);
      const std::string name = cat("edge_", layer.name, '_', name_of(layout));
      const Problem problem = make_problem(c.op, describe(c), c.options);
      const bool large = problem.least_bytes() > kLargeBytes || problem.flops() > kLargeFlops,
                 long_run = problem.flops() > kQuickFlops;
      const bool slow = large || (long_run && layout == Layout::channels_last);
      checks.push_back(convolution_check(slow ? Tier::slow : Tier::quick, name, c, device, {""}));
      checks.push_back({Tier::quick, name + "_bounds", 0, [=] { expect_within_limits(c, device); }});
      checks.push_back({Tier::quick, name + "_lengths", 0, [=] { expect_few_formats(c, device); }});
      if (!is_8_bit(c.dtype))
        checks.push_back(
            gradient_check(large || long_run ? Tier::slow : Tier::quick, name + "_gradients", c, device, {""}));
    }
  }
}

}  // namespace tilefold::testing
