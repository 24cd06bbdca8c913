// Each pass of CARAFE, by each algorithm, past every limit.
#include "large/large.hpp"

namespace tilefold::testing {
namespace {

struct CarafeCase {
  Tier tier;
  const char* name;
  Dims x;
  CarafeOptions options;
};

const std::vector<CarafeCase> kCases{
    {Tier::quick, "batch", {kLongAxis, 8, 1, 2}, {.kernel_size = 3}},
    {Tier::quick, "channels", {1, kLongAxis + 7, 2, 3}, {.kernel_size = 3}},
    {Tier::quick, "groups", {1, kLongAxis, 1, 2}, {.kernel_size = 3, .groups = kLongAxis}},
    {Tier::quick, "height", {1, 8, kLongAxis, 1}, {.kernel_size = 3}},
    {Tier::quick, "width", {1, 8, 1, kLongAxis}, {.kernel_size = 3, .logits = true}},
    // In float16, 2^31 elements are 2^32 bytes too.
    {Tier::slow, "output_past_2_31_elements", {1, 64, 3072, 3072}, {.kernel_size = 3}},
    {Tier::slow, "mask_past_2_31_elements", {1, 8, 4800, 4800}, {.kernel_size = 5}},
    {Tier::slow, "input_past_2_31_elements", {1, 256, 3072, 3072}, {.kernel_size = 3, .scale_factor = 1}}};

Check carafe_check(const CarafeCase& c, CarafePass pass, Layout layout, Device device) {
  const auto format = layout == Layout::channels_last ? MemoryFormat::channels_last : MemoryFormat::channels_first;
  const CarafeTensors tensors = describe_carafe({DType::float16, c.x, format, device}, c.options, format);
  const std::shared_ptr<const Job> job = carafe_job(pass, tensors, c.options);
  const std::vector<AlgorithmInfo> answers = job->explain();
  std::vector<std::string> algorithms;
  for (const AlgorithmInfo& info : answers) {
    // The slow last resort gets one layout on a GPU, and is the oracle itself on the CPU.
    const bool spared = &info == &answers.back() && (device.kind == DeviceKind::cpu || layout == Layout::channels_last);
    if (info.declined.empty() && (!spared || algorithms.empty())) algorithms.push_back(info.name);
  }
  return job_check(c.tier, cat("carafe_", c.name, '_', pass, '_', name_of(layout)), job, algorithms);
}

}  // namespace

void add_carafe(Checks& checks, Device device) {
  int turn = 0;
  for (const CarafeCase& c : kCases) {
    for (const CarafePass pass : {CarafePass::forward, CarafePass::input_gradient, CarafePass::mask_gradient}) {
      // Each pass meets both layouts, in turns.
      checks.push_back(carafe_check(c, pass, ++turn % 2 == 0 ? Layout::channels_first : Layout::channels_last, device));
    }
  }
}

}  // namespace tilefold::testing
