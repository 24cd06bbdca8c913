#include "cpu/tile/pair_packing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "cpu/microkernels/matrix/contract.hpp"

namespace tilefold::cpu {
namespace {

constexpr uint16_t kMagnitude = 0x7fff, kInfinity = 0x7f80;

float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// That of the least normal number, for any below it.
int exponent_of(float value) { return std::max(static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 255), 1) - 127; }

bool is_in_range(uint16_t peak) {
  const int exponent = exponent_of(widened(peak));
  return peak == 0 || (exponent >= matrix::kLeastWeightExponent && exponent <= matrix::kMostWeightExponent);
}

uint16_t finite_peak(const ProductKernels& dot, const uint32_t* panel, int64_t depth, int64_t width, int64_t column) {
  uint32_t peak = 0;
  for (int64_t k = 0; k < depth; k += dot.column_words) {
    for (const uint32_t word : std::span(panel + k * width + column * dot.column_words, dot.column_words)) {
      for (const uint32_t half : {word & kMagnitude, word >> 16 & kMagnitude})
        peak = std::max(peak, half < kInfinity ? half : 0);
    }
  }
  return static_cast<uint16_t>(peak);
}

Problem without_scales(Problem problem) {
  problem.w.has_scale = false;
  return problem;
}

// The weights pass through floats, a few input channels at a time, since the reader transposes those.
class PairPacker : SlabPacker {
 public:
  PairPacker(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, const PackedLayout& layout,
             const Lowering& lowering, const PackArgs& args, const PackedLayout::Slab& slab)
      : SlabPacker(problem, layout, lowering, args, slab),
        problem_(without_scales(problem)),
        dot_(dot),
        reader_(problem_, isa, args),
        has_scale_(problem.w.has_scale) {}

  void pack() {
    if (slab_.index == 0) pack_bias(reader_, buffer_);
    for (const Product& product : lowering_.products) open(product);
    // Each of a convolution's filters is a stream of its own, and the hardware follows only so many.
    const int64_t step = problem_.transposed ? outs_ : kLineFloats;
    for (int64_t out = 0; out < outs_; out += step) {
      const int64_t outs = std::min(step, outs_ - out);
      2 * problem_.taps() * outs <= kFloats ? pack_all_taps(out, outs) : pack_tap_by_tap(out, outs);
    }
    for (const Product& product : lowering_.products) {
      for_each_panel(
          product, [&](const Panel& panel) { scale_pairs(dot_, panel.words, panel.depth, panel.width, panel.scales); });
    }
  }

 private:
  static constexpr int64_t kFloats = WeightReader::kBufferFloats;

  struct Panel {
    int64_t first, count, width, depth;
    float* scales;
    uint32_t* words;
  };

  template <class Visit>
  void for_each_panel(const Product& product, Visit visit) const {
    if (slab_.index >= layout_.slabs_of(product)) return;
    const int64_t depth = layout_.depth(index_of(product), slab_.index);
    float* start = slab_of(product);
    layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t count, int64_t width) {
      float* scales = start + first * (1 + depth);
      visit(Panel{first, count, width, depth, scales, reinterpret_cast<uint32_t*>(scales + width)});
    });
  }

  // The scales, and the zeros that pad the last turn.
  void open(const Product& product) const {
    for_each_panel(product, [&](const Panel& panel) {
      std::fill_n(panel.scales, panel.width, 1.F);
      for (int64_t j = 0; j < panel.count && has_scale_; ++j)
        panel.scales[j] = args_.w_scale[(first_out_ + (panel.first + j) % outs_) * problem_.w.scale_stride];
      const int64_t last_turn = product.taps * dot_.long_step;
      if (ceil_div(ins_, 2) % dot_.long_step != 0)
        std::fill_n(panel.words + (panel.depth - last_turn) * panel.width, last_turn * panel.width, 0);
    });
  }

  void pack_all_taps(int64_t out, int64_t outs) {
    const int64_t per_in = problem_.taps() * outs,
                  step = 2 * static_cast<int64_t>(std::bit_floor<uint64_t>(kFloats / per_in / 2));
    for (int64_t in = 0; in < ins_; in += step) {
      const int64_t ins = std::min(step, ins_ - in);
      reader_.read(first_out_ + out, outs, first_in_ + in, ins, {}, kernel_, buffer_);
      if (!problem_.transposed) {
        place(lowering_.products[0], {buffer_, per_in, outs, ins, problem_.taps(), outs}, in, 0, out);
        continue;
      }
      lowering_.for_each_product_tap([&](const Product& product, int64_t tap, const Index3& at) {
        const float* from = buffer_ + ((at[0] * kernel_[1] + at[1]) * kernel_[2] + at[2]) * outs;
        place(product, {from, per_in, 0, ins, 1, product.phases * outs}, in, tap, out);
      });
    }
  }

  // For kernels so large that two input channels' weights overflow the buffer.
  void pack_tap_by_tap(int64_t out, int64_t outs) {
    lowering_.for_each_product_tap([&](const Product& product, int64_t tap, const Index3& at) {
      const int64_t columns = product.phases * outs, step = kFloats / columns / 2 * 2;
      for (int64_t in = 0; in < ins_; in += step) {
        const int64_t ins = std::min(step, ins_ - in);
        reader_.read(first_out_ + out, outs, first_in_ + in, ins, at, {1, 1, product.phases}, buffer_);
        place(product, {buffer_, columns, 0, ins, 1, columns}, in, tap, out);
      }
    });
  }

  struct Part {
    const float* from;
    int64_t in_step, tap_step, ins, taps, columns;
  };

  void place(const Product& product, const Part& part, int64_t in, int64_t tap, int64_t column) const {
    for_each_panel(product, [&](const Panel& panel) {
      const int64_t first = std::max(panel.first, column),
                    end = std::min(panel.first + panel.count, column + part.columns);
      if (first >= end) return;
      dot_.pairs->pair({part.from + first - column, part.in_step, part.tap_step, part.ins, part.taps, end - first,
                        panel.words, product.taps, panel.width, in / 2, tap, first - panel.first});
    });
  }

  const Problem problem_;
  const ProductKernels& dot_;
  WeightReader reader_;
  bool has_scale_;
  alignas(kLineBytes) float buffer_[kFloats + kLineFloats];
};

}  // namespace

void scale_pairs(const ProductKernels& dot, uint32_t* panel, int64_t depth, int64_t width, float* scales) {
  std::array<uint16_t, kWidestPanel> peaks{};
  dot.pairs->peaks(panel, depth, width, peaks.data());
  if (std::ranges::all_of(peaks, is_in_range)) return;
  std::array<float, kWidestPanel> factors{};
  factors.fill(1);
  for (int64_t j = 0; j < width; ++j) {
    const uint16_t peak = peaks[j] < kInfinity ? peaks[j] : finite_peak(dot, panel, depth, width, j);
    if (is_in_range(peak)) continue;
    // The scale must stay finite, even if the weights then stay larger.
    const int shift =
        std::min(exponent_of(widened(peak)) - matrix::kLeastWeightExponent, 125 - std::max(exponent_of(scales[j]), 0));
    scales[j] = std::ldexp(scales[j], shift);
    factors[j] = std::ldexp(1.F, -shift);
  }
  dot.pairs->scale(panel, depth, width, factors.data());
}

void pack_pairs(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, const PackedLayout& layout,
                const Lowering& lowering, const PackArgs& args, const PackedLayout::Slab& slab) {
  PairPacker(problem, isa, dot, layout, lowering, args, slab).pack();
}

}  // namespace tilefold::cpu
