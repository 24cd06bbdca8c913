// The driver of the direct, planar, tapwise and depthwise algorithms, in every number format: halo tiles over the phase
// lowering.
//
// A task stages the input of a box of positions once, as its Format's words. For each of its columns, which are a unit
// of the lowering for one block of output channels, it sums every tap into a tile of sums and stores that through the
// epilogue. The algorithms differ in which axis their vectors run along.
//
// Where weights serve one call and few positions, writing them out packed and reading them back costs more than the
// products. Such weights are late: a task packs a slab at a time for itself, while it prefetches the next.
#pragma once

#include <memory>

#include "cpu/conv/format.hpp"

namespace tilefold::cpu {

class TiledKernel : public Kernel {
 public:
  /// The best of the phase forms, tiled for the target.
  template <class Derived, class Numbers>
  static Offer plan(const std::shared_ptr<Numbers>& format, const Target& target) {
    const Problem& problem = format->problem;
    if (const char* reason = cannot_tile(problem)) return reason;
    if (format->wording.per_word == 1 && is_beaten(least_product_cycles(problem, format->isa), target)) return kBeaten;
    std::unique_ptr<TiledKernel> best;
    for (const PhaseForm form : phase_forms(problem)) {
      std::unique_ptr<TiledKernel> kernel = std::make_unique<Derived>(format, form);
      kernel->grid_ = kernel->search(kRatedWorkers, kMaxScratchBytes);
      if (!best || kernel->grid_.cycles < best->grid_.cycles) best = std::move(kernel);
    }
    if (best->grid_.cycles == kDoesNotFit) return kNoTaskFits;
    if (is_beaten(best->grid_.cycles, target)) return kBeaten;
    best->settle(target);
    return best;
  }

  [[nodiscard]] Needs needs() const override;
  void pack(const PackArgs& args) const override { format_->pack(layout_, lowering_, args); }
  void run(const RunArgs& args) const final;
  void pack_and_run(const PackArgs& weights, const RunArgs& args) const final;
  [[nodiscard]] const Grid& grid() const { return grid_; }

 protected:
  using Column = Format::Column;
  using Work = Format::Work;
  using Output = Format::Output;

  struct Shape {
    Pieces blocks;
    PanelShape panels;
    bool fold;            ///< see Lowering
    bool strided_window;  ///< see HaloAxis
    bool in_slabs;        ///< whether a sum of floats over input channels is cut up
  };

  /// What one task of some size takes.
  struct Demand {
    double cycles;      ///< with everything in the cache
    double tile_words;  ///< of staged input
    double sum_words;
    double inputs;  ///< elements read from x
  };

  TiledKernel(const std::shared_ptr<Format>& format, PhaseForm form, const Shape& shape);

  [[nodiscard]] virtual Demand demand(const Index5& size) const = 0;
  /// Lays out tables and scratch memory for tasks of up to this size.
  virtual void prepare(const Index5& size, ScratchLayout& scratch) = 0;
  /// Computes and stores one column of the work's box.
  virtual void compute(Work& work, const Column& column) const = 0;
  /// Runs one call of `sum_slab`, whose weights are `words` long. The default takes it as a panel.
  virtual void multiply(Work& work, ProductArgs& call, int64_t words) const;

  [[nodiscard]] int64_t index_of(const Product& product) const { return &product - lowering_.products.data(); }
  [[nodiscard]] const float* weights_of(const Work& work, const Column& column, const Product& product) const {
    return static_cast<const float*>(work.args.packed) + layout_.offset(column.group, column.block, index_of(product));
  }
  /// The first input channel that the column reads, and their count.
  [[nodiscard]] std::pair<int64_t, int64_t> inputs_of(const Column& column) const;
  /// A distance as `ProductArgs` counts it.
  [[nodiscard]] int64_t as_offset(int64_t bytes) const { return bytes * dot_.offset_unit / kWordBytes; }

  /// Fills `steps_`. `places` has a place for each tap of the lowering, in units of `bytes.pixel`, and the words of a
  /// run lie `bytes.channel` apart.
  void list_steps(const std::vector<int64_t>& places, Steps bytes);
  /// Sums one slab of a product, panel by panel. `call` has the rows, and the places of the first column's inputs and
  /// sums. From one column to the next those move by `a_bytes` and `c_words`. If `y` is given, the last slab's sums end
  /// there instead.
  void sum_slab(Work& work, const Column& column, const Product& product, int64_t slab, ProductArgs call,
                int64_t a_bytes, int64_t c_words, char* y) const;

  /// Calls `visit(offset)` for each position of a box.
  template <class Visit>
  static void for_each_position(const Index5& size, const Index5 step, Visit visit) {
    for (int64_t n = 0; n < size[kImages]; ++n) {
      for (int64_t z = 0; z < size[kZ]; ++z) {
        for (int64_t y = 0; y < size[kY]; ++y) {
          const int64_t line = n * step[kImages] + z * step[kZ] + y * step[kY];
          for (int64_t x = 0, end = size[kX]; x < end; ++x) visit(line + x * step[kX]);
        }
      }
    }
  }

