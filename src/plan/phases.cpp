#include "plan/phases.hpp"

#include "core/integer.hpp"

namespace tilefold {

bool can_lower(const Problem& problem) {
  constexpr int64_t kMost = 65536;
  double phases = 1;
  for (const Axis& axis : problem.axes) phases *= static_cast<double>(problem.transposed ? axis.stride : 1);
  return phases <= kMost && problem.taps() <= kMost;
}

LoweredAxis lower_axis(const Axis& axis, bool transposed, PhaseForm form) {
  LoweredAxis lowered;
  const int64_t reach = (axis.kernel - 1) * axis.dilation;
  if (!transposed) {
    lowered = {axis.stride, 1, axis.out, {Phase{0, {}}}, -axis.pad, reach - axis.pad};
    for (int64_t j = 0; j < axis.kernel; ++j) lowered.phases[0].taps.push_back({j, j * axis.dilation - axis.pad});
    return lowered;
  }
  const int64_t shift = form == PhaseForm::shifted ? axis.pad % axis.stride : 0;
  lowered.out_step = axis.stride;
  lowered.positions = ceil_div(axis.out + shift, axis.stride);
  for (int64_t r = 0; r < axis.stride; ++r) lowered.phases.push_back({r - shift, {}});
  // Tap j takes input i to output i * stride + landing - shift.
  for (int64_t j = axis.kernel - 1; j >= 0; --j) {
    const int64_t landing = j * axis.dilation - axis.pad + shift;
    lowered.phases[floor_mod(landing, axis.stride)].taps.push_back({j, -floor_div(landing, axis.stride)});
  }
  lowered.min_offset = -floor_div(reach - axis.pad + shift, axis.stride);
  lowered.max_offset = -floor_div(shift - axis.pad, axis.stride);
  return lowered;
}

}  // namespace tilefold
