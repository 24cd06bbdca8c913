// A layer's backward pass, validated and reduced to steps that kernels can run, in this order.
#pragma once

#include <optional>

#include "plan/choice.hpp"
#include "plan/gradient.hpp"
#include "tilefold/backward.hpp"

namespace tilefold {

struct BackwardSteps {
  Device device;
  /// dz = output_scale * dy * activation'(saved), into `dresidual` or else the workspace, and its sum into `dbias`.
  std::optional<Slope> output_slope{};
  bool uses_dz = false;  ///< whether dz differs from dy; if not, the later steps read dy itself
  /// The other operator, from dz to dx.
  std::optional<Problem> input_gradient{};
  /// dx *= input_activation'(x).
  std::optional<Slope> input_slope{};
  /// input_activation(x) into the workspace. For relu and leaky_relu that is x times the slope at x.
  std::optional<Slope> activated_input{};
  std::optional<Problem> weight_gradient{};
  bool transposed = false;  ///< if so, the weight gradient's x is dz and its y is the layer's x

  size_t dz_bytes = 0, activated_bytes = 0;  ///< in the workspace
};

/// Addresses count only for their alignment.
BackwardSteps make_backward_steps(Operator op, const BackwardTensors& tensors, const ConvOptions& options);

using WeightGradientCandidate = CandidateOf<WeightGradientKernel>;

inline bool pins_weight_gradient(const std::string& algorithm) { return algorithm.starts_with("wgrad:"); }

}  // namespace tilefold
