#include "operators/testbed.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <random>
#include <thread>

#include "core/element.hpp"
#include "core/integer.hpp"
#include "core/process.hpp"
#include "core/views.hpp"
#include "cuda/device.hpp"
#include "operators/backends.hpp"

namespace tilefold {
namespace {

// Elements in the random block: the largest prime below 2^20.
constexpr int64_t kPeriod = 1048573;
// What the sets of tensors cover together on a GPU: twice the largest L2 cache.
constexpr int64_t kColdBytes = int64_t{256} << 20;
// Bounds the size of a graph, and so the time to build it.
constexpr int64_t kMostLaunches = 512;
// A graph this long hides the gap between two replays.
constexpr double kLeastGraphSeconds = 1e-3;
// The reference's work for one layer, in multiplies, and the samples that it may buy. Each is a transfer from a GPU.
constexpr int64_t kReferenceMultiplies = 2'000'000, kFewestSamples = 256, kMostSamples = 4096, kMostGpuSamples = 1024;

using Bytes = std::vector<char>;

// The distance from one set's tensor to the next one's, which keeps the alignment of an allocation.
int64_t slot_bytes(const TensorDesc& tensor) { return round_up(byte_range(tensor).end, 1024); }

void check_fits(Device device, size_t bytes) {
  if (device.kind == DeviceKind::cuda || bytes <= physical_memory_bytes()) return;
  fail(ErrorCode::out_of_memory, "the layer needs ", bytes, " bytes, but this machine has ", physical_memory_bytes());
}

void repeat_into(Device device, Buffer buffer, const Bytes& block) {
  auto* data = static_cast<char*>(buffer.data);
  copy_memory(device, data, block.data(), std::min(block.size(), buffer.bytes));
  for (size_t done = block.size(); done < buffer.bytes; done *= 2) {
    copy_memory(device, data + done, data, std::min(done, buffer.bytes - done));
  }
}

// All ones is NaN in every floating-point type.
void poison(Device device, Buffer buffer) {
  repeat_into(device, buffer, Bytes(std::min<size_t>(buffer.bytes, kPeriod + 3), '\xff'));
}

// Allocates `sets` copies of the tensor and fills them from [-scale, scale]. Returns the block that they repeat.
Bytes randomise(ConstTensorView& tensor, Memory& memory, int64_t sets, uint64_t seed, double scale) {
  const int64_t bytes = slot_bytes(tensor) * sets, size = static_cast<int64_t>(element_bytes(tensor.dtype));
  const int64_t count = std::min(kPeriod, bytes / size);
  Bytes block(count * size);
  std::linear_congruential_engine<uint64_t, 6364136223846793005U, 1442695040888963407U, 0> random(seed);
  for (int64_t i = 0; i < count; ++i) {
    store_element(tensor.dtype, block.data(), i, static_cast<int32_t>(random() >> 32) * 0x1p-31 * scale);
  }
  memory = Memory(tensor.device, bytes);
  repeat_into(tensor.device, memory.buffer(), block);
  tensor.data = memory.data();
  return block;
}

double time_on_cpu(const std::function<void()>& call, double budget_seconds) {
  constexpr size_t kMostRuns = 100'000;
  std::vector<double> times;
  double total = 0;
  do {
    const auto start = std::chrono::steady_clock::now();
    call();
    times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    total += times.back();
  } while (times.size() < kMostRuns && total < (times.size() < 3 ? 3 : 1) * budget_seconds);
  std::sort(times.begin(), times.end());
  return times[(times.size() - 1) / 2];
}

using Launch = std::function<void(int64_t set, const Context& context)>;

double time_on_gpu(int index, const Launch& launch, int64_t sets, double budget_seconds) {
  const auto per_launch = [&](int64_t launches, int replays) {
    const auto enqueue = [&](cuda::Handle stream) {
      for (int64_t i = 0; i < launches; ++i) launch(i % sets, {.stream = stream});
    };
    return cuda::time_graph(index, enqueue, replays) / static_cast<double>(launches);
  };
  const double rough = std::max(per_launch(1, 1), 1e-6);
  // Where a few rounds of the sets would outlast the budget many times, the kernel is too slow for the cache to matter.
  if (rough * static_cast<double>(sets) > 2 * budget_seconds && rough > kLeastGraphSeconds) return rough;
  const int64_t wanted = std::max(sets, std::min(static_cast<int64_t>(kLeastGraphSeconds / rough) + 1, kMostLaunches));
  const int64_t launches = round_up(wanted, sets);
  const double replays = budget_seconds / (rough * static_cast<double>(launches));
  return per_launch(launches, static_cast<int>(std::clamp(replays, 3.0, 1000.0)));
}

}  // namespace

std::vector<Plan> usable_plans(const Workload& workload, const Context& context) {
  ConvOptions options = workload.options;
  options.algorithm.clear();
  const Request request = make_request(workload.op, workload.tensors, options, context);
  std::vector<Plan> plans;
  for (const Algorithm& algorithm : algorithms_for(request.problem.device.kind)) {
    if ((algorithm.name == reference::kName && !plans.empty()) || !ask(algorithm, request).kernel) continue;
    options.algorithm = algorithm.name;
    plans.emplace_back(workload.op, workload.tensors, options, context);
  }
  // Throws, with each algorithm's reason.
  if (plans.empty()) plans.emplace_back(workload.op, workload.tensors, options, context);
  return plans;
}

void compile_together(std::span<const Plan> plans) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < plans.size(); i = next++) {
      try {
        plans[i].compile();
      } catch (const std::exception&) {
        continue;
      }
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t i = 1; i < std::min<size_t>(std::thread::hardware_concurrency(), plans.size()); ++i) {
    helpers.emplace_back(work);
  }
  work();
}

