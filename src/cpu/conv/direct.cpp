// The direct algorithm: an implicit matrix product with vectors along the output channels.
//
// Inputs are broadcast one at a time, so the staged tile simply keeps x's own order, channels-last or channels-first.
// Where no tap meets the padding and x is channels-last float already, nothing is staged at all.
#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu {
namespace {

// Output channels in a block: the widest panel of any instruction set, and four cache lines of each pixel of y.
constexpr int64_t kDirectBlockChannels = 64;

class DirectKernel final : public TiledKernel {
 public:
  DirectKernel(const Problem& problem, const Microkernels& isa, PhaseForm form)
      : TiledKernel(problem, isa, form,
                    {.blocks = Pieces::even(problem.out_channels, kDirectBlockChannels, isa.lanes),
                     .panels = {isa.lanes, isa.dot.panel_vectors},
                     .fold = true,
                     .strided_window = true,
                     .in_slabs = true}),
        in_place_(can_read_in_place()),
        planar_(is_planar(problem.x)) {}

 private:
  [[nodiscard]] bool can_read_in_place() const {
    // Pixels a whole page apart would all fall into one set of the first-level cache.
    constexpr int64_t kPageFloats = 1024;
    const Operand& x = problem_.x;
    for (int i = 0; i < kAxes; ++i) {
      const LoweredAxis& axis = lowering_.axes[i];
      if (axis.min_offset < 0 || (axis.positions - 1) * axis.in_step + axis.max_offset >= problem_.axes[i].in)
        return false;
    }
    return reads_plainly(problem_) && x.stride[2] * lowering_.axes[2].in_step % kPageFloats != 0;
  }

  [[nodiscard]] double slab_floats(const Index5& size) const {
    const double pixels = halo_.pixels(size);
    return planar_ ? (pixels + 2 * kLineFloats) * real(layout_.slabs.size)
                   : pixels * real(spread_pitch(layout_.slabs.size));
  }

  // All slabs stay staged if a second product will read them and they fit in the cache. Otherwise they take turns.
  [[nodiscard]] bool keeps_slabs(const Index5& size) const {
    const bool reread = size[kColumns] > 1 || lowering_.products.size() > lowering_.units.size();
    return layout_.slabs.count() == 1 ||
           (reread && slab_floats(size) * real(layout_.slabs.count()) * sizeof(float) <= cache_budget());
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    const double rows = real(positions_in(size)), slabs = real(layout_.slabs.count());
    const double channels = real(layout_.blocks.total) / real(layout_.blocks.count());
    double cycles = writes_plainly_ && lowering_.form == PhaseForm::aligned ? 0 : store_cycles(size, true),
           products = 0;
    for (const Kind& kind : kinds_) {
      const int64_t vectors = ceil_div(kind.phases * layout_.blocks.size, isa_.lanes);
      const double panels = real(ceil_div(vectors, isa_.dot.panel_vectors)),
                   depth = real(kind.taps * layout_.slabs.total);
      cycles += kind.count * slabs * panels * product_cycles(isa_.dot, rows, real(vectors) / panels, depth / slabs) *
                channels / real(layout_.blocks.size);
      products += kind.taps > 0 ? kind.count : 0;
    }
    const bool keeps = keeps_slabs(size);
    const double stagings = keeps ? groups_in(size) : products * real(size[kColumns]);
    cycles = cycles * real(size[kColumns]) + 2 * rows;
    if (!in_place_) cycles += stagings * slabs * stage_cycles(size, !planar_, layout_.slabs.size);
    return {cycles, slab_floats(size) * (keeps ? slabs : 1), rows * real(unit_phases_ * layout_.blocks.size),
            stagings * halo_.pixels(size) * real(problem_.in_channels)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    const Operand& x = problem_.x;
    keeps_ = keeps_slabs(size);
    if (in_place_) {
      position_steps_[kImages] = x.batch_stride;
      for (int i = 0; i < kAxes; ++i)
        position_steps_[kZ + i] = lowering_.axes[i].positions > 1 ? x.stride[i] * lowering_.axes[i].in_step : 0;
      steps_ = step_table(1, [&](auto z, auto y, auto at) { return x.offset(0, 0, {z.offset, y.offset, at.offset}); });
    } else {
      const int64_t pixels = size[kImages] * halo_.pitch()[kImages], slab = layout_.slabs.size;
      tile_steps_ = planar_ ? Steps{1, spread_pitch(round_up(pixels, kLineFloats))} : Steps{spread_pitch(slab), 1};
      slab_floats_ = planar_ ? slab * tile_steps_.channel : pixels * tile_steps_.pixel;
      for (int axis = kImages; axis <= kX; ++axis) position_steps_[axis] = halo_.pitch()[axis] * tile_steps_.pixel;
      position_steps_[kX] *= halo_.axis(2).position_step();
      steps_ = step_table(tile_steps_.channel, [&](auto... taps) { return halo_.place(taps...) * tile_steps_.pixel; });
      tile_ = scratch.add<float>(slab_floats_ * (keeps_ ? layout_.slabs.count() : 1));
    }
    rows_ = scratch.add<int64_t>(positions_in(size));
    output_rows_ = scratch.add<int64_t>(positions_in(size));
    sums_ = scratch.add<float>(positions_in(size) * unit_phases_ * layout_.blocks.size);
  }

  static void list_rows(const Index5& size, const Index5& step, int64_t* rows) {
    for_each_position(size, step, [&](int64_t offset) { *rows++ = offset; });
  }

  // Where the first position finds a slab of the group's inputs. `fresh` says that a kept slab is not staged yet.
  const float* input(const Work& work, int64_t group, int64_t slab, bool fresh) const {
    const int64_t channel = group * problem_.in_channels + slab * layout_.slabs.size;
    if (in_place_) {
      int64_t offset = channel;
      for (int axis = kImages; axis <= kX; ++axis) offset += work.box.first[axis] * position_steps_[axis];
      return static_cast<const float*>(work.args.x) + offset;
    }
    float* tile = tile_.in(work.scratch) + (keeps_ ? slab * slab_floats_ : 0);
    if (!fresh && keeps_) return tile;
    halo_.for_each_row(work.box, channel, layout_.slabs.size_of(slab), [&](const Row& row, int64_t pixel) {
      work.io.load(row, tile + pixel * tile_steps_.pixel, tile_steps_);
    });
    return tile;
  }

  // Sums one product into `sums` or, if given, leaves the last of it in `output`.
  void multiply(Work& work, const Column& column, const Product& product, float* sums, float* output) const {
    const int64_t columns = product.phases * column.channels, step = column.unit.phases * column.channels;
    const float *bias = weights_of(work, column, product), *weights = bias + layout_.panels.padded(columns);
    ProductArgs call{};
    call.rows = rows_.in(work.scratch);
    call.row_count = positions_in(work.box.size);
    call.c_step = step;
    call.bounds = output_bounds(problem_);
    if (product.taps == 0) return copy_padded(isa_, bias, 0, sums, step, call.row_count, columns, columns);
    for (int64_t slab = 0, slabs = layout_.slabs.count(); slab < slabs; ++slab) {
      call.a = input(work, column.group, slab, work.staged != column.group);
      const int64_t depth = layout_.slabs.size_of(slab) * product.taps;
      layout_.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
        call.columns = count;
        for (int64_t k = 0; k < depth; k += kLongestSum) {
          const bool opens = slab == 0 && k == 0,
                     leaves = output != nullptr && slab == slabs - 1 && k + kLongestSum >= depth;
          call.steps = steps_.data() + product.first_tap * layout_.slabs.size + k;
          call.depth = std::min(kLongestSum, depth - k);
          call.b = weights;
          call.addend = (opens ? bias : sums) + first;
          call.addend_step = opens ? 0 : step;
          call.c = (leaves ? output : sums) + first;
          call.c_rows = leaves ? output_rows_.in(work.scratch) : nullptr;
          weights += call.depth * width;
          call.lookahead = work.queue.take(call.depth * width, weights, streams_weights_ ? call.depth * width : 0);
          isa_.dot.multiply_panel(call);
        }
      });
    }
    work.staged = column.group;
  }

