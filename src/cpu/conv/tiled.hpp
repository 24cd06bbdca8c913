// What the direct, planar, tapwise and depthwise algorithms share: halo tiles over the phase lowering.
//
// A task stages the input of a box of positions once, as float. For each of its columns, which are a unit of the
// lowering for one block of output channels, it sums every tap into a tile of sums and stores that through the
// epilogue. The algorithms differ in which axis their vectors run along.
#pragma once

#include <memory>
#include <optional>

#include "cpu/runtime/cost.hpp"
#include "cpu/tile/halo.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu {

class TiledKernel : public Kernel {
 public:
  /// The best of the phase forms, tiled for the target.
  template <class Derived, class Isa, class... More>
  static Offer plan(const Problem& problem, const Isa& isa, const Target& target, More... more) {
    if (const char* reason = cannot_tile(problem)) return reason;
    if constexpr (std::is_same_v<Isa, Microkernels>) {
      if (is_beaten(least_product_cycles(problem, isa), target)) return kBeaten;
    }
    std::unique_ptr<TiledKernel> best;
    for (const PhaseForm form : phase_forms(problem)) {
      std::unique_ptr<TiledKernel> kernel = std::make_unique<Derived>(problem, isa, form, more...);
      kernel->grid_ = kernel->search(kRatedWorkers, kMaxScratchBytes);
      if (!best || kernel->grid_.cycles < best->grid_.cycles) best = std::move(kernel);
    }
    if (best->grid_.cycles == kDoesNotFit) return kNoTaskFits;
    if (is_beaten(best->grid_.cycles, target)) return kBeaten;
    best->settle(target);
    return best;
  }

  [[nodiscard]] Needs needs() const override;
  void pack(const PackArgs& args) const override { layout_.pack(problem_, lowering_, isa_, args); }
  void run(const RunArgs& args) const final;
  [[nodiscard]] const Grid& grid() const { return grid_; }

 protected:
  /// The usual terms of one call of a microkernel. The weights of many more leave the cache between rows.
  static constexpr int64_t kDepth = 512;

  struct Shape {
    Pieces blocks;
    PanelShape panels;
    bool fold;            ///< see Lowering
    bool strided_window;  ///< see HaloAxis
    bool in_slabs;        ///< whether the sum over input channels is cut up
  };

  struct Column {
    int64_t group;  ///< 0 where blocks span the groups
    int64_t block;
    const Unit& unit;
    int64_t first_channel, channels;
  };

  struct Work {
    const RunArgs& args;
    TensorIo io;
    char* scratch;
    LineQueue queue;
    Box box;
    int64_t staged = -1;  ///< the algorithm's own note of what its tile holds
  };

  /// What one task of some size takes.
  struct Demand {
    double cycles;       ///< with everything in the cache
    double tile_floats;  ///< of staged input
    double sum_floats;
    double input_floats;  ///< read from x
  };

  TiledKernel(const Problem& problem, const Microkernels& isa, PhaseForm form, const Shape& shape);

  [[nodiscard]] virtual Demand demand(const Index5& size) const = 0;
  /// Lays out tables and scratch memory for tasks of up to this size.
  virtual void prepare(const Index5& size, ScratchLayout& scratch) = 0;
  /// Computes and stores one column of the work's box.
  virtual void compute(Work& work, const Column& column) const = 0;
  /// The first input channel that the column reads, and their count.
  [[nodiscard]] virtual std::pair<int64_t, int64_t> inputs_of(const Column& column) const;

  [[nodiscard]] const float* weights_of(const Work& work, const Column& column, const Product& product) const {
    return static_cast<const float*>(work.args.packed) +
           layout_.offset(column.group, column.block, &product - lowering_.products.data());
  }

  /// For each product, from entry `first_tap * slab size` on: [in][tap], the offset from a position's first pixel.
  template <class Place>
  [[nodiscard]] std::vector<int64_t> step_table(int64_t channel_step, Place place) const {
    std::vector<int64_t> table;
    table.reserve(lowering_.taps * layout_.slabs.size);
    for (const Unit& unit : lowering_.units) {
      for (const Product& product : lowering_.products_of(unit)) {
        lowering_.for_each_tap(unit, product, [&](auto... taps) { table.push_back(place(taps...)); });
        for (int64_t i = product.taps; i < product.taps * layout_.slabs.size; ++i)
          table.push_back(table[table.size() - product.taps] + channel_step);
      }
    }
    return table;
  }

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

  /// Calls `visit(row, line, pixel)` for each row of y that the column has in the box. `line` counts the box's rows of
  /// positions, and `pixel` the (position, phase) pairs before the row within its line.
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
            visit(Row{box.first[kImages] + n, at, run * phases, 1, column.first_channel, column.channels}, line,
                  x * phases);
          }
        }
      }
    }
  }

  /// Where in y the column's first output goes, if microkernels may write all of them there; else null.
  [[nodiscard]] float* plain_output(const Work& work, const Column& column) const;
  /// The same place in elements, if all of them lie within y.
  [[nodiscard]] std::optional<int64_t> output_offset(const Work& work, const Column& column) const;
  /// Stores sums that lie as [position][phase][pitch].
  void store_sums(const Work& work, const Column& column, const float* sums, int64_t pitch) const;
  /// Of one column.
  [[nodiscard]] double store_cycles(const Index5& size, bool channels_last) const;
  [[nodiscard]] double stage_cycles(const Index5& size, bool channels_last, int64_t channels) const;
  /// How many groups' inputs a task of this size reads.
  [[nodiscard]] double groups_in(const Index5& size) const;

  /// The products of a mean column, for estimates: so many with these phases and taps.
  struct Kind {
    double count;
    int64_t phases, taps;
  };

  Problem problem_;
  const Microkernels& isa_;
  Lowering lowering_;
  PackedLayout layout_;
  Halo halo_;
  std::vector<Kind> kinds_;
  int64_t unit_phases_;
  bool writes_plainly_;    ///< at least for the boxes that lie within y
  Index5 output_steps_{};  ///< in y, between neighbouring positions
  /// Whether a task's weights come from beyond the core's own cache, and so are worth prefetching.
  bool streams_weights_ = false;
  bool prefetches_ = false;  ///< whether a Work's queue has room for lines

 private:
  [[nodiscard]] Column column(int64_t index) const;
  [[nodiscard]] double weight_bytes(const Index5& size) const;
  [[nodiscard]] double task_cycles(const Index5& size, int64_t scratch_bytes) const;
  [[nodiscard]] Grid search(int workers, int64_t scratch_bytes) const;
  void settle(Target target);
  void run_task(const RunArgs& args, int64_t task, char* scratch) const;

  Grid grid_;
  double seconds_ = 0;
  Schedule schedule_;
  ScratchLayout::Part<const char*> lines_;
};

}  // namespace tilefold::cpu
