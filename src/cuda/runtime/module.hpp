// Programs loaded on a device, and the launching of their functions.
#pragma once

#include <array>
#include <atomic>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

struct Grid {
  int64_t blocks = 1;
  int threads = 128;
  int64_t shared_bytes = 0;
  int64_t blocks_y = 1;
};

/// A program on one device, for any of its contexts. Modules stay loaded, since a captured graph may refer to them, and
/// nothing tells when the last such graph is gone.
class Module {
 public:
  /// Finds it among those that the process has loaded, else on disk, else by compiling it.
  static const Module& of(const Program& program, int device);

  template <class... Arguments>
  void launch(Entry entry, const Grid& grid, const Context& context, const Arguments&... arguments) const {
    std::array<const void*, sizeof...(Arguments)> pointers{&arguments...};
    launch_with(entry, grid, context, pointers.data());
  }

 private:
  Module(const Program& program, const std::string& key, int device);
  Result load(const Program& program, const std::string& cubin);
  void launch_with(Entry entry, const Grid& grid, const Context& context, const void** arguments) const;

  int device_;
  std::array<Handle, kEntryNames.size()> kernels_{};
};

/// Finds a module at first use, so that later calls need not write out its program.
class LazyModule {
 public:
  LazyModule() = default;
  /// A copy looks again, since its owner's program may come to differ.
  LazyModule(const LazyModule& /*other*/) {}

  template <class MakeProgram>
  const Module& get(int device, MakeProgram make) const {
    if (module_ == nullptr) module_ = &Module::of(make(), device);
    return *module_;
  }

 private:
  mutable std::atomic<const Module*> module_ = nullptr;
};

/// A kernel of any interface that has `program` and `compile`, which launches that program's functions.
template <class Interface, class Task = Problem>
class Loaded : public Interface {
 public:
  Loaded(const Task& problem, const Target& target) : problem_(problem), target_(target) {}
  void compile() const override { module(); }

 protected:
  template <class... Arguments>
  void launch(Entry entry, const Grid& grid, const Context& context, const Arguments&... arguments) const {
    module().launch(entry, grid, context, arguments...);
  }

  [[nodiscard]] const Task& problem() const { return problem_; }
  [[nodiscard]] const Target& target() const { return target_; }

 private:
  const Module& module() const {  // NOLINT(modernize-use-nodiscard)
    return module_.get(problem_.device.index, [&] { return this->program(); });
  }

  Task problem_;
  Target target_;
  LazyModule module_;
};

using LoadedKernel = Loaded<DeviceKernel>;

}  // namespace tilefold::cuda
