// The direct algorithm on bfloat16 as it is stored, for processors that multiply it: pairs of channels are words, and
// sums are floats.
#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/format.hpp"
#include "cpu/microkernels/int8/contract.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/tile/narrow_panel.hpp"
#include "cpu/tile/pair_packing.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kOperandBytes = 2;
// A part of a row that passes through floats on the stack.
constexpr int64_t kPartPixels = 32, kPartChannels = 64;

// A few channels would fill little of a matrix unit's step, so the taps of a window share steps.
Wording wording_for(const Problem& problem, const ProductKernels& dot) {
  constexpr int64_t kMostChannels = 4, kMostTaps = 1024;
  Wording wording{.per_word = 2, .step_words = dot.long_step, .scale_rows = 1};
  if (has_whole_tiles(dot) && problem.in_channels <= kMostChannels && problem.taps() <= kMostTaps)
    wording.run = Run::window;
  return wording;
}

class Bfloat16 final : public Format {
 public:
  Bfloat16(const Problem& problem, const Microkernels& isa, const ProductKernels& dot)
      : Format(problem, isa, dot, wording_for(problem, dot)),
        copies_(problem.x.channel_stride == 1 && problem.x.block == 0 && problem.prologue.empty()) {}

  [[nodiscard]] std::string name() const override { return cat(":bf16:", dot.column_words); }

  void pack(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args) const override {
    if (wording.run == Run::tap) return Format::pack(layout, lowering, args);
    const Weights& w = problem.w;
    NarrowPanel::for_each(problem, dot, layout, lowering, args, [&](const NarrowPanel& panel) {
      panel.fill<uint16_t>([&](int64_t offset, int64_t) { return static_cast<const uint16_t*>(args.w)[offset]; });
      for (int64_t j = 0; j < panel.count; ++j) {
        panel.scales[j] = w.has_scale ? args.w_scale[panel.channel(j) * w.scale_stride] : 1;
        WeightReader(problem, isa, args).read_bias(panel.channel(j), 1, panel.bias + j);
      }
      scale_pairs(dot, reinterpret_cast<uint32_t*>(panel.words), panel.depth, panel.width, panel.scales);
    });
  }
  void pack_slab(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
                 const PackedLayout::Slab& slab) const override {
    pack_pairs(problem, isa, dot, layout, lowering, args, slab);
  }

  // Each pixel is padded with zeros to whole steps, since a weight of zero would not silence a NaN.
  void load(const Work& work, const Row& row, int64_t /*pixel*/, char* to, Steps bytes) const override {
    const int64_t used = row.channels * kOperandBytes;
    const int64_t padded = wording.run == Run::tap ? wording.words(row.channels) * kWordBytes : used;
    const auto [first, count] = work.io.clip(row, &Axis::in);
    if (count < row.pixels || used < padded) {
      for (int64_t i = 0; i < row.pixels; ++i) {
        const int64_t kept = i >= first && i < first + count ? used : 0;
        if (kept < padded) std::memset(to + i * bytes.pixel + kept, 0, padded - kept);
      }
    }
    if (count == 0) return;
    Row inside = row;
    inside.at[2] += first * row.step;
    inside.pixels = count;
    to += first * bytes.pixel;
    copies_ ? copy(work, inside, to, bytes.pixel) : convert(work, inside, to, bytes.pixel);
  }

  [[nodiscard]] bool writes_y(Pieces blocks, const Product& product) const override {
    return writes_plainly(problem, DType::bfloat16) && panels_are_runs(blocks, product);
  }

  [[nodiscard]] double load_cycles(int64_t step, bool /*channels_last*/, double pixels,
                                   int64_t channels) const override {
    const double move = wording.run == Run::tap
                            ? move_cycles(isa.lanes, {channels, 1}, true, pixels, real(wording.words(channels)))
                            : move_cycles(isa.lanes, {channels, 1}, true, 1, pixels * real(channels));
    return copies_ ? 2 * move : 2 * move + Format::load_cycles(step, true, pixels, channels);
  }
  // The sums leave the registers through memory, and are then checked, scaled and rounded.
  [[nodiscard]] double aim_cycles() const override { return has_whole_tiles(dot) ? 0 : 0.6; }
  [[nodiscard]] double packing_passes() const override { return wording.run == Run::tap ? 2 : 4; }

 private:
  void copy(const Work& work, const Row& row, char* to, int64_t pitch) const {
    const Operand& x = problem.x;
    const char* from =
        static_cast<const char*>(work.args.x) + x.offset(row.image, row.first_channel, row.at) * kOperandBytes;
    const int64_t used = row.channels * kOperandBytes,
                  step = row.pixels > 1 ? x.stride[2] * row.step * kOperandBytes : 0;
    dot.integers->copy({reinterpret_cast<const uint8_t*>(from),
                        {step, 1},
                        reinterpret_cast<uint8_t*>(to),
                        {pitch, 1},
                        row.pixels,
                        used,
                        0});
  }

  void convert(const Work& work, const Row& row, char* to, int64_t pitch) const {
    alignas(kLineBytes) std::array<float, kPartPixels * kPartChannels + kLineFloats> floats;  // NOLINT(*-member-init)
    for (int64_t j = 0; j < row.channels; j += kPartChannels) {
      for (int64_t i = 0; i < row.pixels; i += kPartPixels) {
        Row part = row;
        part.at[2] += i * row.step;
        part.first_channel += j;
        part.pixels = std::min(kPartPixels, row.pixels - i);
        part.channels = std::min(kPartChannels, row.channels - j);
        work.io.load(part, floats.data(), {part.channels, 1});
        isa.store({DType::bfloat16,
                   floats.data(),
                   {part.channels, 1},
                   to + i * pitch + j * kOperandBytes,
                   {pitch / kOperandBytes, 1},
                   nullptr,
                   {},
                   part.pixels,
                   part.channels,
                   1,
                   {}});
      }
    }
  }

  bool copies_;  // whether x's pixels are words already
};

}  // namespace

Offer plan_bfloat16(const Problem& problem, const Microkernels& isa, const Target& target,
                    const std::vector<const ProductKernels*>& products) {
  if (problem.x.dtype != DType::bfloat16 || problem.w.dtype != DType::bfloat16) return "needs bfloat16 x and w";
  // Its results would be rounded, and the error bound has no room for that beside the rounding of y.
  if (problem.prologue.activation.kind > ActivationKind::relu) return "needs no input activation but relu";
  const auto dot = std::ranges::find_if(products, [](const ProductKernels* each) { return is_granted(*each); });
  if (dot == products.end()) return kNotGranted;
  return plan_direct_in(std::make_shared<Bfloat16>(problem, isa, **dot), target);
}

}  // namespace tilefold::cpu
