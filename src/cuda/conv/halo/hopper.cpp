#include "cuda/conv/halo/hopper.hpp"

#include "cuda/conv/folded_kernel.hpp"

namespace tilefold::cuda {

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
  const std::string types = problem.quantized()    ? cat("k32.s32.", integer_types(problem))
                            : operand == kTFloat32 ? "k8.f32.tf32.tf32"
                            : operand == kBFloat16 ? "k16.f32.bf16.bf16"
                                                   : "k16.f32.f16.f16";
  // Add to the sums; then, where the type has them, no negation, and the transpositions.
  const char* flags = problem.quantized()    ? "1"
                      : operand == kTFloat32 ? "1, 1, 1"
                      : transposed           ? "1, 1, 1, 1, 1"
                                             : "1, 1, 1, 0, 0";
  program.define("WGMMA_SUMS(d)", operands);
  program.define("WGMMA_TEXT", cat("\"{.reg .b64 a, b; mov.b64 a, {%", sums, ",%", sums + 1, "}; mov.b64 b, {%",
                                   sums + 2, ",%", sums + 3, "}; wgmma.mma_async.sync.aligned.m64n", columns, types,
                                   " {", registers, "}, a, b, ", flags, ";}\""));
}

MapShape::MapShape(int type, int64_t swizzle_bytes)
    : type_(type),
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
