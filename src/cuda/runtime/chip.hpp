// What planners ask of a Target's architecture, and of a number format on it.
#pragma once

#include "arch/gpu.hpp"
#include "cuda/device/formats.hpp"
#include "cuda/runtime/driver.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cuda {

inline const GpuArch& chip_of(const Target& target) { return gpu_arch(target.compute_capability); }

/// Estimates count the chip's cycles.
inline double seconds_of(double cycles, const Target& target) { return cycles / chip_of(target).cycles_per_second; }

/// For reading each input and writing the output once.
inline double memory_cycles(const Problem& problem, const Target& target) {
  return problem.least_bytes() / chip_of(target).memory_bytes_per_cycle;
}

/// The columns of the table of formats that are for tensor cores.
struct TensorFormat {
  const char *ptx, *depth;
  int map_type;
  GpuFeature feature;
};

inline TensorFormat tensor_format(Type type) {
#define TILEFOLD_FORMAT(name, bytes, integer, one, infinity, ...) TensorFormat{__VA_ARGS__},
  return std::array{TILEFOLD_FORMATS(TILEFOLD_FORMAT)}[type];
#undef TILEFOLD_FORMAT
}

inline bool has_tensor_cores(const Target& target, Type type) {
  return chip_of(target).has(tensor_format(type).feature);
}

}  // namespace tilefold::cuda