Testbed::Testbed(const Workload& workload, const Context& context)
    : tensors_(workload.tensors),
      problem_(make_problem(workload.op, workload.tensors, workload.options)),
      context_{.executor = context.executor} {
  auto& [x, w, y, bias, residual] = tensors_;
  require(problem_.batch > 0, "x has shape ", x.shape, ", but an empty batch cannot be timed");
  const bool on_gpu = problem_.device.kind == DeviceKind::cuda;
  const int64_t set_bytes = slot_bytes(x) + slot_bytes(y) + (residual ? slot_bytes(*residual) : 0);
  if (on_gpu) sets_ = std::min(ceil_div(kColdBytes, set_bytes), kMostLaunches);
  held_bytes_ = set_bytes * sets_ + slot_bytes(w);
  check_fits(problem_.device, held_bytes_);

  // The weights' scale gives sums of about unit size, in which a missing bias shows.
  const double terms = std::ceil(problem_.flops() / 2 / static_cast<double>(y.elements()));
  const Bytes x_block = randomise(x, x_, sets_, 1, 2), w_block = randomise(w, w_, 1, 2, 2 / std::sqrt(terms));
  const Bytes bias_block = bias ? randomise(*bias, bias_, 1, 3, 1) : Bytes();
  const Bytes residual_block = residual ? randomise(*residual, residual_, sets_, 4, 1) : Bytes();
  y_ = Memory(problem_.device, slot_bytes(y) * sets_);
  y.data = y_.data();
  samples_ = reference::draw_samples(
      problem_, {x_block.data(), w_block.data(), bias_block.data(), residual_block.data(), kPeriod},
      std::clamp(kReferenceMultiplies / static_cast<int64_t>(terms), kFewestSamples,
                 on_gpu ? kMostGpuSamples : kMostSamples));
}

ConvTensors Testbed::tensors_of_set(int64_t set) const {
  ConvTensors tensors = tensors_;
  tensors.x.data = static_cast<char*>(x_.data()) + set * slot_bytes(tensors.x);
  tensors.y.data = static_cast<char*>(y_.data()) + set * slot_bytes(tensors.y);
  if (auto& residual = tensors.residual) {
    residual->data = static_cast<char*>(residual_.data()) + set * slot_bytes(*residual);
  }
  return tensors;
}

reference::Deviation Testbed::deviation() const {
  const size_t size = element_bytes(problem_.y.dtype);
  return reference::compare(samples_, [&](int64_t offset) {
    alignas(double) std::array<char, sizeof(double)> element{};
    copy_memory(problem_.device, element.data(), static_cast<char*>(y_.data()) + offset * size, size);
    return load_element(problem_.y.dtype, element.data(), 0);
  });
}

Measurement Testbed::measure(const Plan& plan, double budget_seconds) const {
  const Step pack = [&](const ConvTensors& tensors, Buffer packed, Buffer, const Context& context) {
    plan.pack(tensors, packed, context);
  };
  const Step run = [&](const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context) {
    plan.run(tensors, packed, workspace, context);
  };
  return measure_steps(plan.info().packed_bytes, plan.info().workspace_bytes, pack, run, budget_seconds);
}

Measurement Testbed::measure(const Kernel& kernel, double budget_seconds) const {
  const Step pack = [&](const ConvTensors& tensors, Buffer packed, Buffer, const Context& context) {
    kernel.pack(
        {tensors.w.data, tensors.bias ? tensors.bias->data : nullptr, packed.data, complete(context, problem_.device)});
  };
  const Step run = [&](const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context) {
    kernel.run({tensors.x.data, packed.data, tensors.residual ? tensors.residual->data : nullptr, tensors.y.data,
                workspace.data, complete(context, problem_.device)});
  };
  const Kernel::Needs needs = kernel.needs();
  return measure_steps(needs.packed_bytes, needs.workspace_bytes, pack, run, budget_seconds);
}

Measurement Testbed::measure_steps(size_t packed_bytes, size_t workspace_bytes, const Step& pack_step,
                                   const Step& run_step, double budget_seconds) const {
  const Device device = problem_.device;
  check_fits(device, held_bytes_ + packed_bytes + workspace_bytes);
  const Memory packed(device, packed_bytes), workspace(device, workspace_bytes);
  poison(device, packed.buffer());
  poison(device, workspace.buffer());
  poison(device, {y_.data(), static_cast<size_t>(slot_bytes(tensors_.y))});
  const Launch pack = [&](int64_t, const Context& context) { pack_step(tensors_, packed.buffer(), {}, context); };
  const Launch run = [&](int64_t set, const Context& context) {
    run_step(tensors_of_set(set), packed.buffer(), workspace.buffer(), context);
  };
  // On CUDA these go on the default stream, as do the copies before and after them.
  pack(0, context_);
  run(0, context_);
  Measurement result{deviation()};
  if (!result.deviation.within(problem_.precision)) {
    fail(ErrorCode::unsupported, "wrong result: the error is ", result.deviation.norm, " (worst element ",
         result.deviation.worst, "), but the bound is ", reference::error_bound(problem_.precision));
  }

  const auto time = [&](const Launch& launch, int64_t sets, double seconds) {
    if (device.kind == DeviceKind::cuda) return time_on_gpu(device.index, launch, sets, seconds);
    return time_on_cpu([&] { launch(0, context_); }, seconds);
  };
  result.seconds = time(run, sets_, budget_seconds);
  result.pack_seconds = time(pack, 1, budget_seconds / 20);
  return result;
}

}  // namespace tilefold
