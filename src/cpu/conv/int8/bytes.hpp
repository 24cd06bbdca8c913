// The Format of quantised layers: rows of x into tiles as bytes or int16, and rows of int32 sums into y.
#pragma once

#include "cpu/conv/format.hpp"
#include "cpu/conv/int8/packing.hpp"

namespace tilefold::cpu::int8 {

/// Whether each phase's taps along x read neighbouring pixels of the tile, however the layer is tiled.
inline bool has_dense_rows(const Problem& problem) {
  const Axis& x = problem.axes[2];
  return x.dilation == 1 && (problem.transposed || x.stride <= x.kernel);
}

class Bytes final : public Format {
 public:
  Bytes(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, Run run = Run::tap,
        int64_t step_words = 1);

  [[nodiscard]] std::string name() const override;
  void pack(const PackedLayout& layout, const Lowering& lowering, const PackArgs& args) const override {
    pack_words(problem, encoding, dot, layout, lowering, args);
  }
  void prepare(const PackedLayout& layout, const Lowering& lowering, const Halo& halo, const Index5& size,
               ScratchLayout& scratch) override;
  [[nodiscard]] double scratch_words(double pixels, double length) const override;
  void load(const Work& work, const Row& row, int64_t pixel, char* to, Steps bytes) const override;
  [[nodiscard]] bool writes_y(Pieces blocks, const Product& product) const override;
  void aim(const Work& work, const Column& column, int64_t first, char* y, const int64_t* y_rows, ProductArgs& call,
           Requantization& spare) const override;
  void store(const Work& work, const Column& column, const Output& output, float* sums, int64_t pitch) const override;
  [[nodiscard]] double load_cycles(int64_t step, bool channels_last, double pixels, int64_t channels) const override;
  [[nodiscard]] double store_cycles(bool channels_last, double pixels, int64_t channels) const override;
  [[nodiscard]] double aim_cycles() const override;

  /// These two need no `prepare`. Pixels lie `pitch` bytes apart, and the padding is the zero point.
  void copy_row(const TensorIo& io, const RunArgs& args, const Row& row, uint8_t* to, int64_t pitch) const;
  /// The row is one block of output channels. Its sums are dense, and may be overwritten.
  void store_row(const TensorIo& io, const RunArgs& args, const Row& row, float* words,
                 const ChannelTables& tables) const;

  const Encoding encoding;

 private:
  [[nodiscard]] Levels levels() const;
  [[nodiscard]] ChannelTables tables_of(const Work& work, const Column& column) const;
  void correct(const Work& work, const Column& column, const Output& output, uint32_t* sums) const;
  void store_integers(const TensorIo& io, const RunArgs& args, const Row& row, int32_t* sums,
                      const ChannelTables& tables) const;

  int64_t pixel_words_;
  const PackedLayout* layout_ = nullptr;
  const Lowering* lowering_ = nullptr;
  std::vector<int64_t> places_;  // of each tap, in pixels of the tile
  Index5 position_pixels_{};
  ScratchLayout::Part<uint8_t> row_bytes_;  // on their way to int16
  ScratchLayout::Part<char> row_words_;     // on their way to planes
  ScratchLayout::Part<uint32_t> pixel_sums_;
};

}  // namespace tilefold::cpu::int8
