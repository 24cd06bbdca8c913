// What planners ask of a Target's architecture, and of a number format on it.
#pragma once

#include "arch/gpu.hpp"
#include "cuda/device/formats.hpp"
#include "cuda/runtime/driver.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cuda {

/// Under TILEFOLD_ARCH, with the features and limits of the cap and the speed of the card.
const GpuArch& chip_of(const Target& target);

/// The entry that is named as in "sm_86", "sm_90a" or "86", or null.
const GpuArch* arch_named(std::string_view name);
/// For messages.
std::string arch_names();

/// What `card` offers under TILEFOLD_ARCH = `cap`. A later architecture counts if the card has all that the kernels use
/// of it, and else changes nothing.
Target capped_target(Target card, std::string_view cap);

/// Estimates count the chip's cycles.
inline double seconds_of(double cycles, const Target& target) { return cycles / chip_of(target).cycles_per_second; }

/// For reading each input and writing the output once.
inline double memory_cycles(const Problem& problem, const Target& target) {
  return problem.least_bytes() / chip_of(target).memory_bytes_per_cycle;
}

/// The rates of a copy through memory are an H100's. It takes this many times as long on this chip.
inline double memory_slowness(const Target& target) {
  return gpu_arch(90).memory_bytes_per_cycle / chip_of(target).memory_bytes_per_cycle;
}

/// The FLOPs for each byte, in 16 bits, above which a library that uses the chip's fastest products must be expected to
/// win. Infinite if the kernels here use those too.
double outrun_intensity(const Target& target);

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
