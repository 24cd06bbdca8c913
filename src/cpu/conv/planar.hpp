// What the algorithms with vectors along the pixels share: sums that lie as one plane per column, and their way to y.
#pragma once

#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu {

class PlaneKernel : public TiledKernel {
 public:
  PlaneKernel(const Problem& problem, const Microkernels& isa, PhaseForm form)
      : TiledKernel(problem, isa, form,
                    {.blocks = {problem.out_channels, problem.out_channels},
                     .panels = {1, isa.dot.planar_columns},
                     .fold = true,
                     .strided_window = false,
                     .in_slabs = true}) {
    writes_plainly_ = false;
  }

 protected:
  /// The vectors that cover one z slice of a box.
  [[nodiscard]] int64_t slice_vectors(const Index5& size, int64_t row_pitch) const {
    return ceil_div((size[kY] - 1) * row_pitch + size[kX], isa_.lanes);
  }

  /// Of one column.
  [[nodiscard]] double plane_store_cycles(const Index5& size) const {
    const double lines = real(positions_in(size) / size[kX]), columns = real(unit_phases_ * problem_.out_channels);
    return store_cycles(size, unit_phases_ > 1) +
           (unit_phases_ > 1 ? lines * move_cycles(isa_.lanes, {1, 0}, true, real(size[kX]), columns) : 0);
  }

  void prepare_sums(const Index5& size, ScratchLayout& scratch) {
    const int64_t unit_columns = unit_phases_ * problem_.out_channels;
    slice_ = slice_vectors(size, halo_.pitch()[kY]) * isa_.lanes;
    sum_plane_ = size[kImages] * size[kZ] * slice_;
    sums_ = scratch.add<float>(sum_plane_ * unit_columns);
    line_ = scratch.add<float>(size[kX] * unit_columns);
  }

  /// Sums start from a bias for each column or, if that is null, from what `c` holds.
  static ProductArgs planar_product(const float* a, int64_t vectors, const int64_t* steps, int64_t depth,
                                    const float* b, int64_t columns, const float* bias, float* c, int64_t c_step,
                                    Lookahead lookahead = {}) {
    return {a, nullptr, vectors,  steps, depth, b, columns, bias != nullptr ? bias : c, bias != nullptr ? 0 : c_step,
            c, c_step,  lookahead};
  }

  /// Runs the call on every z slice of the box.
  void multiply_slices(Work& work, ProductArgs call) const {
    const auto *tile = static_cast<const float*>(call.a), *weights = static_cast<const float*>(call.b);
    auto* sums = static_cast<float*>(call.c);
    const Index5 &size = work.box.size, &pitch = halo_.pitch();
    const int64_t slices = size[kImages] * size[kZ], terms = call.depth * call.columns;
    for (int64_t slice = 0; slice < slices; ++slice) {
      call.c = sums + slice * slice_;
      if (call.addend_step != 0) call.addend = call.c;
      call.a = tile + slice / size[kZ] * pitch[kImages] + slice % size[kZ] * pitch[kZ];
      call.lookahead = work.queue.take(ceil_div(terms, slices), weights + terms, streams_weights_ ? terms : 0);
      isa_.dot.multiply_planar(call);
    }
  }

  void store(const Work& work, const Column& column) const {
    const Index5& size = work.box.size;
    const int64_t columns = column.unit.phases * column.channels;
    float* interleaved = line_.in(work.scratch);
    for_each_output(work.box, column, [&](const Row& row, int64_t line, int64_t pixel) {
      const float* sums = sums_.in(work.scratch) + line / size[kY] * slice_ + line % size[kY] * halo_.pitch()[kY];
      if (column.unit.phases == 1) return work.io.store(row, sums + pixel, {1, sum_plane_});
      if (pixel == 0)
        isa_.load({DType::float32, sums, {1, sum_plane_}, interleaved, {columns, 1}, size[kX], columns, {}});
      work.io.store(row, interleaved + pixel * column.channels, {column.channels, 1});
    });
  }

  int64_t slice_ = 0, sum_plane_ = 0;  ///< floats of one z slice and of one column of sums
  ScratchLayout::Part<float> sums_, line_;
};

}  // namespace tilefold::cpu
