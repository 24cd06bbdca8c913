#include "cpu/conv/winograd/weights.hpp"

#include "cpu/runtime/grid.hpp"

namespace tilefold::cpu::winograd {
namespace {

// Input channels in one packing task: enough to write each point's panel in runs of whole pages.
constexpr int64_t kTaskChannels = 32;
// Of late weights: enough to read each filter in runs of whole pages.
constexpr int64_t kLateTaskChannels = 128;

// The z transform expands a piece's taps in place. One z point at a time, the y transform then fills a second part.
int64_t buffer_rows(const std::array<Cover, kAxes>& covers) {
  return (int64_t{covers[0].points} * covers[1].taps + covers[1].points) * covers[2].taps;
}

}  // namespace

WeightLayout::WeightLayout(const Arithmetic& arithmetic, const Scheme& scheme, Pieces blocks, bool late)
    : blocks(blocks),
      slabs(Pieces::even(scheme.in_channels, late ? kLateTaskChannels : kTaskChannels, 1)),
      panels{arithmetic.dot.lanes, arithmetic.dot.panel_vectors},
      taps(arithmetic.problem, *scheme.lowering, blocks, {scheme.in_channels, scheme.in_channels}, panels),
      late_(late),
      groups_(arithmetic.problem.groups),
      in_channels_(scheme.in_channels),
      header_floats_(arithmetic.header_floats()),
      tap_floats_(arithmetic.exact ? 0 : taps.floats()) {
  unit_offsets_.push_back(0);
  tally_offsets_.push_back(0);
  for (const Unit& unit : scheme.lowering->units) {
    int64_t whole = 0, last = 0;
    for (const Product& product : scheme.lowering->products_of(unit)) {
      products.emplace_back(scheme, unit, product);
      tally_rows_.push_back(arithmetic.exact ? 0 : kTapRows + 2 * product.taps);
      tally_offsets_.push_back(tally_offsets_.back() +
                               panels.padded(product.phases * blocks.size) * slabs.count() * tally_rows_.back());
      whole += product_floats(std::ssize(products) - 1, product.phases * blocks.size);
      last += product_floats(std::ssize(products) - 1, product.phases * blocks.size_of(blocks.count() - 1));
    }
    block_floats_.push_back(whole);
    unit_offsets_.push_back(unit_offsets_.back() + (blocks.count() - 1) * whole + last);
  }
}

bool WeightLayout::fits(const std::array<Cover, kAxes>& covers, const ProductKernels& dot) {
  return buffer_rows(covers) * dot.lanes * dot.panel_vectors <= WeightReader::kBufferFloats;
}

// Packs some input channels of one block.
class WeightLayout::Packer {
 public:
  Packer(const WeightLayout& layout, const Arithmetic& arithmetic, const Lowering& lowering, const PackArgs& args,
         int64_t group, int64_t block)
      : layout_(layout),
        lowering_(lowering),
        arithmetic_(arithmetic),
        args_(args),
        packed_(static_cast<float*>(args.packed)),
        group_(group),
        block_(block),
        first_out_(group * arithmetic.problem.out_channels + block * layout.blocks.size),
        outs_(layout.blocks.size_of(block)),
        per_in_(arithmetic.problem.taps() * outs_) {}

  void pack(int64_t first_in, int64_t ins) {
    if (first_in == 0) {
      arithmetic_.read_bias(args_, first_out_, outs_, source_);
      for_each_product([&](const Unit&, const Product& product, float* to) {
        WeightReader::repeat(source_, outs_, product.phases, to, layout_.panels.padded(product.phases * outs_));
      });
    }
    if (layout_.late_ && !arithmetic_.problem.transposed) return read_taps(first_in, ins);
    const int64_t step = Pieces::even(ins, WeightReader::kBufferFloats / per_in_, 1).size;
    for (int64_t in = first_in; in < first_in + ins; in += step) {
      const int64_t count = std::min(step, first_in + ins - in);
      arithmetic_.read_weights(args_, first_out_, outs_, in, count, source_);
      for_each_product([&](const Unit& unit, const Product& product, float* to) {
        if (!layout_.late_) place(unit, product, to, in, count);
        if (!arithmetic_.exact) keep_taps(unit, product, in, count);
      });
    }
  }

