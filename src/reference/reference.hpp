// The definition of the operators as plain loops in double or int64: the oracle of every kernel, and the CPU's last
// resort. It shares no index arithmetic with the phase lowering.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold::reference {

/// Host addresses of tensors laid out as the Problem says. The bias and the residual are null if it has none.
struct Inputs {
  const void* x;
  const void* w;
  const void* bias;
  const void* residual;
  /// If not 0, each tensor repeats after this many elements, and only so many are stored. No stride may be negative.
  int64_t period = 0;
  const void* w_scale = nullptr;
  const void* w_zero_point = nullptr;
  Index3 upsample{1, 1, 1};  ///< for a problem from `make_defining_problem`
};

double activate(const Activation& activation, double value);

/// One element of y, before rounding to a float type. `channel` counts over all groups.
double output_at(const Problem& problem, const Inputs& inputs, int64_t n, int64_t channel, const Index3& at);

constexpr const char* kName = "reference";
Algorithm algorithm();

}  // namespace tilefold::reference
