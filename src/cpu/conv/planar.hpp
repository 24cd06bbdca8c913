// What the algorithms with vectors along the pixels share: sums that lie as one plane per column, and their way to y.
#pragma once

#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu {

class PlaneKernel : public TiledKernel {
 public:
  PlaneKernel(const std::shared_ptr<Format>& format, PhaseForm form)
      : TiledKernel(format, form,
                    {.blocks = {format->problem.out_channels, format->problem.out_channels},
                     .panels = {1, format->dot.planar_columns},
                     .fold = true,
                     .strided_window = false,
                     .in_slabs = true}) {
    writes_plainly_ = false;
  }

 protected:
  /// The vectors that cover one z slice of a box.
  [[nodiscard]] int64_t slice_vectors(const Index5& size, int64_t row_pitch) const {
    return ceil_div((size[kY] - 1) * row_pitch + size[kX], dot_.lanes);
  }

  /// Of one column.
  [[nodiscard]] double plane_store_cycles(const Index5& size) const {
    const double lines = real(positions_in(size) / size[kX]), columns = real(unit_phases_ * problem_.out_channels);
    const bool interleaves = unit_phases_ > 1 || problem_.quantized();
    return store_cycles(size, interleaves) +
           (interleaves ? lines * move_cycles(isa_.lanes, {1, 0}, true, real(size[kX]), columns) : 0);
  }

  void prepare_sums(const Index5& size, ScratchLayout& scratch) {
    const int64_t unit_columns = unit_phases_ * problem_.out_channels;
    slice_ = slice_vectors(size, halo_.pitch()[kY]) * dot_.lanes;
    sum_plane_ = size[kImages] * size[kZ] * slice_;
    sums_ = scratch.add<float>(sum_plane_ * unit_columns);
    line_ = scratch.add<float>(size[kX] * unit_columns);
  }

  /// Runs the call on every z slice of the box.
  void multiply(Work& work, ProductArgs& first, int64_t terms) const final {
    ProductArgs call = first;
    const auto *tile = static_cast<const float*>(call.a), *weights = static_cast<const float*>(call.b);
    auto* sums = static_cast<float*>(call.c);
    const Index5 &size = work.box.size, &pitch = halo_.pitch();
    const int64_t slices = size[kImages] * size[kZ];
    for (int64_t slice = 0; slice < slices; ++slice) {
      call.c = sums + slice * slice_;
      if (call.addend_step != 0) call.addend = call.c;
      call.a = tile + slice / size[kZ] * pitch[kImages] + slice % size[kZ] * pitch[kZ];
      call.lookahead = work.queue.take(ceil_div(terms, slices), weights + terms, streams_weights_ ? terms : 0);
      dot_.multiply_planar(call);
    }
  }

  void store(const Work& work, const Column& column) const {
    const Index5& size = work.box.size;
    const int64_t columns = column.unit.phases * column.channels;
    float* interleaved = line_.in(work.scratch);
    for_each_output(work.box, column, [&](const Output& output) {
      const float* sums =
          sums_.in(work.scratch) + output.line / size[kY] * slice_ + output.line % size[kY] * halo_.pitch()[kY];
      if (column.unit.phases == 1 && !problem_.quantized())
        return work.io.store(output.row, sums + output.pixel, {1, sum_plane_});
      if (output.pixel == 0) move_words(isa_, sums, {1, sum_plane_}, interleaved, {columns, 1}, size[kX], columns);
      format_->store(work, column, output, interleaved + output.pixel * column.channels, column.channels);
    });
  }

  int64_t slice_ = 0, sum_plane_ = 0;  ///< words of one z slice and of one column of sums
  ScratchLayout::Part<float> line_;
};

}  // namespace tilefold::cpu
