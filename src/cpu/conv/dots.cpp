// Float32 as the format of `Microkernels::dots`: the direct algorithm on layers with few output channels.
#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/format.hpp"

namespace tilefold::cpu {
namespace {

class DotPacker : SlabPacker {
 public:
  DotPacker(const Format& format, const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
            const PackedLayout::Slab& slab)
      : SlabPacker(format.problem, layout, lowering, args, slab),
        format_(format),
        reader_(format.problem, format.isa, args) {}

  void pack() {
    if (slab_.index == 0) pack_bias(reader_, buffer_);
    const int64_t most = WeightReader::kBufferFloats / kWidestPanel;
    lowering_.for_each_product_tap([&](const Product& product, int64_t tap, Index3 at) {
      for (int64_t phase = 0; phase < product.phases; ++phase, ++at[2]) {
        for (int64_t in = 0; in < ins_; in += most) {
          const int64_t ins = std::min(most, ins_ - in);
          reader_.read(first_out_, outs_, first_in_ + in, ins, at, {1, 1, 1}, buffer_);
          place(product, tap, phase * outs_, in, ins);
        }
      }
    });
  }

 private:
  // From the buffer's [input][output], whose first output is `first_column`. Zeros fill the last vector.
  void place(const Product& product, int64_t tap, int64_t first_column, int64_t first_in, int64_t ins) const {
    const int64_t lanes = format_.wording.step_words, depth = layout_.depth(index_of(product), slab_.index);
    layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t count, int64_t) {
      for (int64_t j = std::max(first, first_column); j < std::min(first + count, first_column + outs_); ++j) {
        float* to =
            slab_of(product) + first * depth + ((first_in / lanes * product.taps + tap) * count + j - first) * lanes;
        for (int64_t in = 0; in < ins; in += lanes, to += product.taps * count * lanes) {
          for (int64_t lane = 0; lane < lanes; ++lane)
            to[lane] = in + lane < ins ? buffer_[(in + lane) * outs_ + j - first_column] : 0;
        }
      }
    });
  }

  const Format& format_;
  WeightReader reader_;
  float buffer_[WeightReader::kBufferFloats + kLineFloats];
};

class DotFormat final : public Format {
 public:
  DotFormat(const Problem& problem, const Microkernels& isa)
      : Format(problem, isa, isa.dots, {.step_words = isa.lanes}) {}

  void pack_slab(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
                 const PackedLayout::Slab& slab) const override {
    DotPacker(*this, layout, lowering, args, slab).pack();
  }

  // The lanes past the last channel meet weights of zero, so they must be finite.
  void load(const Work& work, const Row& row, int64_t pixel, char* to, Steps bytes) const override {
    Format::load(work, row, pixel, to, bytes);
    const int64_t spare = wording.words(row.channels) - row.channels;
    for (int64_t i = 0; i < row.pixels && spare > 0; ++i)
      std::fill_n(reinterpret_cast<float*>(to + i * bytes.pixel) + row.channels, spare, 0.F);
  }
};

}  // namespace

Offer plan_dots(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (problem.out_channels >= isa.lanes || problem.in_channels <= problem.out_channels || is_planar(problem.x))
    return "needs a channels-last x, and fewer output channels than a vector and than x have";
  return plan_direct_in(std::make_shared<DotFormat>(problem, isa), target);
}

}  // namespace tilefold::cpu
