#include "cuda/runtime/module.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "core/process.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/kernel_cache.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace tilefold::cuda {
namespace {

// Graphs can hold an overlapped launch from CUDA 12.3 on.
constexpr int kOverlapDriver = 12030;

void fill_cache(const KernelCache& cache, const Program& program, const std::string& key) {
  require(cache.find(key) || cache.store(key, compile(program).cubin), "the cache folder ",
          in_quotes(cache_directory()), " cannot be written");
}

}  // namespace

Module::Module(const Program& program, const std::string& key, int device) : device_(device) {
  const KernelCache cache(cache_directory(), nvrtc_version());
  if (device_info(device).context == nullptr) {
    fill_cache(cache, program, key);
    return;
  }
  const DeviceScope scope(device);
  const OutsideCapture outside;
  // Another compiler's kernel serves only where this one's could not be made or kept, as in a folder that is shipped.
  std::vector<std::string> cached;
  if (std::optional<std::string> own = cache.find(key)) {
    cached.push_back(std::move(*own));
  } else if (cached = cache.find_from_others(key); !cached.empty() && nvrtc_version() != 0 && cache.can_store()) {
    cached.clear();
  }
  // A sound file may still come from a compiler that is newer than this driver.
  if (std::ranges::none_of(cached, [&](const std::string& cubin) { return load(program, cubin) == 0; })) {
    if (const std::string reason = nvrtc_unavailable_reason(); !reason.empty()) {
      fail(ErrorCode::device, "this layer's kernel ", cached.empty() ? "is not" : "is too new for the driver",
           " in the cache ", in_quotes(cache_directory()), ", which `tilefold compile --arch ",
           arch_of(device_info(device).target), "` fills, and ", reason);
    }
    const std::string cubin = compile(program).cubin;
    check(load(program, cubin), "load a compiled kernel");
    cache.store(key, cubin);
    cache.evict();
  }
  const DeviceInfo& info = device_info(device);
  Handle run = kernels_[static_cast<size_t>(Entry::run)];
  int declared_bytes = 0;
  check(driver().kernel_attribute(&declared_bytes, kFunctionStaticShared, run, info.handle), "query a kernel");
  check(driver().set_kernel_attribute(kFunctionMaxDynamicShared, info.target.shared_bytes - declared_bytes, run,
                                      info.handle),
        "give a kernel its shared memory");
}

// A library's kernels belong to no context, and run in that of their stream. The driver would put off loading each
// until its first launch, so it is asked for them in the current one.
Result Module::load(const Program& program, const std::string& cubin) {
  Handle library = nullptr, function = nullptr;
  Result result = driver().load_library(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result != 0) return result;
  for (const Entry entry : program.entries) {
    const auto index = static_cast<size_t>(entry);
    if (result == 0)
      result = driver().get_kernel(&kernels_[index], library, (program.prefix() + kEntryNames[index]).c_str());
    if (result == 0) result = driver().get_function(&function, kernels_[index]);
  }
  if (result != 0) driver().unload_library(library);
  return result;
}

// Threads that want one program wait for the first; different programs compile side by side.
const Module& Module::of(const Program& program, int device) {
  struct Slot {
    std::mutex loading;
    std::optional<Module> module;
  };
  static auto& all = *new std::map<std::pair<int, std::string>, Slot>;
  check_not_forked();  // a thread of the parent may have held `loading`
  const std::string key = key_of(program);
  std::unique_lock table(brief_lock());
  Slot& slot = all[{device, key}];
  table.unlock();
  const std::lock_guard lock(slot.loading);
  if (!slot.module) slot.module = Module(program, key, device);
  return *slot.module;
}

void Module::launch_with(Entry entry, const Grid& grid, const Context& context, const void** arguments) const {
  const DeviceScope scope(device_);
  // The kernel may start before the one ahead of it has ended: see follow_previous_kernel().
  LaunchAttribute overlap{kLaunchProgrammaticSerialization, 0, {1}};
  const bool overlaps =
      chip_of(device_info(device_).target).has(kOverlappedLaunch) && driver_version() >= kOverlapDriver;
  const LaunchConfig config{{static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.blocks_y), 1},
                            {static_cast<unsigned>(grid.threads), 1, 1},
                            static_cast<unsigned>(grid.shared_bytes),
                            context.stream,
                            &overlap,
                            overlaps ? 1U : 0U};
  check(driver().launch(&config, kernels_[static_cast<size_t>(entry)], const_cast<void**>(arguments), nullptr),
        "launch a kernel");
}

}  // namespace tilefold::cuda
