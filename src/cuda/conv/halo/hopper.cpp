#include "cuda/conv/halo/hopper.hpp"

#include <bit>

#include "cuda/conv/folded_kernel.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {

std::string lacks_product(const Target& target, bool wgmma) {
  if (chip_of(target).has(kWgmma) == wgmma) return "";
  return wgmma ? cat("needs wgmma, which sm_90 has, but this GPU is sm_", target.compute_capability)
               : "is for GPUs without wgmma; TILEFOLD_ARCH=sm_89 would allow it";
}

bool has_near_boxes(const Operand& operand, int64_t channels, const std::array<int64_t, 4>& spans) {
  const std::array strides{operand.batch_stride, operand.stride[0], operand.stride[1], operand.stride[2]};
  double reach = static_cast<double>(channels) * static_cast<double>(operand.channel_stride);
  for (size_t i = 0; i < spans.size(); ++i)
    reach += static_cast<double>(spans[i] - 1) * std::abs(static_cast<double>(strides[i]));
  return reach * static_cast<double>(element_bytes(operand.dtype)) < 16 * 0x1p32;
}

// wgmma names each of its registers, so there is one spelling for each width.
void define_wgmma(Program& program, const Problem& problem, Type operand, int columns, WgmmaForm form) {
  const int sums = columns / 2;
  std::string registers, operands;
  for (int i = 0; i < sums; ++i) {
    registers.append(i > 0 ? ",%" : "%").append(std::to_string(i));
    operands.append(i > 0 ? "," : "")
        .append(problem.quantized() ? "use \"r\"(d[" : "use \"f\"(d[")
        .append(std::to_string(i))
        .append("])");
  }
  const TensorFormat format = tensor_format(operand);
  const std::string types = problem.quantized() ? cat(format.depth, ".s32.", integer_types(problem))
                                                : cat(format.depth, ".f32.", format.ptx, '.', format.ptx);
  // Where the type has them: no negation, and the transpositions.
  const std::string flags = problem.quantized()      ? ""
                            : bytes_of(operand) != 2 ? ", 1, 1"
                                                     : cat(", 1, 1, ", int{form != WgmmaForm::plain}, ", ",
                                                           int{form == WgmmaForm::both_transposed});
  const std::string first = cat("%", sums + 2, ",%", sums + 3);
  const bool in_registers = form == WgmmaForm::rows_in_registers;
  program.define("MIXED_SIGNS", types.ends_with("u8.s8") || types.ends_with("s8.u8") ? "1" : "0");
  program.define("WGMMA_SUMS(use, d)", operands);
  program.define("WGMMA_TEXT(adds)", cat("\"{.reg .b64 a, b; mov.b64 b, {%", sums, ",%", sums + 1, "}; ",
                                         in_registers ? "" : cat("mov.b64 a, {", first, "}; "),
                                         "wgmma.mma_async.sync.aligned.m64n", columns, types, " {", registers, "}, ",
                                         in_registers ? cat("{", first, ",%", sums + 4, ",%", sums + 5, "}") : "a",
                                         ", b, \" adds \"", flags, ";}\""));
}

MapShape::MapShape(Type type, int64_t swizzle_bytes)
    : type_(tensor_format(type).map_type),
      element_bytes_(bytes_of(type)),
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

BoxMap MapShape::for_threads(const void* address) const {
  BoxMap map{.data = static_cast<const char*>(address), .axes = {}, .guards = 0, .units = 1};
  int shift = 0;
  for (size_t place = 0; place < extents_.size(); ++place) {
    const int64_t unit = place == 0 ? 16 / element_bytes_ : 1, step = steps_[place], box = box_[place] / step / unit;
    const int64_t stride = place == 0 ? 16 : static_cast<int64_t>(strides_[place - 1]);
    map.axes[place] = {stride,
                       static_cast<int>(ceil_div(static_cast<int64_t>(extents_[place]), unit)),
                       static_cast<int>(box * step),
                       divisor(box),
                       divisor(step),
                       static_cast<u32>(stride * step / 16),
                       shift};
    shift += static_cast<int>(std::bit_width(static_cast<uint64_t>(box)));
    map.guards |= 1U << shift++;
    map.units *= static_cast<int>(box);
  }
  return map;
}

}  // namespace tilefold::cuda
