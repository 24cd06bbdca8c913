#include "cpu/conv/int8/packing.hpp"

#include <cstring>

#include "core/element.hpp"
#include "core/quantization.hpp"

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
  const int64_t words = length(blocks), channels = blocks.size_of(block);
  auto* zero_points = reinterpret_cast<int32_t*>(start + 2 * words);
  const bool float_bias = p.w.has_bias && p.w.bias_dtype == DType::float32;
  for (int64_t i = 0; i < words; ++i) {
    const int64_t channel = group * blocks.total + block * blocks.size + i % channels;
    start[i] = args.w_scale != nullptr ? p.quant.multiplier(args.w_scale[channel * p.quant.w_scale_stride]) : 0;
    start[words + i] = float_bias ? static_cast<const float*>(args.bias)[channel * p.w.bias_stride] : 0;
    zero_points[i] = zero_point_of(p, args, channel) + encoding.w_shift;
  }
}

PackedWords::PackedWords(const Problem& problem, const Lowering& lowering, const PackedLayout& layout,
                         const Encoding& encoding, Run run, int64_t step_words)
    : run(run), step_words(step_words), problem_(problem), lowering_(lowering), layout_(layout), encoding_(encoding) {
  for (int last = 0; last < 2; ++last) {
    const int64_t channels = layout.blocks.size_of(last * (layout.blocks.count() - 1));
    offsets_[last].push_back(ChannelTables::words(layout.blocks));
    for (const Product& product : lowering.products)
      offsets_[last].push_back(offsets_[last].back() +
                               layout.panels.padded(product.phases * channels) * (1 + depth(product)));
  }
  group_words_ = (layout.blocks.count() - 1) * offsets_[0].back() + offsets_[1].back();
}

int64_t PackedWords::run_taps(const Product& product) const {
  if (run == Run::tap || product.taps == 0) return 1;
  return run == Run::row ? std::ssize(lowering_.axes[2].phases[product.first_phase].taps) : product.taps;
}

template <class Operand>
void PackedWords::pack_product(const PackArgs& args, int64_t group, int64_t block, const Unit& unit,
                               const Product& product) const {
  constexpr int64_t kPerWord = kWordBytes / sizeof(Operand), kWidest = int64_t{kMostVectors} * kMostLanes;
  const Problem& p = problem_;
  const int64_t channels = layout_.blocks.size_of(block), columns = product.phases * channels;
  const int64_t taps = run_taps(product), run_operands = run_words(product) * kPerWord, inputs = p.in_channels;
  const int32_t lowest = lowest_of(p.w.dtype), flip = -lowest;
  const auto* w = static_cast<const uint8_t*>(args.w);
  uint32_t* bias = static_cast<uint32_t*>(args.packed) + offset(group, block, &product - lowering_.products.data());
  auto* panel = reinterpret_cast<Operand*>(bias + layout_.panels.padded(columns));
  std::memset(bias, 0, layout_.panels.padded(columns) * (1 + depth(product)) * kWordBytes);
  layout_.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
    std::array<int64_t, kWidest> starts{};
    std::array<int32_t, kWidest> zero_points{}, shifts{};
    std::array<uint32_t, kWidest> sums{};
    for (int64_t j = 0; j < count; ++j) {
      const int64_t channel = group * layout_.blocks.total + block * layout_.blocks.size + (first + j) % channels;
      starts[j] = p.w.offset(channel / p.out_channels, channel % p.out_channels, 0, {0, 0, (first + j) / channels});
      zero_points[j] = zero_point_of(p, args, channel);
      shifts[j] = lowest + (encoding_.wide ? -zero_points[j] : encoding_.w_shift);
      if (p.w.has_bias && p.w.bias_dtype == DType::int32)
        bias[first + j] = static_cast<const uint32_t*>(args.bias)[channel * p.w.bias_stride];
    }
    // A few input channels at a time, whose taps share the cache lines of w.
    constexpr int64_t kInputs = 8;
    for (int64_t first_in = 0; first_in < inputs; first_in += kInputs) {
      int64_t tap = 0;
      lowering_.for_each_tap(unit, product, [&](const Tap& z, const Tap& y, const Tap& x) {
        const int64_t place = tap / taps * run_operands + tap % taps * inputs, end = count;
        for (int64_t in = first_in; in < std::min(first_in + kInputs, inputs); ++in) {
          const uint8_t* from = w + p.w.offset(0, 0, in, {z.index, y.index, x.index});
          Operand* __restrict to = panel + (place + in) / kPerWord * width * kPerWord + (place + in) % kPerWord;
          for (int64_t j = 0; j < end; ++j) {
            const int32_t level = from[starts[j]] ^ flip;
            to[j * kPerWord] = static_cast<Operand>(level + shifts[j]);
            sums[j] += level;
          }
        }
        ++tap;
      });
    }
    const auto terms = static_cast<uint32_t>(product.taps * inputs);
    for (int64_t j = 0; j < count && !encoding_.wide; ++j)
      bias[first + j] -= encoding_.x_zero_point * (sums[j] + terms * (lowest - zero_points[j]));
    panel += depth(product) * width * kPerWord;
  });
}

void PackedWords::pack(const PackArgs& args) const {
  const int64_t units = std::ssize(lowering_.units), blocks = layout_.blocks.count();
  run_evenly(*args.context.executor, layout_.groups * blocks * units, 2.0 * static_cast<double>(bytes()),
             [&](int64_t task) {
               const int64_t group = task / units / blocks, block = task / units % blocks;
               const Unit& unit = lowering_.units[task % units];
               if (task % units == 0)
                 ChannelTables::pack(problem_, encoding_, args, layout_.blocks, group, block,
                                     static_cast<float*>(args.packed) + block_offset(group, block));
               for (const Product& product : lowering_.products_of(unit)) {
                 encoding_.wide ? pack_product<int16_t>(args, group, block, unit, product)
                                : pack_product<uint8_t>(args, group, block, unit, product);
               }
             });
}

}  // namespace tilefold::cpu::int8
