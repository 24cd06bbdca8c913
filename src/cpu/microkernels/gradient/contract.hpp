// The microkernels that the backward pass needs besides the forward ones. The rules of cpu/microkernels.hpp apply.
#pragma once

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu::gradient {

/// Products of whole vectors, lane by lane. For each tap t:
///   sums[t * sums_step + lane] += sum over k of x[taps[t] + steps[k] + lane] * y[k * y_step + lane]
struct CorrelateArgs {
  const float* x;
  const int64_t* taps;
  int64_t tap_count;
  const int64_t* steps;
  int64_t depth;
  const float* y;
  int64_t y_step;
  float* sums;
  int64_t sums_step;
};

/// result = scale * gradient * activation'(saved) for `count` contiguous floats, by the rules of `Slope`.
struct ScaleArgs {
  const float* gradient;
  const float* saved;  ///< read even with no activation
  float* result;       ///< may be `gradient`
  int64_t count;
  Activation activation;
  bool saved_is_output;
  float scale;
};

struct Microkernels {
  const cpu::Microkernels* forward;  ///< of the same instruction set
  void (*correlate)(const CorrelateArgs&);
  void (*scale)(const ScaleArgs&);
};

/// Only those of the architecture are defined.
extern const Microkernels kAvx512, kAvx2, kNeon, kPortable;

}  // namespace tilefold::cpu::gradient
