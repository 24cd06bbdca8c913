#include "cuda/runtime/module.hpp"

#include <map>
#include <mutex>
#include <optional>

#include "core/process.hpp"
#include "cuda/runtime/kernel_cache.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace tilefold::cuda {
namespace {

// Graphs can hold an overlapped launch from CUDA 12.3 on.
constexpr int kOverlapDriver = 12030, kOverlapCapability = 90;

void fill_cache(const KernelCache& cache, const Program& program, const std::string& key) {
  require(cache.find(key) || cache.store(key, compile(program).cubin), "the cache folder ", cache_directory(),
          " cannot be written");
}

}  // namespace

Module::Module(const Program& program, const std::string& key, int device) : device_(device) {
  const KernelCache cache(cache_directory());
  if (device_info(device).context == nullptr) {
    fill_cache(cache, program, key);
    return;
  }
  const DeviceScope scope(device);
  const OutsideCapture outside;
  Handle module = nullptr;
  // A sound file may still come from a compiler that is newer than this driver.
  const std::optional<std::string> cached = cache.find(key);
  if (!cached || driver().load_module(&module, cached->data()) != 0) {
    if (const std::string reason = nvrtc_unavailable_reason(); !reason.empty()) {
      fail(ErrorCode::device, "this layer's kernel ", cached ? "is too new for the driver" : "is not", " in the cache ",
           cache_directory(), ", which `tilefold compile --arch ", arch_of(device_info(device).target), "` fills, and ",
           reason);
    }
    const std::string cubin = compile(program).cubin;
    check(driver().load_module(&module, cubin.data()), "load a compiled kernel");
    cache.store(key, cubin);
  }
  for (const Entry entry : program.entries) {
    const auto index = static_cast<size_t>(entry);
    check(driver().get_function(&functions_[index], module, (program.prefix() + kEntryNames[index]).c_str()),
          "find a kernel");
  }
  check(driver().set_function_attribute(functions_[static_cast<size_t>(Entry::run)], kFunctionMaxDynamicShared,
                                        device_info(device).target.shared_bytes),
        "give a kernel its shared memory");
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
      device_info(device_).target.compute_capability >= kOverlapCapability && driver_version() >= kOverlapDriver;
  const LaunchConfig config{{static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.blocks_y), 1},
                            {static_cast<unsigned>(grid.threads), 1, 1},
                            static_cast<unsigned>(grid.shared_bytes),
                            context.stream,
                            &overlap,
                            overlaps ? 1U : 0U};
  check(driver().launch(&config, functions_[static_cast<size_t>(entry)], const_cast<void**>(arguments), nullptr),
        "launch a kernel");
}

}  // namespace tilefold::cuda
