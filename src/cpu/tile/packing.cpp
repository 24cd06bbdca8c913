#include "cpu/tile/packing.hpp"

#include <cstdlib>
#include <utility>

#include "core/element.hpp"
#include "cpu/runtime/grid.hpp"

namespace tilefold::cpu {
namespace {

struct Loop {
  int64_t count, from_step, to_step;
};

// Joins the loops that are one in both the source and the destination, and puts the closest in the source last.
void simplify(std::array<Loop, 4>& loops) {
  for (int inner = 3, outer = 2; outer >= 0; --outer) {
    Loop &a = loops[outer], &b = loops[inner];
    if (b.count == 1) {
      std::swap(a, b);
    } else if (a.count == 1 || a.from_step == b.count * b.from_step) {
      b.count *= std::exchange(a.count, 1);
    } else {
      inner = outer;
    }
  }
  for (Loop& loop : loops) {
    if (loop.count > 1 && std::abs(loop.from_step) < std::abs(loops[3].from_step)) std::swap(loop, loops[3]);
  }
}

// The elements of w from the first tap of one pair of channels to its last, or 0 unless the taps fill a fair share of
// them in their own order. Between them lie those that meet only padding.
int64_t span_of_taps(const Problem& problem) {
  constexpr int64_t kMostSpanPerTap = 4;
  int64_t span = 1;
  for (int i = kAxes - 1; i >= 0; --i) {
    if (problem.axes[i].kernel > 1 && problem.w.stride[i] < span) return 0;
    span += (problem.axes[i].kernel - 1) * problem.w.stride[i];
  }
  return span <= kMostSpanPerTap * problem.taps() ? span : 0;
}

}  // namespace

void WeightReader::read(int64_t first_out, int64_t outs, int64_t first_in, int64_t ins, const Index3& first_tap,
                        const Index3& taps, float* to, int64_t pitch) const {
  const Weights& w = problem_.w;
  std::array<Loop, 4> loops{{{ins, w.in_stride, taps[0] * taps[1] * taps[2] * pitch},
                             {taps[0], w.stride[0], taps[1] * taps[2] * pitch},
                             {taps[1], w.stride[1], taps[2] * pitch},
                             {taps[2], w.stride[2], pitch}}};
  simplify(loops);
  const auto bytes = static_cast<int64_t>(element_bytes(w.dtype));
  const int64_t per_group = problem_.out_channels, out_step = per_group == 1 ? w.group_stride : w.out_stride;
  const bool evenly_spaced = w.group_stride == per_group * out_step;
  for (int64_t done = 0; done < outs;) {
    const int64_t group = (first_out + done) / per_group, out = (first_out + done) % per_group;
    const int64_t run = evenly_spaced ? outs : std::min(outs - done, per_group - out);
    const char* start = static_cast<const char*>(args_.w) + bytes * w.offset(group, out, first_in, first_tap);
    for (int64_t i = 0; i < loops[0].count; ++i) {
      for (int64_t j = 0; j < loops[1].count; ++j) {
        for (int64_t k = 0; k < loops[2].count; ++k) {
          isa_.load({w.dtype,
                     start + bytes * (i * loops[0].from_step + j * loops[1].from_step + k * loops[2].from_step),
                     {loops[3].from_step, out_step},
                     to + done + i * loops[0].to_step + j * loops[1].to_step + k * loops[2].to_step,
                     {loops[3].to_step, 1},
                     loops[3].count,
                     run,
                     {}});
        }
      }
    }
    done += run;
  }
  if (!w.has_scale) return;
  const float* scales = args_.w_scale + first_out * w.scale_stride;
  for (int64_t row = 0; row < ins * taps[0] * taps[1] * taps[2]; ++row) {
    for (int64_t out = 0; out < outs; ++out) to[row * pitch + out] *= scales[out * w.scale_stride];
  }
}

void WeightReader::read_bias(int64_t first_out, int64_t outs, float* to) const {
  const Weights& w = problem_.w;
  for (int64_t i = 0; i < outs; ++i)
    to[i] =
        w.has_bias ? static_cast<float>(load_element(w.bias_dtype, args_.bias, (first_out + i) * w.bias_stride)) : 0;
}

void WeightReader::repeat(const float* values, int64_t count, int64_t times, float* to, int64_t width) {
  for (int64_t i = 0; i < times; ++i) std::copy_n(values, count, to + i * count);
  std::fill(to + times * count, to + width, 0.F);
}

void copy_padded(const Microkernels& isa, const float* from, int64_t from_step, float* to, int64_t to_step,
                 int64_t rows, int64_t columns, int64_t width) {
  isa.load({DType::float32, from, {from_step, 1}, to, {to_step, 1}, rows, columns, {}});
  if (columns == width) return;
  for (int64_t row = 0; row < rows; ++row) std::fill_n(to + row * to_step + columns, width - columns, 0.F);
}

PackedLayout::PackedLayout(const Problem& problem, const Lowering& lowering, Pieces blocks, Pieces slabs,
                           PanelShape panels, const Wording& wording)
    : blocks(blocks),
      slabs(slabs),
      panels(panels),
      wording(wording),
      groups(problem.groups * problem.out_channels / blocks.total),
      last_block_(blocks.count() - 1),
      last_slab_(slabs.count() - 1) {
  offsets_.fill({wording.tables * table_words(blocks)});
  for (const Product& product : lowering.products) {
    int64_t run = 1;
    if (product.taps > 0 && wording.run != Run::tap)
      run = wording.run == Run::row ? std::ssize(lowering.axes[2].phases[product.first_phase].taps) : product.taps;
    const auto depth_of = [&](int64_t ins) { return product.taps / run * wording.words(run * ins); };
    terms_.push_back({run, depth_of(slabs.size), depth_of(slabs.size_of(last_slab_))});
    const int64_t rows = 1 + slabs_of(product) * wording.scale_rows + depth(std::ssize(terms_) - 1);
    for (int last = 0; last < 2; ++last) {
      const int64_t columns = product.phases * blocks.size_of(last * last_block_);
      offsets_[last].push_back(offsets_[last].back() + panels.padded(columns) * rows);
    }
  }
  group_floats_ = (blocks.count() - 1) * offsets_[0].back() + offsets_[1].back();
}

std::string PackedLayout::format(const Lowering& lowering) const {
  std::string name = "panels:" + lowering.format();
  for (const int64_t value : {std::ssize(lowering.products), groups, blocks.size, slabs.size, panels.granule,
                              panels.most_granules, wording.step_words, static_cast<int64_t>(wording.run)}) {
    name.append(":").append(std::to_string(value));
  }
  return name;
}

SlabPacker::SlabPacker(const Problem& problem, const PackedLayout& layout, const Lowering& lowering,
                       const PackArgs& args, const PackedLayout::Slab& slab)
    : layout_(layout),
      lowering_(lowering),
      args_(args),
      slab_(slab),
      kernel_(kernel_of(problem)),
      first_out_(slab.group * layout.blocks.total + slab.block * layout.blocks.size),
      outs_(layout.blocks.size_of(slab.block)),
      first_in_(slab.index * layout.slabs.size),
      ins_(layout.slabs.size_of(slab.index)) {}

void SlabPacker::pack_bias(const WeightReader& reader, float* buffer) const {
  reader.read_bias(first_out_, outs_, buffer);
  for (const Product& product : lowering_.products) {
    WeightReader::repeat(buffer, outs_, product.phases, layout_.bias_of(args_, slab_, index_of(product)),
                         layout_.panels.padded(product.phases * outs_));
  }
}

// Packs one slab of one block.
class PackedLayout::Packer : SlabPacker {
 public:
  Packer(const PackedLayout& layout, const Problem& problem, const Lowering& lowering, const Microkernels& isa,
         const PackArgs& args, const Slab& slab)
      : SlabPacker(problem, layout, lowering, args, slab), problem_(problem), isa_(isa), reader_(problem, isa, args) {}

