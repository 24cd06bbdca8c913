#include "cuda/runtime/device.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/process.hpp"
#include "cuda/runtime/chip.hpp"

namespace tilefold::cuda {
namespace {

constexpr int kOldestCapability = kGpuArchs.front().capability;
// Scratch memory that the pool keeps between calls, so that a usual call never reaches the driver's allocator.
constexpr uint64_t kPoolKeepsBytes = uint64_t{128} << 20;

// As std::call_once, which on MinGW never returns once a call has thrown, and which Clang cannot link there.
class Once {
 public:
  template <class Work>
  void call(Work work) {
    if (done_) return;
    const std::lock_guard lock(mutex_);
    if (!done_) work();
    done_ = true;
  }

 private:
  std::atomic<bool> done_ = false;
  std::mutex mutex_;
};

struct DeviceSlot {
  Once opened, pooled;
  DeviceInfo info;
  Handle pool = nullptr;
};

std::vector<DeviceInfo>& imagined() {
  static auto& devices = *new std::vector<DeviceInfo>;
  return devices;
}

DeviceSlot& slot(int index) {
  static std::vector<DeviceSlot>& slots = *[] {
    int count = 0;
    check(driver().device_count(&count), "count the devices");
    return new std::vector<DeviceSlot>(count);
  }();
  if (index < 0 || index >= std::ssize(slots)) {
    fail(ErrorCode::device, "the device is cuda:", index, ", but this process sees ", slots.size(), " CUDA devices");
  }
  return slots[index];
}

DeviceInfo open(int index) {
  int device = 0;
  check(driver().device_get(&device, index), "find the device");
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver().device_attribute(&value, which, device), "query the device");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), name.size() - 1, device), "name the device");
  DeviceInfo info{name.data(),
                  {attribute(kAttributeMultiprocessors), attribute(kAttributeMajor) * 10 + attribute(kAttributeMinor),
                   attribute(kAttributeSharedOptIn)},
                  nullptr,
                  device};
  if (info.target.compute_capability < kOldestCapability) {
    fail(ErrorCode::device, "cuda:", index, " (", info.name, ") is sm_", info.target.compute_capability,
         ", but tilefold needs sm_", kOldestCapability, " or later");
  }
  info.target = capped_target(info.target, environment("TILEFOLD_ARCH"));
  // Tuning goes by the name.
  if (info.target.card_capability != 0) info.name += cat(" as sm_", info.target.compute_capability);
  const OutsideCapture outside;
  check(driver().primary_context(&info.context, device), "open the device's primary context");
  return info;
}

// Failure to free is left unreported: it means that the context is already broken, or that the process is ending.
template <class Free>
void free_quietly(int index, Free free) noexcept {
  try {
    const DeviceScope scope(index);
    free();
  } catch (const Error&) {
    return;
  }
}

using Owned = std::unique_ptr<void, Result (*)(Handle)>;

Owned make_event() {
  Handle event = nullptr;
  check(driver().create_event(&event, 0), "create an event");
  return {event, driver().destroy_event};
}

Owned capture(const Stream& stream, const std::function<void(Handle)>& enqueue) {
  check(driver().begin_capture(stream.handle(), kCaptureThreadLocal), "begin a capture");
  Handle graph = nullptr, executable = nullptr;
  try {
    enqueue(stream.handle());
  } catch (...) {
    if (driver().end_capture(stream.handle(), &graph) == 0) driver().destroy_graph(graph);
    throw;
  }
  check(driver().end_capture(stream.handle(), &graph), "end a capture");
  const Owned owner(graph, driver().destroy_graph);
  check(driver().instantiate_graph(&executable, graph, 0), "instantiate a graph");
  return {executable, driver().destroy_executable};
}

}  // namespace

void imagine_devices(std::span<const Target> targets) {
  for (const Target& target : targets) imagined().push_back({arch_of(target), target, nullptr});
}

const DeviceInfo& device_info(int index) {
  if (!imagined().empty()) return imagined().at(index);
  DeviceSlot& device = slot(index);
  device.opened.call([&] { device.info = open(index); });
  return device.info;
}

