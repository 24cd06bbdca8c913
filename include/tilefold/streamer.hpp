// A 1D layer on a signal that arrives in chunks. docs/streaming.md has the rules.
#pragma once

#include <memory>
#include <optional>

#include "tilefold/conv.hpp"

namespace tilefold {

/// The outputs of `push` for chunks of any length, and then of `flush`, are together the layer's output for the whole
/// signal. Each output is given as soon as all that it depends on has arrived. A streamer serves one signal, or one
/// batch of them, and one thread at a time. A call that throws leaves it as it was.
class Streamer {
 public:
  /// Streamers of one layer share its weights, and keep them alive. The layer must be 1D and floating-point, and its
  /// padding must not depend on the signal's length.
  explicit Streamer(const Layer& layer);
  Streamer(Streamer&&) noexcept;
  Streamer& operator=(Streamer&&) noexcept;
  ~Streamer();

  /// A dense channels-last output for the next `push`, or with `last` for `flush`. Its length may be 0.
  [[nodiscard]] TensorDesc output_desc(const TensorDesc& x, const std::optional<TensorDesc>& residual = {},
                                       bool last = false) const;

  /// x is (N, C, length). The residual is a signal of its own, in step with the whole output: its chunks may have any
  /// length, and outputs wait for them. Only a signal whose first call gave a residual can have one.
  void push(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual = {},
            const Context& context = {});

  /// `push` for the last chunk, which may be empty. It gives all that is left, and resets.
  void flush(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual = {},
             const Context& context = {});

  /// Drops the signal, to begin another.
  void reset();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilefold
