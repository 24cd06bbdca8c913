// Convolution and transposed convolution with the planning, packing and scratch memory taken care of.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "tilefold/plan.hpp"
#include "tilefold/tune.hpp"

namespace tilefold {

/// One call, which packs the weights each time. On CUDA its scratch memory is allocated in stream order.
void conv(const ConvTensors& tensors, const ConvOptions& options = {}, const Context& context = {});
void conv_transpose(const ConvTensors& tensors, const ConvOptions& options = {}, const Context& context = {});

/// A layer that packs its weights once per format, for inputs of any batch size, extent and layout. It copies the
/// weights and the bias, so the caller's may change or go. It may be run from many threads and on many streams at once.
/// Its packed copies take at most 12 times the weights' size, beside those that CUDA graphs have captured.
class Layer {
 public:
  /// On CUDA, waits for `context.stream`, on which the weights must be ready.
  Layer(Operator op, const ConstTensorView& w, const std::optional<ConstTensorView>& bias, const ConvOptions& options,
        const Context& context = {});
  /// The same from `w`, `bias`, `w_scale` and `w_zero_point` of `weights`, as a quantised layer needs.
  Layer(Operator op, const ConvTensors& weights, const ConvOptions& options, const Context& context = {});

  [[nodiscard]] TensorDesc output_desc(const TensorDesc& x) const;

  /// The plan that `run` follows for these tensors, which gives the workspace that it needs.
  [[nodiscard]] Plan plan(const ConstTensorView& x, const TensorView& y,
                          const std::optional<ConstTensorView>& residual = {}, const Context& context = {}) const;

  /// Without a `workspace`, allocates what it needs for the length of the call.
  void run(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual = {},
           const Context& context = {}, Buffer workspace = {}) const;

  /// `tilefold::tune` for inputs and outputs like these.
  TuneResult tune(const TensorDesc& x, const TensorDesc& y, const Context& context = {}, double seconds = 0) const;

  struct State;  ///< opaque

 private:
  friend class Streamer;
  explicit Layer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

class Conv : public Layer {
 public:
  explicit Conv(const ConstTensorView& w, const std::optional<ConstTensorView>& bias = {},
                const ConvOptions& options = {}, const Context& context = {})
      : Layer(Operator::conv, w, bias, options, context) {}
};

class ConvTranspose : public Layer {
 public:
  explicit ConvTranspose(const ConstTensorView& w, const std::optional<ConstTensorView>& bias = {},
                         const ConvOptions& options = {}, const Context& context = {})
      : Layer(Operator::conv_transpose, w, bias, options, context) {}
};

}  // namespace tilefold
