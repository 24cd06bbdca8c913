// A number format as the tiled algorithms see it: the way from x and w into words, and from sums to y.
//
// The algorithms lay out tiles, panels and sums in words of four bytes, and never compute with them. All that does is
// here or in the format's ProductKernels. The defaults are those of float32.
#pragma once

#include "cpu/runtime/cost.hpp"
#include "cpu/tile/halo.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu {

class Format {
 public:
  /// A unit of the lowering, for one block of output channels.
  struct Column {
    int64_t group;  ///< 0 where blocks span the groups
    int64_t block;
    const Unit& unit;
    int64_t first_channel, channels;
  };

  /// The state of one task.
  struct Work {
    const RunArgs& args;
    TensorIo io;
    char* scratch;
    LineQueue queue;
    Box box;
    const PackArgs* late;  ///< the weights, if the task packs its own
    int64_t staged = -1;   ///< the algorithm's own note of what its tile holds
  };

  /// A row of y within its box: `line` counts the box's rows of positions, and `pixel` the (position, phase) pairs
  /// before the row within its line.
  struct Output {
    Row row;
    int64_t line, pixel;
  };

  Format(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, Wording wording = {})
      : problem(problem), isa(isa), dot(dot), wording(wording) {}
  Format(const Format&) = delete;
  Format& operator=(const Format&) = delete;
  virtual ~Format() = default;

  /// Names what the packed bytes depend on, beside the layout.
  [[nodiscard]] virtual std::string name() const { return {}; }
  virtual void pack(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args) const {
    layout.for_each_slab(args, [&](const PackedLayout::Slab& slab) { pack_slab(layout, lowering, args, slab); });
  }
  /// Quantised formats have none.
  virtual void pack_slab(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
                         const PackedLayout::Slab& slab) const {
    layout.pack(problem, lowering, isa, args, slab);
  }

  /// Called once the tile is settled. The layout and the lowering outlive every later call.
  virtual void prepare(const PackedLayout& /*layout*/, const Lowering& /*lowering*/, const Halo& /*halo*/,
                       const Index5& /*size*/, ScratchLayout& /*scratch*/) {}
  /// What `prepare` adds at most, for a tile of so many pixels in rows of `length`.
  [[nodiscard]] virtual double scratch_words(double /*pixels*/, double /*length*/) const { return 0; }

  /// Stages the row that starts at `pixel` of the tile. `bytes` are the steps between pixels, and between the words of
  /// one. May write a vector past them.
  virtual void load(const Work& work, const Row& row, int64_t /*pixel*/, char* to, Steps bytes) const {
    work.io.load(row, reinterpret_cast<float*>(to), {bytes.pixel / kWordBytes, bytes.channel / kWordBytes});
  }

  /// Whether this product's microkernels can write y themselves.
  [[nodiscard]] virtual bool writes_y(Pieces blocks, const Product& product) const {
    return writes_plainly(problem) && panels_are_runs(blocks, product);
  }
  /// Has a panel's last call do so. The panel starts at column `first`, row i of column 0 goes to `y_rows[i]` elements
  /// from `y`, and `spare` outlives the call.
  virtual void aim(const Work& /*work*/, const Column& column, int64_t first, char* y, const int64_t* y_rows,
                   ProductArgs& call, Requantization& /*spare*/) const {
    const int64_t place = first / column.channels * problem.y.stride[2] + first % column.channels;
    call.c = y + place * static_cast<int64_t>(element_bytes(problem.y.dtype));
    call.c_rows = y_rows;
    call.bounds = output_bounds(problem);
  }
  /// Otherwise, stores a row of sums, which may be overwritten. Only floats may have a `pitch` beyond their channels.
  virtual void store(const Work& work, const Column& /*column*/, const Output& output, float* sums,
                     int64_t pitch) const {
    work.io.store(output.row, sums, {pitch, 1});
  }

  /// For estimates, of one row. The tile or the sums have their channels together, or else their pixels.
  [[nodiscard]] virtual double load_cycles(int64_t step, bool channels_last, double pixels, int64_t channels) const {
    return move_cycles(isa.lanes, row_steps(problem.x, step), channels_last, pixels, real(channels));
  }
  [[nodiscard]] virtual double store_cycles(bool channels_last, double pixels, int64_t channels) const {
    const bool dense = channels_last && problem.y.channel_stride == 1 && problem.y.stride[2] == channels;
    return move_cycles(isa.lanes, row_steps(problem.y), channels_last, dense ? 1 : pixels,
                       real(channels) * (dense ? pixels : 1));
  }
  /// What `aim` adds for each sum.
  [[nodiscard]] virtual double aim_cycles() const { return 0; }
  /// How many times as long as that of floats its packing takes.
  [[nodiscard]] virtual double packing_passes() const { return 1; }

  const Problem problem;
  const Microkernels& isa;  ///< moves words, and stores floats
  const ProductKernels& dot;
  const Wording wording;

 protected:
  /// Whether the columns of each panel of a product with taps are neighbours in a channels-last y.
  [[nodiscard]] bool panels_are_runs(Pieces blocks, const Product& product) const {
    const int64_t panel = int64_t{dot.lanes} * dot.panel_vectors;
    return product.taps > 0 && (product.phases == 1 || (problem.y.stride[2] == blocks.total && blocks.count() == 1) ||
                                (blocks.total % panel == 0 && blocks.size % panel == 0));
  }
};

}  // namespace tilefold::cpu
