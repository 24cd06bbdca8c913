// Programs loaded on a device, and the launching of their functions.
#pragma once

#include <array>
#include <atomic>

#include "cuda/device.hpp"
#include "cuda/program.hpp"

namespace tilefold::cuda {

struct Grid {
  int64_t blocks = 1;
  int threads = 128;
  int64_t shared_bytes = 0;
  int64_t blocks_y = 1;
};

/// The base of the algorithms' kernels. It finds its program at first use: among those that the process has loaded,
/// else on disk, else by compiling it. Programs stay loaded, since a captured graph may refer to them.
class LoadedKernel : public DeviceKernel {
 public:
  using Functions = std::array<Handle, 5>;

  LoadedKernel(const Problem& problem, const Target& target) : problem_(problem), target_(target) {}
  void compile() const final;

 protected:
  template <class... Arguments>
  void launch(Entry entry, const Grid& grid, const Context& context, const Arguments&... arguments) const {
    std::array<const void*, sizeof...(Arguments)> pointers{&arguments...};
    launch_with(entry, grid, context, pointers.data());
  }

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Target& target() const { return target_; }

 private:
  void launch_with(Entry entry, const Grid& grid, const Context& context, const void** arguments) const;

  Problem problem_;
  Target target_;
  mutable std::atomic<const Functions*> functions_ = nullptr;
};

/// The two steps of a LoadedKernel, for operators that are no convolution.
Handle loaded_function(const Program& program, Entry entry, int device);
void launch_function(Handle function, int device, const Grid& grid, const Context& context, const void** arguments);

}  // namespace tilefold::cuda
