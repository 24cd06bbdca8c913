// What a Layer holds: its own copy of the weights, and their packed forms.
#pragma once

#include <map>
#include <vector>

#include "dispatch/memory.hpp"
#include "tilefold/conv.hpp"

namespace tilefold {

struct Layer::State {
  Operator op;
  ConvOptions options;
  ConvTensors weights{};  ///< views of the copies
  std::vector<Memory> copies{};
  std::map<std::string, Memory> packed{};  ///< by format; guarded by brief_lock(), and never erased from

  [[nodiscard]] ConvTensors tensors(const ConstTensorView& x, const TensorView& y,
                                    const std::optional<ConstTensorView>& residual) const {
    return {x, weights.w, y, weights.bias, residual, weights.w_scale, weights.w_zero_point};
  }

  /// `variant` names the plan's options, if they are not the layer's own.
  Buffer packed_for(const Plan& plan, const ConvTensors& tensors, const Context& context,
                    const std::string& variant = {});
};

}  // namespace tilefold
