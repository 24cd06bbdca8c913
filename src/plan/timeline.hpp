// Which outputs of a 1D layer a growing signal has settled, and which inputs they read.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// Positions [begin, end) of a signal. Those before its start or past its end stand for zeros.
struct Span {
  int64_t begin = 0, end = 0;
  [[nodiscard]] int64_t length() const { return end - begin; }
};

/// Positions of the input count after any upsampling.
class Timeline {
 public:
  /// The options must be valid for weights of this shape. Throws if the padding depends on the signal's length.
  Timeline(Operator op, const Dims& w_shape, const ConvOptions& options);

  /// The outputs of a signal of this length; 0 if it is too short to have any.
  [[nodiscard]] int64_t total(int64_t inputs) const;
  /// Those of them that no further input would change.
  [[nodiscard]] int64_t settled(int64_t inputs) const;

  /// The inputs that these outputs read. `begin` depends on the first output alone.
  [[nodiscard]] Span inputs_of(Span outputs) const;
  /// The options with which a layer gives just these outputs from just those inputs.
  [[nodiscard]] ConvOptions options_for(Span outputs, ConvOptions options) const;

 private:
  bool transposed_;
  int64_t stride_, window_, pad_ = 0;
  int64_t pad_end_ = 0;  // less the output padding
};

}  // namespace tilefold
