// A GPU: its properties, its contexts, its streams and its memory.
#pragma once

#include <functional>
#include <string>

#include "cuda/runtime/driver.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cuda {

struct DeviceInfo {
  std::string name;
  Target target;
  Handle context;  ///< the primary one, which the CUDA runtime and so PyTorch use too
  int handle = 0;  ///< the driver's
};

/// The architecture and the number of multiprocessors, as `tilefold compile --arch` takes them.
inline std::string arch_of(const Target& target) { return cat("sm_", target.compute_capability, ':', target.workers); }

/// Throws if there is no such device, or it is older than sm_75.
const DeviceInfo& device_info(int index);

/// For compiling ahead of time, before any other use of CUDA: from now on cuda:i is `targets[i]`, which has no
/// context. Plans can be made for it, and compiling one only fills the cache on disk.
void imagine_devices(std::span<const Target> targets);

/// Keeps the caller's current context if it is on this device, as a green one may be: a null stream means that
/// context's own. Otherwise makes the device's primary context current, and afterwards restores the caller's.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

/// Lets this thread allocate, load modules and wait for its own streams while the caller captures a graph.
class OutsideCapture {
 public:
  OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  ~OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  int mode_ = kCaptureRelaxed;
};

/// A stream that does not wait for the default one.
class Stream {
 public:
  explicit Stream(int index);
  ~Stream() { driver().destroy_stream(handle_); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  [[nodiscard]] Handle handle() const { return handle_; }
  void wait() const;

 private:
  Handle handle_ = nullptr;
};

/// Memory that lasts until `release`, which waits for the device.
void* allocate(int index, size_t bytes);
void release(int index, void* data) noexcept;

/// Memory that is valid in stream order only. Neither call waits, and both can be captured.
void* allocate_on_stream(int index, size_t bytes, Handle stream);
void release_on_stream(int index, void* data, Handle stream) noexcept;

bool is_capturing(int index, Handle stream);
void wait(int index, Handle stream);
/// Waits for all of the device's work, and reports no failure.
void wait_quietly(int index) noexcept;

/// Clears memory in stream order.
void zero(int index, void* data, size_t bytes, Handle stream);

/// Copies in stream order between host or device addresses, and waits for it.
void copy_and_wait(int index, void* to, const void* from, size_t bytes, Handle stream = nullptr);

/// Captures what `enqueue` puts on the stream it is given in a graph, and gives the median seconds of its replays.
double time_graph(int index, const std::function<void(Handle stream)>& enqueue, int replays);

}  // namespace tilefold::cuda
