// The run-time compiler, loaded when a kernel is not in the cache.
#pragma once

#include <string>

#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

/// Why NVRTC cannot be loaded now, or an empty string if it can.
std::string nvrtc_unavailable_reason();

/// As 100 * major + minor; 0 if it cannot be loaded.
int nvrtc_version();

/// What a compiler that has the `known` capabilities is to make of a program.
struct CodeTarget {
  std::vector<std::string> options;
  bool ptx = false;  ///< which the driver finishes
};
CodeTarget code_target(const Program& program, std::span<const int> known);

struct Compiled {
  std::string cubin;      ///< or PTX, for a GPU that is much newer than the compiler
  std::string log;        ///< with each function's registers and spills
  bool pipelined = true;  ///< false if it took the slower, careful form of the halo kernel
};

/// Needs no GPU, and may run on many threads at once.
Compiled compile(const Program& program);

}  // namespace tilefold::cuda
