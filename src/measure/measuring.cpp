#include "measure/measuring.hpp"

#include <algorithm>
#include <chrono>
#include <random>

#include "core/element.hpp"
#include "core/integer.hpp"
#include "core/process.hpp"
#include "core/quantization.hpp"
#include "core/views.hpp"
#include "cuda/runtime/device.hpp"

namespace tilefold::measuring {
namespace {

// A graph this long hides the gap between two replays.
constexpr double kLeastGraphSeconds = 1e-3;

void repeat_into(Device device, Buffer buffer, const Bytes& block) {
  auto* data = static_cast<char*>(buffer.data);
  copy_memory(device, data, block.data(), std::min(block.size(), buffer.bytes));
  for (size_t done = block.size(); done < buffer.bytes; done *= 2) {
    copy_memory(device, data + done, data, std::min(done, buffer.bytes - done));
  }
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

int64_t slot_bytes(const TensorDesc& tensor) { return round_up(byte_range(tensor).end, 1024); }

void check_fits(Device device, size_t bytes) {
  if (device.kind == DeviceKind::cuda || bytes <= physical_memory_bytes()) return;
  fail(ErrorCode::out_of_memory, "the layer needs ", bytes, " bytes, but this machine has ", physical_memory_bytes());
}

void poison(Device device, Buffer buffer) {
  repeat_into(device, buffer, Bytes(std::min<size_t>(buffer.bytes, kPeriod + 3), '\xff'));
}

Bytes randomise(ConstTensorView& tensor, Memory& memory, int64_t sets, uint64_t seed, double scale, double centre) {
  const int64_t bytes = slot_bytes(tensor) * sets, size = static_cast<int64_t>(element_bytes(tensor.dtype));
  const int64_t count = std::min(kPeriod, bytes / size);
  Bytes block(count * size);
  std::linear_congruential_engine<uint64_t, 6364136223846793005U, 1442695040888963407U, 0> random(seed);
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = static_cast<int32_t>(random() >> 32);
    store_element(
        tensor.dtype, block.data(), i,
        is_8_bit(tensor.dtype) ? lowest_of(tensor.dtype) + 128 + (bits >> 24) : centre + bits * 0x1p-31 * scale);
  }
  memory = Memory(tensor.device, bytes);
  repeat_into(tensor.device, memory.buffer(), block);
  tensor.data = memory.data();
  return block;
}

double fetch_element(const ConstTensorView& tensor, int64_t offset) {
  const size_t size = element_bytes(tensor.dtype);
  alignas(double) std::array<char, sizeof(double)> element{};
  copy_memory(tensor.device, element.data(), static_cast<const char*>(tensor.data) + offset * size, size);
  return load_element(tensor.dtype, element.data(), 0);
}

double time_launches(Device device, const Launch& launch, int64_t sets, const Context& context, double budget_seconds) {
  if (device.kind == DeviceKind::cuda) return time_on_gpu(device.index, launch, sets, budget_seconds);
  return time_on_cpu([&] { launch(0, context); }, budget_seconds);
}

}  // namespace tilefold::measuring
