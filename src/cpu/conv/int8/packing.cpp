#include "cpu/conv/int8/packing.hpp"

#include <array>

#include "core/element.hpp"
#include "core/quantization.hpp"
#include "cpu/tile/narrow_panel.hpp"

namespace tilefold::cpu::int8 {

Encoding::Encoding(const Problem& problem, const ProductKernels& dot)
    : wide(dot.operands == Operands::int16),
      signed_inputs(dot.operands == Operands::both_signed),
      per_word(wide ? 2 : 4),
      x_shift((signed_inputs ? -128 : 0) - lowest_of(problem.x.dtype)),
      w_shift(wide ? 0 : (dot.operands == Operands::both_unsigned ? 0 : -128) - lowest_of(problem.w.dtype)),
      x_zero_point(problem.quant.x_zero_point + x_shift),
      corrects(!wide && (problem.quant.has_w_zero_point || w_shift != 0)) {}

int32_t zero_point_of(const Problem& problem, const PackArgs& args, int64_t channel) {
  if (args.w_zero_point == nullptr) return 0;
  return static_cast<int32_t>(
      load_element(problem.w.dtype, args.w_zero_point, channel * problem.quant.w_zero_point_stride));
}

void ChannelTables::pack(const Problem& problem, const Encoding& encoding, const PackArgs& args, Pieces blocks,
                         int64_t group, int64_t block, float* start) {
  const Problem& p = problem;
  const int64_t words = table_words(blocks), channels = blocks.size_of(block);
  auto* zero_points = reinterpret_cast<int32_t*>(start + 2 * words);
  const bool float_bias = p.w.has_bias && p.w.bias_dtype == DType::float32;
  for (int64_t i = 0; i < words; ++i) {
    const int64_t channel = group * blocks.total + block * blocks.size + i % channels;
    start[i] = args.w_scale != nullptr ? p.quant.multiplier(args.w_scale[channel * p.quant.w_scale_stride]) : 0;
    start[words + i] = float_bias ? static_cast<const float*>(args.bias)[channel * p.w.bias_stride] : 0;
    zero_points[i] = zero_point_of(p, args, channel) + encoding.w_shift;
  }
}

void pack_words(const Problem& problem, const Encoding& encoding, const ProductKernels& dot, const PackedLayout& layout,
                const Lowering& lowering, const PackArgs& args) {
  const int32_t lowest = lowest_of(problem.w.dtype), flip = -lowest;
  const bool in_sums = problem.w.has_bias && problem.w.bias_dtype == DType::int32;
  NarrowPanel::for_each(problem, dot, layout, lowering, args, [&](const NarrowPanel& panel) {
    if (panel.opens_block()) {
      ChannelTables::pack(problem, encoding, args, layout.blocks, panel.group, panel.block,
                          static_cast<float*>(args.packed) + layout.offset(panel.group, panel.block));
    }
    std::array<int32_t, kWidestPanel> zero_points{}, shifts{};
    std::array<uint32_t, kWidestPanel> sums{};
    for (int64_t j = 0; j < panel.count; ++j) {
      zero_points[j] = zero_point_of(problem, args, panel.channel(j));
      shifts[j] = lowest + (encoding.wide ? -zero_points[j] : encoding.w_shift);
    }
    const auto read = [&, w = static_cast<const uint8_t*>(args.w), flip](int64_t offset, int64_t j) {
      const int32_t level = w[offset] ^ flip;
      sums[j] += level;
      return level + shifts[j];
    };
    encoding.wide ? panel.fill<int16_t>(read) : panel.fill<uint8_t>(read);
    const auto terms = static_cast<uint32_t>(panel.product.taps * problem.in_channels);
    auto* bias = reinterpret_cast<uint32_t*>(panel.bias);
    for (int64_t j = 0; j < panel.count; ++j) {
      if (in_sums) bias[j] = static_cast<const uint32_t*>(args.bias)[panel.channel(j) * problem.w.bias_stride];
      if (!encoding.wide) bias[j] -= encoding.x_zero_point * (sums[j] + terms * (lowest - zero_points[j]));
    }
  });
}

}  // namespace tilefold::cpu::int8