  void compute(Work& work, const Column& column) const override {
    if (work.staged < 0) {
      list_rows(work.box.size, position_steps_, rows_.in(work.scratch));
      if (writes_plainly_) list_rows(work.box.size, output_steps_, output_rows_.in(work.scratch));
    }
    float *sums = sums_.in(work.scratch), *output = plain_output(work, column);
    for (const Product& product : lowering_.products_of(column.unit)) {
      const int64_t phase = product.first_phase - column.unit.phase[2];
      multiply(work, column, product, sums + phase * column.channels,
               output != nullptr ? output + phase * problem_.y.stride[2] : nullptr);
    }
    if (output == nullptr) store_sums(work, column, sums, column.channels);
  }

  bool in_place_, planar_, keeps_ = false;
  Steps tile_steps_{};
  int64_t slab_floats_ = 0;
  Index5 position_steps_{};
  std::vector<int64_t> steps_;
  ScratchLayout::Part<float> tile_, sums_;
  ScratchLayout::Part<int64_t> rows_, output_rows_;
};

bool is_pointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.in == axis.out;
}

}  // namespace

Offer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target) {
  return TiledKernel::plan<DirectKernel>(problem, isa, target);
}

// A 1x1 layer has no geometry: its pixels are one long row, which makes it a plain matrix product.
Offer plan_pointwise(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (!std::ranges::all_of(problem.axes, is_pointwise)) return "needs a kernel of 1, a stride of 1 and no padding";
  Problem flat = problem;
  for (Operand* tensor : {&flat.x, &flat.y, &flat.residual}) {
    int64_t step = 0, pixels = 1;
    for (int i = kAxes - 1; i >= 0; --i) {
      if (pixels == 1) step = tensor->stride[i];
      if (problem.axes[i].in > 1 && tensor->stride[i] != step * pixels)
        return "needs evenly spaced pixels in each image";
      pixels *= problem.axes[i].in;
    }
    tensor->stride = {0, 0, step};
  }
  flat.axes = {Axis{}, Axis{}, Axis{.in = problem.in_pixels(), .out = problem.in_pixels()}};
  return plan_direct(flat, isa, target);
}

}  // namespace tilefold::cpu