  /// Calls `visit(output)` for each row of y that the column has in the box.
  template <class Visit>
  void for_each_output(const Box& box, const Column& column, Visit visit) const {
    const auto output = [&](int axis, int64_t i) {
      const LoweredAxis& lowered = lowering_.axes[axis];
      return (box.first[kZ + axis] + i) * lowered.out_step + lowered.phases[column.unit.phase[axis]].first_output;
    };
    const int64_t phases = column.unit.phases, run = phases == lowering_.axes[2].out_step ? box.size[kX] : 1;
    for (int64_t n = 0, line = 0; n < box.size[kImages]; ++n) {
      for (int64_t z = 0; z < box.size[kZ]; ++z) {
        for (int64_t y = 0; y < box.size[kY]; ++y, ++line) {
          for (int64_t x = 0; x < box.size[kX]; x += run) {
            const Index3 at{output(0, z), output(1, y), output(2, x)};
            visit(Output{{box.first[kImages] + n, at, run * phases, 1, column.first_channel, column.channels},
                         line,
                         x * phases});
          }
        }
      }
    }
  }

  /// Where in y the column's first output goes, if microkernels may write all of them there; else null.
  [[nodiscard]] char* plain_output(const Work& work, const Column& column) const;
  /// Stores sums that lie as [position][phase][pitch].
  void store_sums(const Work& work, const Column& column, float* sums, int64_t pitch) const;

  /// For kernels with vectors along the channels: makes room for `compute_by_channels`, whose rows are positions that
  /// lie `bytes` apart.
  void prepare_rows(const Index5& size, const Index5& bytes, ScratchLayout& scratch);
  /// Computes and stores a column. `input(product, slab)` gives the first position's operands, which move by `a_bytes`
  /// from one column to the next.
  template <class Input>
  void compute_by_channels(Work& work, const Column& column, int64_t a_bytes, Input input) const {
    ProductArgs call = open_rows(work, column);
    char* y = plain_output(work, column);
    for (const Product& product : lowering_.products_of(column.unit)) {
      const int64_t phase = product.first_phase - column.unit.phase[2];
      call.c = sums_.in(work.scratch) + phase * column.channels;
      for (int64_t slab = 0, slabs = layout_.slabs_of(product); slab < slabs; ++slab) {
        call.a = product.taps > 0 ? input(product, slab) : work.scratch;
        sum_slab(work, column, product, slab, call, product.taps > 0 ? a_bytes : 0, 1,
                 y != nullptr ? y + phase * problem_.y.stride[2] * y_bytes_ : nullptr);
      }
    }
    if (y == nullptr) store_sums(work, column, sums_.in(work.scratch), column.channels);
  }

  /// Of one column.
  [[nodiscard]] double store_cycles(const Index5& size, bool channels_last) const;
  [[nodiscard]] double stage_cycles(const Index5& size, bool channels_last, int64_t channels) const;
  /// How many groups' inputs a task of this size reads.
  [[nodiscard]] double groups_in(const Index5& size) const;

  /// The products of a mean column, for estimates: so many with these phases, and words in all slabs.
  struct Kind {
    double count;
    int64_t phases, depth;
  };

  std::shared_ptr<Format> format_;
  const Problem& problem_;
  const Microkernels& isa_;
  const ProductKernels& dot_;
  Lowering lowering_;
  PackedLayout layout_;
  Halo halo_;
  std::vector<Kind> kinds_;
  int64_t unit_phases_;
  bool writes_plainly_ = true;  ///< at least for the boxes that lie within y
  Index5 output_steps_{};       ///< in y, between neighbouring positions
  /// Whether a task's weights come from beyond the core's own cache, and so are worth prefetching.
  bool streams_weights_ = false;
  bool may_be_late_ = false;  ///< whether the algorithm reads its weights by `sum_slab` alone
  bool prefetches_ = false;   ///< whether a Work's queue has room for lines
  /// For each product, from its entry of `first_steps_` on: the offset of each step of a slab from a row's start.
  std::vector<int64_t> steps_, first_steps_;
  ScratchLayout::Part<float> sums_;

 private:
  [[nodiscard]] Column column(int64_t index) const;
  [[nodiscard]] ProductArgs open_rows(const Work& work, const Column& column) const;
  [[nodiscard]] double weight_bytes(const Index5& size) const;
  [[nodiscard]] double task_cycles(const Index5& size, int64_t scratch_bytes, bool late) const;
  [[nodiscard]] int64_t slab_floats() const;
  [[nodiscard]] Grid search(int workers, int64_t scratch_bytes, bool late = false) const;
  void settle(Target target);
  const float* pack_late(Work& work, const Column& column, int64_t slab) const;
  void run_task(const RunArgs& args, const PackArgs* late, int64_t task, char* scratch) const;

  int64_t x_bytes_, y_bytes_;  // of an element
  Grid grid_;
  bool late_ = false;
  double seconds_ = 0;
  Schedule schedule_;
  Index5 row_steps_{};
  ScratchLayout::Part<const char*> lines_;
  ScratchLayout::Part<float> late_slab_;
  ScratchLayout::Part<int64_t> rows_, y_rows_;
};

}  // namespace tilefold::cpu
