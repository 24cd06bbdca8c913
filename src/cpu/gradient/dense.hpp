// The blocks of a weight gradient that is a matrix product: some inputs by some outputs of one group, with every tap.
// A block's result has a row for each input and tap, in w's own order, and its outputs along the rows.
#pragma once

#include "cpu/gradient/reduction.hpp"

namespace tilefold::cpu::gradient {

struct Block {
  int64_t group;
  Range in, out;
  int64_t x_channel, y_channel;  ///< the first, counted over all groups
};

/// With this many inputs, each tap is a product of its own, which leaves out the padding at both ends of a tile.
constexpr int64_t kLeastInputsForOneTap = 16;

struct BlockSize {
  int64_t inputs, outputs;
};

/// The bytes for each of a block's sums, a tile of x and a tile of y.
double part_bytes(const Target& target);
BlockSize block_size(const Problem& p, const Microkernels& isa, const Target& target);

class DenseKernel : public ReductionKernel {
 protected:
  DenseKernel(const Problem& problem, const Microkernels& isa, int64_t inputs, int64_t outputs)
      : ReductionKernel(problem, isa),
        inputs_(inputs),
        outputs_(outputs),
        pitch_(round_up(outputs, isa_.lanes)),
        panel_(int64_t{isa_.lanes} * isa_.dot.panel_vectors),
        input_step_(taps_are_inner(problem) ? problem.taps() * pitch_ : pitch_),
        tap_step_(taps_are_inner(problem) ? pitch_ : inputs * pitch_) {}

  [[nodiscard]] Block block_at(int64_t index) const {
    const Problem& p = problem_;
    const int64_t ins = ceil_div(p.in_channels, inputs_), outs = ceil_div(p.out_channels, outputs_);
    const int64_t group = index / ins / outs;
    const Range in(index % ins, inputs_, p.in_channels), out(index / ins % outs, outputs_, p.out_channels);
    return {group, in, out, group * p.in_channels + in.first, group * p.out_channels + out.first};
  }

  void write(int64_t index, const float* result, void* w) const final {
    const Block block = block_at(index);
    store(result, {block.out.count, 1, problem_.w.out_stride}, {block.in.count, input_step_, problem_.w.in_stride},
          tap_step_, w, problem_.w.offset(block.group, block.out.first, block.in.first, {}));
  }

  const int64_t inputs_, outputs_;  ///< of a whole block
  const int64_t pitch_, panel_;     ///< the floats of a row, and the most that one product takes
  const int64_t input_step_, tap_step_;

 private:
  static bool taps_are_inner(const Problem& problem) {
    return std::ranges::any_of(problem.w.stride, [&](int64_t stride) {
      return stride != 0 && std::abs(stride) < std::abs(problem.w.in_stride);
    });
  }
};

inline int64_t dense_blocks(const Problem& problem, int64_t inputs, int64_t outputs) {
  return problem.groups * ceil_div(problem.in_channels, inputs) * ceil_div(problem.out_channels, outputs);
}

/// `product_cycles` over the panels of `outputs` columns.
inline double panels_cycles(const Microkernels& isa, int64_t rows, int64_t outputs, double depth) {
  const int64_t vectors = ceil_div(outputs, isa.lanes), rest = vectors % isa.dot.panel_vectors;
  return real(vectors / isa.dot.panel_vectors) * product_cycles(isa.dot, real(rows), isa.dot.panel_vectors, depth) +
         (rest > 0 ? product_cycles(isa.dot, real(rows), real(rest), depth) : 0);
}

}  // namespace tilefold::cpu::gradient
