// The direct algorithm on bfloat16 as it is stored, for processors that multiply it: pairs of channels are words, and
// sums are floats.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/format.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/tile/pair_packing.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kOperandBytes = 2;
// A part of a row that passes through floats on the stack.
constexpr int64_t kPartPixels = 32, kPartChannels = 64;

class Bfloat16 final : public Format {
 public:
  Bfloat16(const Problem& problem, const Microkernels& isa, const ProductKernels& dot)
      : Format(problem, isa, dot, pair_wording(dot)),
        copies_(problem.x.channel_stride == 1 && problem.x.block == 0 && problem.prologue.empty()) {}

  [[nodiscard]] std::string name() const override { return cat(":bf16:", dot.column_words); }

  void pack_slab(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
                 const PackedLayout::Slab& slab) const override {
    pack_pairs(problem, isa, dot, layout, lowering, args, slab);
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

  [[nodiscard]] bool writes_y(Pieces blocks, const Product& product) const override {
    return writes_plainly(problem, DType::bfloat16) && panels_are_runs(blocks, product);
  }

  [[nodiscard]] double load_cycles(int64_t step, bool /*channels_last*/, double pixels,
                                   int64_t channels) const override {
    const double move = move_cycles(isa.lanes, {channels, 1}, true, pixels, real(wording.words(channels)));
    return copies_ ? 2 * move : 2 * move + Format::load_cycles(step, true, pixels, channels);
  }
  // The sums leave the registers through memory, and are then checked, scaled and rounded.
  [[nodiscard]] double aim_cycles() const override { return dot.tile_rows < dot.lanes ? 0.6 : 0; }
  [[nodiscard]] double packing_passes() const override { return 2; }

 private:
  void copy(const Work& work, const Row& row, char* to, int64_t pitch) const {
    const Operand& x = problem.x;
    const char* from =
        static_cast<const char*>(work.args.x) + x.offset(row.image, row.first_channel, row.at) * kOperandBytes;
    const int64_t used = row.channels * kOperandBytes,
                  step = row.pixels > 1 ? x.stride[2] * row.step * kOperandBytes : 0;
    if ((reinterpret_cast<uintptr_t>(from) | static_cast<uint64_t>(used | step)) % kWordBytes == 0)
      return move_words(isa, from, {step / kWordBytes, 1}, to, {pitch / kWordBytes, 1}, row.pixels, row.channels / 2);
    for (int64_t i = 0; i < row.pixels; ++i) std::memcpy(to + i * pitch, from + i * step, used);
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
  // A negative input is rounded again, as in PyTorch. The error bound has room for that while it is at least halved.
  const Activation& prologue = problem.prologue.activation;
  if (prologue.kind == ActivationKind::leaky_relu && !(std::abs(prologue.alpha) <= 0.5F))
    return "needs an input activation whose slope is at most 0.5";
  const auto dot = std::ranges::find_if(products, [](const ProductKernels* each) { return is_granted(*each); });
  if (dot == products.end()) return kNotGranted;
  return plan_direct_in(std::make_shared<Bfloat16>(problem, isa, **dot), target);
}

}  // namespace tilefold::cpu
