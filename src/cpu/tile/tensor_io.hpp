// Rows of x into tiles, and rows of tiles into y: the only code of the tuned algorithms that knows the tensors' types,
// strides and borders, the prologue or the epilogue.
//
// A load maps a row's coordinates, loads the pixels that lie in x, and transforms them by the prologue. The others are
// masked: they are 0 whatever the prologue makes of 0. A driver may bypass it only where `reads_plainly` says so.
#pragma once

#include "core/integer.hpp"
#include "cpu/runtime/lookahead.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu {

/// Pixels along x, `step` apart, of a range of channels. Any of them may lie outside the tensor.
struct Row {
  int64_t image;
  Index3 at;
  int64_t pixels;
  int64_t step;
  int64_t first_channel;  ///< counted over all groups
  int64_t channels;
};

class TensorIo {
 public:
  TensorIo(const Problem& problem, const Microkernels& isa, const RunArgs& args)
      : problem_(problem),
        isa_(isa),
        args_(args),
        x_bytes_(static_cast<int64_t>(element_bytes(problem.x.dtype))),
        y_bytes_(static_cast<int64_t>(element_bytes(problem.y.dtype))) {}

  void load(const Row& row, float* tile, Steps steps) const;
  /// Applies the epilogue but for the bias. Pixels outside y are dropped.
  void store(const Row& row, const float* tile, Steps steps) const;

  void expect_load(const Row& row, LineQueue& queue) const;
  void expect_store(const Row& row, LineQueue& queue) const;

  /// The pixels [first, first + count) of a row lie within the tensor.
  struct Inside {
    int64_t first, count;
  };

  [[nodiscard]] Inside clip(const Row& row, int64_t Axis::*extent) const;

 private:
  [[nodiscard]] int64_t bytes_of(const Operand& tensor) const { return &tensor == &problem_.x ? x_bytes_ : y_bytes_; }
  [[nodiscard]] int64_t byte_offset(const Operand& tensor, const Row& row, int64_t pixel) const;
  void expect(const Operand& tensor, const void* data, const Row& row, Inside inside, LineQueue& queue) const;

  const Problem& problem_;
  const Microkernels& isa_;
  const RunArgs& args_;
  int64_t x_bytes_, y_bytes_;
};

/// Copies or transposes a matrix of any words, since the float loader changes no bit.
inline void move_words(const Microkernels& isa, const void* from, Steps from_steps, void* to, Steps to_steps,
                       int64_t pixels, int64_t words) {
  isa.load({DType::float32, from, from_steps, static_cast<float*>(to), to_steps, pixels, words, {}});
}

/// Whether microkernels can read x as it is: float, channels-last, with no prologue.
inline bool reads_plainly(const Problem& problem) {
  return problem.x.dtype == DType::float32 && problem.x.channel_stride == 1 && problem.x.block == 0 &&
         problem.prologue.empty();
}

/// Whether they can write y themselves: of their type, channels-last, with `output_bounds` for the whole epilogue.
inline bool writes_plainly(const Problem& problem, DType dtype = DType::float32) {
  const Epilogue& epilogue = problem.epilogue;
  return problem.y.dtype == dtype && problem.y.channel_stride == 1 && problem.y.block == 0 && !epilogue.has_residual &&
         epilogue.output_scale == 1 && epilogue.activation.kind <= ActivationKind::clamp;
}

inline Bounds output_bounds(const Problem& problem) {
  const Activation& activation = problem.epilogue.activation;
  if (activation.kind == ActivationKind::clamp) return {activation.alpha, activation.beta};
  return {activation.kind == ActivationKind::relu ? 0 : kUnbounded.low, kUnbounded.high};
}

/// How a row of the tensor lies in memory.
inline Steps row_steps(const Operand& tensor, int64_t step = 1) {
  return {tensor.stride[2] * step, tensor.channel_stride};
}

/// Whether the tensor's pixels along x lie closer together than its channels.
inline bool is_planar(const Operand& tensor) {
  return tensor.stride[2] != 0 && std::abs(tensor.stride[2]) < std::abs(tensor.channel_stride);
}

/// `floats`, padded where rows of that length would crowd into a few sets of the cache.
constexpr int64_t spread_pitch(int64_t floats) {
  return floats % (4 * kLineFloats) == 0 ? floats + kLineFloats : floats;
}

/// `floats`, rounded up to an odd number of cache lines, for the planes that a transform walks in step.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

}  // namespace tilefold::cpu
