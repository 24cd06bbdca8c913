// One CARAFE job's view of its tensors: as floats with contiguous channels, in place if they already are so, and
// otherwise copied through the job's buffers.
#pragma once

#include "cpu/microkernels/contract.hpp"
#include "plan/carafe.hpp"

namespace tilefold::cpu::carafe {

struct Range {
  int64_t begin = 0, end = 1;
  [[nodiscard]] int64_t size() const { return std::max<int64_t>(end - begin, 0); }
};

/// Source pixels (i, j) with their phases (u, v).
struct Box {
  Range i, j, u{}, v{};
};

/// Taps (a, b).
struct Taps {
  Range a, b;
};

/// Takes the coordinates of the whole image, whatever part of it the data holds.
struct View {
  float* data;
  int64_t origin, i, j, u, v, a = 0, b = 0;

  [[nodiscard]] float* at(int64_t row, int64_t column, int64_t phase_row, int64_t phase, int64_t tap_row = 0,
                          int64_t tap = 0) const {
    return data + (origin + row * i + column * j + phase_row * u + phase * v + tap_row * a + tap * b);
  }
};

/// A dense [i, u, j, v] tile of `depth` floats a pixel.
View tile_view(float* tile, const Box& box, int64_t depth);

/// Some channels of one image, of x (scale 1) or y.
class Activations {
 public:
  Activations(const CarafeProblem& problem, const Microkernels& isa, const CarafeOperand& operand, void* data,
              int64_t scale, int64_t n, Range channels);

  /// Where the box's values are to be found or put: in the tensor, or in the tile.
  [[nodiscard]] View view(const Box& box, float* tile) const;
  [[nodiscard]] View load(const Box& box, float* tile) const;
  /// Takes what `view` gave.
  void store(const Box& box, const View& values) const;

 private:
  template <class Move>
  void for_each_line(const Box& box, const View& values, Move move) const;

  const Microkernels& isa_;
  const CarafeOperand& operand_;
  DType dtype_;
  bool direct_;
  char* data_;
  int64_t scale_, channels_;
};

/// One group of one image of the mask, or of its gradient.
class Mask {
 public:
  Mask(const CarafeProblem& problem, const Microkernels& isa, const CarafeOperand& operand, void* data, int64_t n,
       int64_t group)
      : p_(problem), isa_(isa), operand_(operand), data_(static_cast<char*>(data)), n_(n), group_(group) {}

  /// The weights, after the softmax if the mask holds logits. `line` has room for one pixel's.
  [[nodiscard]] View load(const Box& box, const Taps& taps, float* tile, float* line) const;
  /// Takes a tile with all the taps.
  void store(const Box& box, const View& values) const;

 private:
  template <class Move>
  void for_each_line(const Box& box, const View& values, Move move) const;
  [[nodiscard]] char* address(int64_t i, int64_t j, int64_t u, int64_t v, int64_t tap) const;
  [[nodiscard]] int64_t tap_step() const { return operand_.c * (p_.logits ? p_.scale * p_.scale : 1); }

  const CarafeProblem& p_;
  const Microkernels& isa_;
  const CarafeOperand& operand_;
  char* data_;
  int64_t n_, group_;
};

/// A tile of weights with these taps.
View weights_view(float* tile, const Box& box, const Taps& taps);

}  // namespace tilefold::cpu::carafe
