// What a Layer holds: its own copy of the weights, and their packed forms.
#pragma once

#include <vector>

#include "operators/packed_weights.hpp"
#include "tilefold/conv.hpp"

namespace tilefold {

struct Layer::State {
  /// The copies of the weights are the allocator's memory, if there is one.
  State(Operator op, const ConvTensors& given, const ConvOptions& options, const Context& context,
        const Allocator& allocator);

  static Layer as_layer(std::shared_ptr<State> state) { return Layer(std::move(state)); }

  [[nodiscard]] ConvTensors tensors(const ConstTensorView& x, const TensorView& y,
                                    const std::optional<ConstTensorView>& residual) const {
    return {x, weights.w, y, weights.bias, residual, weights.w_scale, weights.w_zero_point};
  }

  Operator op;
  ConvOptions options;
  ConvTensors weights{};  ///< views of the copies
  std::vector<Memory> copies{};
  PackedWeights packed{PackedWeights::Source::fixed};
};

/// Throws if y may overlap what packing reads.
void check_apart_from_weights(const ConvTensors& tensors);

}  // namespace tilefold
