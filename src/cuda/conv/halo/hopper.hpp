// The host's side of the instructions that the halo kernels have on each chip: products, and maps of tensors.
#pragma once

#include <algorithm>

#include "cuda/device/arguments.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

/// What a tensor map allows: a box's extent, the step within it, and a stride in elements.
constexpr int64_t kLargestBox = 256, kLargestTmaStep = 8, kLargestTmaStride = int64_t{1} << 37;

/// One product of 64 rows and 32 bytes of depth, where a warpgroup has `blocks` of them to a step. wgmma reads both
/// operands from shared memory each time. With mma.sync each of four warps reads the columns, once for all blocks.
inline double shared_cycles_of(const GpuArch& chip, int64_t columns, int64_t blocks) {
  return 16 + static_cast<double>(columns) / static_cast<double>(chip.has(kWgmma) ? 4 : blocks);
}
inline double tensor_cycles_of(const GpuArch& chip, int64_t columns) {
  const auto width = static_cast<double>(columns);
  return chip.has(kWgmma) ? std::max(width / 2, shared_cycles_of(chip, columns, 1))
                          : 64 * 16 * width / chip.mma_products;
}

/// Each halo kernel is two algorithms, one with wgmma and one without. Empty if the chip has this one, else the reason.
std::string lacks_product(const Target& target, bool wgmma);

/// Whether threads can copy boxes of this operand, whose offsets they keep in 32 bits. `spans` run over n, z, y, x.
bool has_near_boxes(const Operand& operand, int64_t channels, const std::array<int64_t, 4>& spans);

/// Where wgmma finds its operands. Only 16-bit types can be transposed, and so have the reduction as their outer axis.
enum class WgmmaForm { plain, rows_transposed, both_transposed, rows_in_registers };
void define_wgmma(Program& program, const Problem& problem, Type operand, int columns, WgmmaForm form);

/// All of a tensor map of five axes but its address.
class MapShape {
 public:
  /// `swizzle_bytes` is the width of a row in shared memory, or 0 for no swizzle.
  MapShape(Type type, int64_t swizzle_bytes);

  /// A load takes `box` elements along the axis, `step` apart. Place 0 is the innermost, and is dense.
  void set(int place, int64_t extent, int64_t stride_bytes, int64_t box, int64_t step);
  [[nodiscard]] TensorMap at(const void* address) const;
  /// For box_copier.cuh.
  [[nodiscard]] BoxMap for_threads(const void* address) const;

 private:
  int type_, element_bytes_, swizzle_;
  std::array<uint64_t, 5> extents_{};
  std::array<uint64_t, 4> strides_{};
  std::array<uint32_t, 5> box_{}, steps_{};
};

}  // namespace tilefold::cuda