DeviceScope::DeviceScope(int index) {
  const DeviceInfo& info = device_info(index);
  Handle current = nullptr;
  int device = 0;
  check(driver().current_context(&current), "read the current context");
  if (current == info.context) return;
  if (current != nullptr && driver().context_device(&device) == 0 && device == info.handle) return;
  check(driver().push_context(info.context), "switch to the device");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  Handle popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

Stream::Stream(int index) {
  const DeviceScope scope(index);
  check(driver().create_stream(&handle_, kStreamNonBlocking), "create a stream");
}

void Stream::wait() const {
  const OutsideCapture outside;
  check(driver().synchronize_stream(handle_), "finish the work on a stream");
}

void* allocate(int index, size_t bytes) {
  const DeviceScope scope(index);
  const OutsideCapture outside;
  void* data = nullptr;
  check(driver().allocate(&data, bytes), cat("allocate ", bytes, " bytes").c_str());
  return data;
}

void release(int index, void* data) noexcept {
  free_quietly(index, [&] {
    const OutsideCapture outside;
    driver().free(data);
  });
}

void* allocate_on_stream(int index, size_t bytes, Handle stream) {
  const DeviceScope scope(index);
  DeviceSlot& device = slot(index);
  device.pooled.call([&] {
    const OutsideCapture outside;
    const PoolProperties properties{.device = index};
    uint64_t keep = kPoolKeepsBytes;
    check(driver().create_pool(&device.pool, &properties), "create a memory pool");
    check(driver().set_pool_attribute(device.pool, kPoolReleaseThreshold, &keep), "size a memory pool");
  });
  void* data = nullptr;
  const Result result = driver().allocate_async(&data, bytes, device.pool, stream);
  if (result != 0) check(result, cat("allocate ", bytes, " bytes of scratch memory").c_str());
  return data;
}

void release_on_stream(int index, void* data, Handle stream) noexcept {
  free_quietly(index, [&] { driver().free_async(data, stream); });
}

bool is_capturing(int index, Handle stream) {
  const DeviceScope scope(index);
  int capturing = 0;
  check(driver().is_capturing(stream, &capturing), "query the stream");
  return capturing != 0;
}

void wait(int index, Handle stream) {
  const DeviceScope scope(index);
  const OutsideCapture outside;
  check(driver().synchronize_stream(stream), "wait for the stream");
}

void wait_quietly(int index) noexcept {
  free_quietly(index, [&] {
    // The caller's context may be another, such as a green one, whose wait leaves out the primary one's streams.
    Handle popped = nullptr;
    driver().synchronize_context();
    if (driver().push_context(device_info(index).context) != 0) return;
    driver().synchronize_context();
    driver().pop_context(&popped);
  });
}

void zero(int index, void* data, size_t bytes, Handle stream) {
  const DeviceScope scope(index);
  const OutsideCapture outside;
  check(driver().fill_async(data, 0, bytes, stream), "clear memory");
}

void copy_and_wait(int index, void* to, const void* from, size_t bytes, Handle stream) {
  const DeviceScope scope(index);
  require(!is_capturing(index, stream),
          "stream is being captured, but a layer's weights must be copied before a capture begins");
  check(driver().copy_async(to, from, bytes, stream), "copy memory");
  check(driver().synchronize_stream(stream), "finish a copy");
}

double time_graph(int index, const std::function<void(Handle stream)>& enqueue, int replays) {
  const DeviceScope scope(index);
  const Stream stream(index);
  const Owned graph = capture(stream, enqueue);
  // Replays are queued back to back, so that the host's launch time stays out of the figures.
  std::vector<Owned> marks;
  for (int i = 0; i <= replays; ++i) marks.push_back(make_event());
  for (const Owned& mark : marks) {
    check(driver().launch_graph(graph.get(), stream.handle()), "launch a graph");
    check(driver().record_event(mark.get(), stream.handle()), "record an event");
  }
  stream.wait();
  std::vector<float> milliseconds(replays);
  for (int i = 0; i < replays; ++i) {
    check(driver().elapsed_milliseconds(&milliseconds[i], marks[i].get(), marks[i + 1].get()), "read an event");
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  return milliseconds[replays / 2] * 1e-3;
}

}  // namespace tilefold::cuda
