// CARAFE on CUDA: the host's side of carafe.cu and carafe_general.cu.
#pragma once

#include "cuda/runtime/program.hpp"
#include "plan/carafe.hpp"

namespace tilefold::cuda {

/// The choices of the tiled kernel.
struct CarafeVariant {
  bool tensor_cores = false;
  int64_t tile_h = 8, tile_w = 8;  ///< source pixels, in patches of 2 x 4
  int64_t units = 8;               ///< 16-byte units of channels in a chunk: 4 or 8
  int64_t stages = 2;
  int64_t phase_rows = 1;   ///< of a block: S, or for the mask gradient a divisor of it
  int64_t step_phases = 1;  ///< that the input gradient fetches at once: 1 or S
  int64_t resident = 1;     ///< blocks that a multiprocessor should have registers for
  int64_t part_chunks = 1;  ///< chunks for one block; the mask gradient takes them all
};

using CarafeDeviceKernel = WithProgram<CarafeKernel>;

/// The variant that a call gets, or why the tiled kernel cannot run it.
std::variant<CarafeVariant, std::string> choose_carafe_variant(const CarafeProblem& problem, const Target& target,
                                                               bool tensor_cores);

/// Shared memory: the mask's tile, one stage of the ring, and all of it.
struct CarafeShared {
  int64_t mask_bytes, stage_bytes, bytes;
};
CarafeShared shared_of(const CarafeProblem& problem, const CarafeVariant& variant);

int64_t blocks_of(const CarafeProblem& problem, const CarafeVariant& variant);
int64_t parts_of(const CarafeProblem& problem, const CarafeVariant& variant);

std::unique_ptr<const CarafeDeviceKernel> make_carafe_kernel(const CarafeProblem& problem, const Target& target,
                                                             const CarafeVariant& variant);

std::span<const CarafeAlgorithm> carafe_algorithms();

}  // namespace tilefold::cuda
