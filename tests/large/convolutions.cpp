// Every forward algorithm past every limit.
#include <set>

#include "core/quantization.hpp"
#include "cuda/runtime/chip.hpp"
#include "dispatch/backends.hpp"
#include "large/large.hpp"

namespace tilefold::testing {
namespace {

// The algorithms that should take some layer of the family. The CPU's reference would need minutes for a slow one.
std::set<std::string> expected_algorithms(const Family& family, Device device) {
  std::set<std::string> names;
  for (const Algorithm& algorithm : algorithms_for(device.kind)) {
    if (family.tier == Tier::slow && algorithm.name == reference::kName) continue;
    // These decline the families' thin or small layers, and have checks of their own below.
    if (algorithm.name == kFp8Algorithm || algorithm.name == "banded:mma") continue;
    for (const auto& [dtype, layout] : family.forms) {
      if (algorithm.numbers != (is_8_bit(dtype) ? Numbers::floats : Numbers::quantized)) names.insert(algorithm.name);
    }
  }
  return names;
}

void add_family(Checks& checks, const Family& family, Device device) {
  const bool on_gpu = device.kind == DeviceKind::cuda;
  std::set<std::string> waiting = expected_algorithms(family, device);
  const std::set<std::string> expected = waiting;
  auto forms = family.forms;
  if (waiting.contains("direct:bf16")) forms.emplace_back(DType::bfloat16, forms[0].second);
  for (const auto& [dtype, layout] : forms) {
    for (const auto& [kind, layer] : family.layers) {
      Case c = recast(layer, dtype, layout);
      if (on_gpu && dtype == DType::float32) c.options.precision = Precision::tf32;
      const std::string chosen = Plan(c.op, describe(c, device), c.options).info().name;
      // A GPU's kernels differ by layer and layout, and it has the time for all but its slowest.
      std::vector<std::string> algorithms;
      for (const AlgorithmInfo& info : explain(c.op, describe(c, device), c.options)) {
        // These have their turn under TILEFOLD_ISA or TILEFOLD_ARCH.
        if (info.declined.starts_with("is for instruction sets") || info.declined.find("wgmma") != std::string::npos)
          waiting.erase(info.name);
        if (on_gpu && !cuda::has_tensor_cores(target_for(device), cuda::kTFloat32) && dtype == DType::float32 &&
            info.name.ends_with(":mma"))
          waiting.erase(info.name);
        if (!info.declined.empty() || !expected.contains(info.name)) continue;
        const bool cheap = on_gpu ? !find_algorithm(algorithms_for(device.kind), info.name, device).last_resort
                                  : family.tier == Tier::quick && info.name == chosen;
        const bool wasteful = !on_gpu && kind == "depthwise" && !info.name.starts_with("depthwise");
        if (cheap || (!wasteful && waiting.contains(info.name))) algorithms.push_back(info.name);
      }
      for (const std::string& name : algorithms) waiting.erase(name);
      if (algorithms.empty()) continue;
      checks.push_back(convolution_check(family.tier, cat(family.name, '_', kind, '_', dtype, '_', name_of(layout)), c,
                                         device, algorithms));
    }
  }
  checks.push_back({Tier::quick, family.name + "_has_a_layer_for_every_algorithm", 0,
                    [waiting] { EXPECT_EQ(waiting, std::set<std::string>()); }});
}

}  // namespace

Check job_check(Tier tier, std::string name, const std::shared_ptr<const Job>& job,
                const std::vector<std::string>& algorithms) {
  Check check{tier, std::move(name), 0, {}};
  std::vector<Entrant> entrants;
  for (const std::string& algorithm : algorithms) {
    const Entrant& entrant = entrants.emplace_back(job->enter(algorithm));
    check.bytes = std::max(check.bytes, entrant.info.packed_bytes + entrant.info.workspace_bytes);
    check.compiles.push_back(entrant.compile);
  }
  const Scene scene = job->scene();
  for (const std::optional<Slot>& slot : scene.slots) check.bytes += slot ? bytes_of(slot->desc) : 0;
  check.run = [=] {
    const Testbed testbed(scene);
    for (const Entrant& entrant : entrants)
      EXPECT_NO_THROW(static_cast<void>(testbed.measure(entrant, 0)))
          << entrant.info.name << ": " << entrant.info.detail;
  };
  return check;
}

Check convolution_check(Tier tier, std::string name, const Case& c, Device device,
                        const std::vector<std::string>& algorithms) {
  return job_check(tier, std::move(name), forward_job({c.op, describe(c, device), c.options}), algorithms);
}

void add_convolutions(Checks& checks, Device device) {
  for (const Family& family : families(device)) add_family(checks, family, device);
  if (device.kind != DeviceKind::cuda) return;
  for (const auto& [tier, name, x] : {std::tuple{Tier::quick, "width", Dims{1, 128, 3, kLongAxis}},
                                      {Tier::slow, "past_2_32_elements", Dims{1, 128, 6144, 6144}}}) {
    const Case c{.x = x,
                 .w = {128, 128, 3, 3},
                 .options = {.padding = {1}, .precision = Precision::fp8},
                 .dtype = DType::float16};
    if (cuda::has_tensor_cores(target_for(device), cuda::kFloat8))
      checks.push_back(convolution_check(tier, cat(name, "_fp8"), c, device, {kFp8Algorithm}));
    const Case depthwise{
        .x = x, .w = {128, 1, 7, 7}, .options = {.padding = {3}, .groups = 128}, .dtype = DType::float16};
    checks.push_back(convolution_check(tier, cat(name, "_banded"), depthwise, device, {"banded:mma"}));
  }
}

}  // namespace tilefold::testing
