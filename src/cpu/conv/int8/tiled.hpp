// What the quantised algorithms share: bytes into a halo tile, products of words, and sums into y.
//
// The tiling is that of the float algorithms, applied to a layer that has one input channel for each word of a pixel.
#pragma once

#include "cpu/conv/int8/algorithms.hpp"
#include "cpu/conv/int8/byte_io.hpp"
#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu::int8 {

class WordKernel : public TiledKernel {
 public:
  [[nodiscard]] Needs needs() const final;
  void pack(const PackArgs& args) const final { words_.pack(args); }

  /// Why no quantised algorithm can run this problem; null if they can.
  static const char* cannot_run(const Problem& problem);

 protected:
  /// Output channels in a block: the widest panel of any instruction set, and a cache line of each pixel of y.
  static constexpr int64_t kBlockChannels = 64;

  WordKernel(const Problem& problem, const Isa& isa, const ProductKernels& dot, PhaseForm form, const Shape& shape,
             Run run, int64_t step_words = 1);

  /// Whether each phase's taps along x read neighbouring pixels of the tile, however the layer is tiled.
  static bool has_dense_rows(const Problem& problem);

  [[nodiscard]] std::pair<int64_t, int64_t> inputs_of(const Column& column) const override;

  /// Lays out what every algorithm needs. A tap's operands start `place * pixel_bytes` into the tile, and the words of
  /// a run lie `word_bytes` apart.
  void prepare_words(const Index5& size, int64_t pixel_bytes, int64_t word_bytes, int64_t row_bytes,
                     ScratchLayout& scratch);

  /// Lists where each position lies in the tile and in y.
  void list_rows(const Work& work, int64_t pixel_bytes) const;
  /// A row of x as operands, `pitch` apart, for the row that starts at `pixel` of the tile. May write a vector past
  /// them.
  void load_operands(const Work& work, const Row& row, int64_t pixel, char* to, int64_t pitch) const;

  /// Sums one product with `multiply`, panel by panel. `call` has the rows, and the place of the first column's sums.
  /// From one column to the next, `a` moves by `a_step` and `c` by `c_step`. If `y` is given, the sums end there
  /// instead.
  void sum_product(Work& work, const Column& column, const Product& product, void (*multiply)(const ProductArgs&),
                   ProductArgs call, int64_t a_step, int64_t c_step, uint8_t* y = nullptr) const;
  /// Computes and stores a column with vectors along its channels. `operands(product)` gives the start of the tile.
  template <class Source>
  void compute_by_channels(Work& work, const Column& column, void (*multiply)(const ProductArgs&), int64_t a_step,
                           Source operands) const {
    uint8_t* y = fused_output(work, column);
    ProductArgs call{};
    call.rows = rows_.in(work.scratch);
    call.row_count = positions_in(work.box.size);
    call.c_step = column.unit.phases * column.channels;
    for (const Product& product : lowering_.products_of(column.unit)) {
      const int64_t phase = product.first_phase - column.unit.phase[2];
      call.a = operands(product);
      call.c = sums_.in(work.scratch) + phase * column.channels;
      sum_product(work, column, product, multiply, call, a_step, 1,
                  y != nullptr ? y + phase * given_.y.stride[2] : nullptr);
    }
    if (y == nullptr) finish(work, column);
  }
  /// Corrects, scales and stores sums that lie as [position][phase][channel].
  void finish(const Work& work, const Column& column) const;

  /// For estimates. The cycles to load the tile's bytes, and to get one column's sums into y.
  [[nodiscard]] double load_cycles(const Index5& size, int64_t channels) const;
  [[nodiscard]] double finish_cycles(const Index5& size, bool may_fuse) const;

  /// The products of a mean column: so many with these phases and words.
  struct WordKind {
    double count;
    int64_t phases, depth;
  };

  Problem given_;
  const IntegerKernels& integers_;
  const ProductKernels& dot_;
  Encoding encoding_;
  ByteIo bytes_;
  PackedWords words_;
  std::vector<WordKind> word_kinds_;
  Index5 position_pixels_{};     ///< in the tile, between neighbouring positions
  std::vector<int64_t> places_;  ///< of each product's taps, in pixels
  ScratchLayout::Part<int64_t> rows_;
  ScratchLayout::Part<int32_t> sums_;
  ScratchLayout::Part<uint8_t> row_bytes_;

 private:
  [[nodiscard]] uint8_t* fused_output(const Work& work, const Column& column) const;
  void correct(const Work& work, const Column& column) const;

  bool fuses_;
  std::vector<int64_t> steps_, first_steps_;
  ScratchLayout::Part<int64_t> y_rows_;
  ScratchLayout::Part<uint32_t> pixel_sums_;
};

/// The best tiling of `Derived`, which is constructed from the problem, the instruction set, a form and `more`.
template <class Derived, class... More>
Offer plan_words(const Problem& problem, const Isa& isa, const Target& target, More... more) {
  if (const char* reason = WordKernel::cannot_run(problem)) return reason;
  return TiledKernel::plan<Derived>(problem, isa, target, more...);
}

}  // namespace tilefold::cpu::int8
