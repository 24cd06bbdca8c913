// The direct algorithm on bfloat16 as it is stored, for processors that multiply it: pairs of channels are words, and
// sums are floats. microkernels/matrix/contract.hpp says why the weights are scaled.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/element.hpp"
#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/format.hpp"
#include "cpu/microkernels/matrix/contract.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/tile/narrow_panel.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kOperandBytes = 2;
// A part of a row that passes through floats on the stack.
constexpr int64_t kPartPixels = 32, kPartChannels = 64;

constexpr uint16_t kMagnitude = 0x7fff, kInfinity = 0x7f80;

float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// That of the least normal number, for any below it.
int exponent_of(float value) { return std::max(static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 255), 1) - 127; }

class Bfloat16 final : public Format {
 public:
  Bfloat16(const Problem& problem, const Microkernels& isa, const ProductKernels& dot)
      : Format(problem, isa, dot, {.per_word = 2, .step_words = dot.long_step, .scale_rows = 1}),
        copies_(problem.x.channel_stride == 1 && problem.x.block == 0 && problem.prologue.empty()) {}

  [[nodiscard]] std::string name() const override { return cat(":bf16:", dot.column_words); }

  void pack(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args) const override {
    const Weights& w = problem.w;
    NarrowPanel::for_each(problem, dot, layout, lowering, args, [&](const NarrowPanel& panel) {
      std::array<uint16_t, kWidestPanel> peaks{};
      panel.fill<uint16_t>([&, from = static_cast<const uint16_t*>(args.w)](int64_t offset, int64_t j) {
        const auto magnitude = static_cast<uint16_t>(from[offset] & kMagnitude);
        peaks[j] = std::max(peaks[j], magnitude < kInfinity ? magnitude : uint16_t{0});
        return from[offset];
      });
      const int64_t together = 2 * int64_t{dot.column_words}, row = panel.width * together;
      std::array<float, 4 * kWidestPanel> factors{};
      for (int64_t j = 0; j < panel.count; ++j) {
        const float scale = w.has_scale ? args.w_scale[panel.channel(j) * w.scale_stride] : 1;
        // The scale must stay finite, even if the weights then stay larger.
        const int shift =
            std::min(exponent_of(widened(peaks[j])) - matrix::kWeightExponent, 125 - std::max(exponent_of(scale), 0));
        panel.scales[j] = std::ldexp(scale, shift);
        std::fill_n(factors.begin() + j * together, together, std::ldexp(1.F, -shift));
        if (w.has_bias && panel.slab == 0)
          panel.bias[j] = static_cast<float>(load_element(w.bias_dtype, args.bias, panel.channel(j) * w.bias_stride));
      }
      auto* operands = reinterpret_cast<uint16_t*>(panel.words);
      for (int64_t k = 0; k < panel.depth; k += dot.column_words, operands += row) {
        for (int64_t i = 0; i < row; ++i)
          operands[i] = static_cast<uint16_t>(std::bit_cast<uint32_t>(widened(operands[i]) * factors[i]) >> 16);
      }
    });
  }

  // Each pixel is padded with zeros to whole steps, since a weight of zero would not silence a NaN.
  void load(const Work& work, const Row& row, int64_t /*pixel*/, char* to, Steps bytes) const override {
    const int64_t used = row.channels * kOperandBytes, padded = wording.words(row.channels) * kWordBytes;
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

  [[nodiscard]] bool writes_y(Pieces /*blocks*/, const Product& /*product*/) const override { return false; }

  [[nodiscard]] double load_cycles(int64_t step, bool /*channels_last*/, double pixels,
                                   int64_t channels) const override {
    const double move = move_cycles(isa.lanes, {channels, 1}, true, pixels, real(wording.words(channels)));
    return copies_ ? 2 * move : 2 * move + Format::load_cycles(step, true, pixels, channels);
  }
  [[nodiscard]] double packing_passes() const override { return 3; }

 private:
  void copy(const Work& work, const Row& row, char* to, int64_t pitch) const {
    const Operand& x = problem.x;
    const char* from =
        static_cast<const char*>(work.args.x) + x.offset(row.image, row.first_channel, row.at) * kOperandBytes;
    const int64_t used = row.channels * kOperandBytes,
                  step = row.pixels > 1 ? x.stride[2] * row.step * kOperandBytes : 0;
    const int64_t run = step == used && pitch == used ? row.pixels : 1;
    for (int64_t i = 0; i < row.pixels; i += run) std::memcpy(to + i * pitch, from + i * step, run * used);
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
  // Its results would be rounded, which float32 products spare them.
  if (problem.prologue.activation.kind > ActivationKind::relu) return "needs no input activation but relu";
  const auto dot = std::ranges::find_if(products, [](const ProductKernels* each) { return is_granted(*each); });
  if (dot == products.end()) return kNotGranted;
  return plan_direct_in(std::make_shared<Bfloat16>(problem, isa, **dot), target);
}

}  // namespace tilefold::cpu