  void tally(int64_t slab) const {
    // A block of this many floats is read tap by tap, and should stay in the first-level cache meanwhile.
    constexpr int64_t kTallyFloats = 6144;
    const int64_t first_in = slab * layout_.slabs.size, end = first_in + layout_.slabs.size_of(slab);
    for (int64_t index = 0; index < std::ssize(lowering_.products); ++index) {
      const Product& product = lowering_.products[index];
      layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t, int64_t width) {
        const int64_t floats = layout_.tally_rows_[index] * width, per_in = product.taps * width;
        const int64_t step = std::max<int64_t>(kTallyFloats / per_in, 4);
        const float* panel = taps_of(product) + first * layout_.in_channels_ * product.taps;
        float* to = packed_ + layout_.tallies_offset(group_, block_, index, first) + slab * floats;
        std::fill_n(to, floats, 0.F);
        for (int64_t in = first_in; in < end; in += step)
          arithmetic_.isa.tally({panel + in * per_in, std::min(step, end - in), product.taps, width, to});
      });
    }
  }

 private:
  // Some rows of one panel, for every point.
  struct Part {
    const PointProducts& points;
    float* weights;  // the product's
    int64_t padded_columns, first_column, columns, width, first_in, ins;
  };

  template <class Visit>
  void for_each_product(Visit visit) const {
    for (const Unit& unit : lowering_.units) {
      float* to = packed_ + layout_.offset(group_, &unit - lowering_.units.data(), block_);
      for (const Product& product : lowering_.products_of(unit)) {
        visit(unit, product, to);
        to += layout_.product_floats(&product - lowering_.products.data(), product.phases * outs_);
      }
    }
  }

  void place(const Unit& unit, const Product& product, float* start, int64_t first_in, int64_t ins) {
    const PointProducts& points = layout_.products[&product - lowering_.products.data()];
    const int64_t padded = layout_.panels.padded(product.phases * outs_);
    layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t columns, int64_t width) {
      const int64_t step = Pieces::even(ins, WeightReader::kBufferFloats / buffer_rows(points.covers) / width, 1).size;
      for (int64_t in = 0; in < ins; in += step) {
        const Part part{points, start + padded, padded, first, columns, width, first_in + in, std::min(step, ins - in)};
        int64_t index = 0;
        for_each_index(points.piece_counts(), [&](const Index3& piece) {
          gather(unit, product, part, piece, source_ + in * per_in_);
          transform(part, index++);
        });
      }
    });
  }

  [[nodiscard]] float* taps_of(const Product& product) const {
    return packed_ + layout_.taps_offset() + layout_.taps.offset(group_, block_, &product - lowering_.products.data()) +
           layout_.panels.padded(product.phases * outs_);
  }

  // A convolution has one product, and each of its panels is a box of the weights.
  void read_taps(int64_t first_in, int64_t ins) const {
    const Product& product = lowering_.products[0];
    layout_.panels.for_each(outs_, [&](int64_t first, int64_t columns, int64_t width) {
      float* to = taps_of(product) + (first * layout_.in_channels_ + first_in * width) * product.taps;
      if (columns < width) std::fill_n(to, ins * product.taps * width, 0.F);
      WeightReader(arithmetic_.given, arithmetic_.isa, args_)
          .read(first_out_ + first, columns, first_in, ins, {}, kernel_of(arithmetic_.problem), to, width);
    });
  }

  void keep_taps(const Unit& unit, const Product& product, int64_t first_in, int64_t ins) const {
    const Index3 kernel = kernel_of(arithmetic_.problem);
    float* start = taps_of(product);
    layout_.panels.for_each(product.phases * outs_, [&](int64_t first, int64_t columns, int64_t width) {
      float* to = start + (first * layout_.in_channels_ + first_in * width) * product.taps;
      if (!arithmetic_.problem.transposed)
        return copy_padded(arithmetic_.isa, source_ + first, outs_, to, width, ins * product.taps, columns, width);
      lowering_.for_each_tap(unit, product, [&](const Tap& z, const Tap& y, const Tap& x) {
        const int64_t tap = (z.index * kernel[1] + y.index) * kernel[2] + x.index;
        copy_padded(arithmetic_.isa, source_ + tap * outs_ + first, per_in_, to, product.taps * width, ins, columns,
                    width);
        to += width;
      });
    });
  }

  // Copies a piece's taps into the buffer as [z][y][x][in][column], with zeros for those that it lacks.
  void gather(const Unit& unit, const Product& product, const Part& part, const Index3& index, const float* source) {
    const auto& covers = part.points.covers;
    const std::array pieces{covers[0].piece(index[0]), covers[1].piece(index[1]), covers[2].piece(index[2])};
    float* to = buffer_;
    for_each_index({covers[0].taps, covers[1].taps, covers[2].taps}, [&](const Index3& tap) {
      int64_t at = 0;
      bool lacks = false;
      for (int i = 0; i < kAxes && !lacks; ++i) {
        lacks = tap[i] >= pieces[i].taps;
        if (!lacks)
          at = at * arithmetic_.problem.axes[i].kernel +
               lowering_.taps_of(unit, product, i)[pieces[i].first_tap + tap[i] * covers[i].tap_step].index;
      }
      if (lacks) {
        std::fill_n(to, part.ins * part.width, 0.F);
      } else {
        copy_padded(arithmetic_.isa, source + at * outs_ + part.first_column, per_in_, to, part.width, part.ins,
                    part.columns, part.width);
      }
      to += part.ins * part.width;
    });
  }

  // Where a piece's rows go for this point; null if it does not reach the point.
  [[nodiscard]] float* destination(const Part& part, int64_t point, int64_t piece) const {
    const int64_t first = part.points.first_term[point], count = part.points.first_term[point + 1] - first;
    const int64_t *pieces = part.points.pieces.data() + first, *found = std::find(pieces, pieces + count, piece);
    if (found == pieces + count) return nullptr;
    const int64_t channels = layout_.in_channels_;
    return part.weights + (first * part.padded_columns + count * part.first_column) * channels +
           ((found - pieces) * channels + part.first_in) * part.width;
  }

  void transform(const Part& part, int64_t piece) {
    const auto& [z, y, x] = part.points.covers;
    const int64_t row = part.ins * part.width, line = x.taps * row, plane = y.taps * line;
    float* lines = buffer_ + z.points * plane;
    const auto apply = [&](const Cover& cover, float* from, int64_t floats, auto to) {
      TransformArgs args{{}, {}, {1, 0, 0}, {1, 0, 0}, floats};
      for (int i = 0; i < cover.taps; ++i) args.from[i] = from + i * floats;
      for (int i = 0; i < cover.points; ++i) args.to[i] = to(i);
      arithmetic_.dot.winograd(cover.outputs, cover.taps).weights(args);
    };
    if (z.points > 1) apply(z, buffer_, plane, [&](int i) { return buffer_ + i * plane; });
    for (int64_t i = 0, point = 0; i < z.points; ++i) {
      apply(y, buffer_ + i * plane, line, [&](int j) { return lines + j * line; });
      for (int64_t j = 0; j < y.points; ++j, point += x.points) {
        apply(x, lines + j * line, row, [&](int k) {
          float* to = destination(part, point + k, piece);
          return to != nullptr ? to : lines + j * line;
        });
      }
    }
  }

  const WeightLayout& layout_;
  const Lowering& lowering_;
  const Arithmetic& arithmetic_;
  const PackArgs& args_;
  float* packed_;
  int64_t group_, block_, first_out_, outs_, per_in_;
  alignas(kLineBytes) float source_[WeightReader::kBufferFloats];
  alignas(kLineBytes) float buffer_[WeightReader::kBufferFloats];
};

void WeightLayout::pack(const Arithmetic& arithmetic, const Lowering& lowering, const PackArgs& args) const {
  run_evenly(*args.context.executor, groups_ * blocks.count() * slabs.count(), real(floats()), [&](int64_t task) {
    const int64_t block = task / slabs.count(), slab = task % slabs.count();
    Packer packer(*this, arithmetic, lowering, args, block / blocks.count(), block % blocks.count());
    packer.pack(slab * slabs.size, slabs.size_of(slab));
    if (!arithmetic.exact) packer.tally(slab);
  });
}

}  // namespace tilefold::cpu::winograd