  void pack() {
    if (slab_.index == 0) pack_bias(reader_, buffer_);
    if (const int64_t span = span_of_taps(problem_); should_deal(span)) return deal(span);
    if (!problem_.transposed) return pack_in_order();
    problem_.taps() * outs_ <= WeightReader::kBufferFloats ? pack_through_buffer() : pack_tap_by_tap();
  }

 private:
  static constexpr int64_t kMostPlaces = 1024;  // on the stack

  // Each vector of a panel must hold neighbouring channels of one group and one phase. Where a convolution's taps leave
  // no gaps, `pack_in_order` fills its transpositions better. Only the reader applies scales.
  [[nodiscard]] bool should_deal(int64_t span) const {
    const auto folds = [](const Product& product) { return product.phases > 1 && product.taps > 0; };
    return !problem_.w.has_scale && span > (problem_.transposed ? 1 : problem_.taps()) &&
           span * ceil_div(outs_, isa_.lanes) <= kMostPlaces && layout_.panels.granule == isa_.lanes &&
           layout_.blocks.total == problem_.out_channels &&
           (outs_ % isa_.lanes == 0 || std::ranges::none_of(lowering_.products, folds));
  }

  // Transposes the taps of a vector of channels in registers, from where each goes straight to its own product.
  void deal(int64_t span) const {
    const Weights& w = problem_.w;
    const int64_t lanes = isa_.lanes;
    std::array<DealArgs::Place, kMostPlaces> places;  // NOLINT(*-member-init): filled as far as it is read
    std::fill_n(places.begin(), span * ceil_div(outs_, lanes), DealArgs::Place{});
    lowering_.for_each_product_tap([&](const Product& product, int64_t tap, const Index3& at) {
      float* slab = slab_of(product);
      layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t columns, int64_t width) {
        for (int64_t j = 0; j < columns; j += lanes) {
          const int64_t row = w.offset(0, 0, 0, {at[0], at[1], at[2] + (first + j) / outs_});
          places[(first + j) % outs_ / lanes * span + row] = {slab + first * ins_ * product.taps + tap * width + j,
                                                              product.taps * width};
        }
      });
    });
    // Where each output channel is a stream of its own, one vector of them is as many as the hardware can follow.
    const int64_t step = std::abs(w.out_stride) < std::abs(w.in_stride) ? outs_ : lanes;
    for (int64_t out = 0; out < outs_; out += step) {
      const int64_t offset = w.offset(slab_.group, slab_.block * layout_.blocks.size + out, first_in_, {});
      isa_.deal({w.dtype, static_cast<const char*>(args_.w) + offset * static_cast<int64_t>(element_bytes(w.dtype)),
                 ins_, w.in_stride, std::min(step, outs_ - out), w.out_stride, span, &places[out / lanes * span]});
    }
  }

  // A convolution has one product, whose taps are the kernel's in their own order: each panel is a box of the weights.
  void pack_in_order() const {
    const Product& product = lowering_.products[0];
    const int64_t depth = ins_ * product.taps;
    float* slab = slab_of(product);
    layout_.panels.for_each(outs_, [&](int64_t first, int64_t columns, int64_t width) {
      if (columns < width) std::fill_n(slab + first * depth, depth * width, 0.F);
      reader_.read(first_out_ + first, columns, first_in_, ins_, {}, kernel_, slab + first * depth, width);
    });
  }

  void pack_through_buffer() {
    const int64_t per_in = problem_.taps() * outs_;
    const Pieces pieces = Pieces::even(ins_, WeightReader::kBufferFloats / per_in, 1);
    for (int64_t in = 0; in < ins_; in += pieces.size) {
      const int64_t count = std::min(pieces.size, ins_ - in);
      reader_.read(first_out_, outs_, first_in_ + in, count, {}, kernel_, buffer_);
      lowering_.for_each_product_tap([&](const Product& product, int64_t tap, const Index3& at) {
        place(product, tap, buffer_ + ((at[0] * kernel_[1] + at[1]) * kernel_[2] + at[2]) * outs_, per_in, in, count);
      });
    }
  }

  // For kernels so large that one input channel's weights overflow the buffer.
  void pack_tap_by_tap() {
    for (int64_t in = 0; in < ins_; ++in) {
      lowering_.for_each_product_tap([&](const Product& product, int64_t tap, const Index3& at) {
        reader_.read(first_out_, outs_, first_in_ + in, 1, at, {1, 1, product.phases}, buffer_);
        place(product, tap, buffer_, 0, in, 1);
      });
    }
  }

  // Copies one tap's columns, for `count` input channels from `in` on, into the product's panels.
  void place(const Product& product, int64_t tap, const float* from, int64_t from_step, int64_t in, int64_t count) {
    float* slab = slab_of(product);
    layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t own, int64_t width) {
      copy_padded(isa_, from + first, from_step, slab + first * ins_ * product.taps + (in * product.taps + tap) * width,
                  product.taps * width, count, own, width);
    });
  }

  const Problem& problem_;
  const Microkernels& isa_;
  WeightReader reader_;
  alignas(kLineBytes) float buffer_[WeightReader::kBufferFloats];
};

void PackedLayout::pack(const Problem& problem, const Lowering& lowering, const Microkernels& isa, const PackArgs& args,
                        const Slab& slab) const {
  Packer(*this, problem, lowering, isa, args, slab).pack();
}

}  // namespace tilefold::cpu
