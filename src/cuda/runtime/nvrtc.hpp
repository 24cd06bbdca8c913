// The run-time compiler, loaded when a kernel is not in the cache.
#pragma once

#include <string>

#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

/// Why NVRTC cannot be loaded now, or an empty string if it can.
std::string nvrtc_unavailable_reason();

struct Compiled {
  std::string cubin;
  std::string log;        ///< with each function's registers and spills
  bool pipelined = true;  ///< false if it took the slower, careful form of the halo kernel
};

/// Needs no GPU, and may run on many threads at once.
Compiled compile(const Program& program);

}  // namespace tilefold::cuda
