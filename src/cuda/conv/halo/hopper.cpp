#include "cuda/conv/halo/hopper.hpp"

#include "cuda/conv/folded_kernel.hpp"
#include "cuda/runtime/chip.hpp"

namespace tilefold::cuda {

std::string lacks_wgmma(const Target& target) {
  return cat("needs wgmma, which sm_90 has, but this GPU is sm_", target.compute_capability);
}

// wgmma names each of its registers, so there is one spelling for each width.
void define_wgmma(Program& program, const Problem& problem, int columns, bool transposed) {
  const int sums = columns / 2;
  std::string registers, operands;
  for (int i = 0; i < sums; ++i) {
    registers.append(i > 0 ? ",%" : "%").append(std::to_string(i));
    operands.append(i > 0 ? "," : "")
        .append(problem.quantized() ? "\"+r\"(d[" : "\"+f\"(d[")
        .append(std::to_string(i))
        .append("])");
  }
  const Type operand = tensor_core_type(problem);
  const TensorFormat format = tensor_format(operand);
  const std::string types = problem.quantized() ? cat(format.depth, ".s32.", integer_types(problem))
                                                : cat(format.depth, ".f32.", format.ptx, '.', format.ptx);
  // Add to the sums; then, where the type has them, no negation, and the transpositions.
  const char* flags = problem.quantized()      ? "1"
                      : bytes_of(operand) != 2 ? "1, 1, 1"
                      : transposed             ? "1, 1, 1, 1, 1"
                                               : "1, 1, 1, 0, 0";
  program.define("WGMMA_SUMS(d)", operands);
  program.define("WGMMA_TEXT", cat("\"{.reg .b64 a, b; mov.b64 a, {%", sums, ",%", sums + 1, "}; mov.b64 b, {%",
                                   sums + 2, ",%", sums + 3, "}; wgmma.mma_async.sync.aligned.m64n", columns, types,
                                   " {", registers, "}, a, b, ", flags, ";}\""));
}

MapShape::MapShape(Type type, int64_t swizzle_bytes)
    : type_(tensor_format(type).map_type),
      swizzle_(swizzle_bytes == 128  ? kMapSwizzle128
               : swizzle_bytes == 64 ? kMapSwizzle64
               : swizzle_bytes == 32 ? kMapSwizzle32
                                     : 0) {}

void MapShape::set(int place, int64_t extent, int64_t stride_bytes, int64_t box, int64_t step) {
  extents_[place] = extent;
  if (place > 0) strides_[place - 1] = extent == 1 ? 16 : stride_bytes;
  steps_[place] = step;
  box_[place] = box * step;
}

TensorMap MapShape::at(const void* address) const {
  TensorMap map;
  check(driver().encode_tensor_map(&map, type_, 5, address, extents_.data(), strides_.data(), box_.data(),
                                   steps_.data(), 0, swizzle_, kMapPromote128, 0),
        "describe a tensor to the copy engine");
  return map;
}

}  // namespace tilefold::cuda
