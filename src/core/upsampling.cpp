#include "core/upsampling.hpp"

#include <algorithm>

#include "core/integer.hpp"
#include "core/views.hpp"

namespace tilefold {

Index3 upsampling_scales(const ConvOptions& options, int rank) {
  const Dims& given = options.upsample;
  Index3 scales{1, 1, 1};
  for (int i = 0; i < rank && !given.empty(); ++i) scales[kAxes - rank + i] = given[given.size() == 1 ? 0 : i];
  return scales;
}

bool upsamples(const ConvOptions& options) {
  return std::ranges::any_of(options.upsample, [](int64_t scale) { return scale != 1; });
}

TapSums tap_sums_of(const Problem& defining, const Index3& scales) {
  TapSums sums{defining.w, defining.groups, defining.out_channels, defining.in_channels, {}};
  Dims shape{defining.groups * defining.out_channels, defining.in_channels};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = defining.axes[i];
    // An axis that is not upsampled keeps its dilation, and has no taps between the given ones.
    const int64_t spacing = scales[i] > 1 ? axis.dilation : 1;
    const int64_t excess = std::max<int64_t>(axis.pad - (axis.kernel - 1) * axis.dilation, 0);
    const int64_t zeros = ceil_div(excess, axis.dilation / spacing);
    sums.axes[i] = {axis.kernel, scales[i], spacing, zeros, zeros + (axis.kernel - 1) * spacing + scales[i]};
    shape.push_back(sums.axes[i].taps);
    check_shape({(sums.axes[i].taps - 1) * (axis.dilation / spacing) + 1}, "the window that upsample gives");
  }
  check_shape(shape, "the kernel that upsample gives");
  return sums;
}

Problem as_transposed(const Problem& defining, const Index3& scales) {
  const TapSums sums = tap_sums_of(defining, scales);
  Problem problem = defining;
  problem.transposed = true;
  Weights& w = problem.w;
  w.alignment = kFullAlignment;
  w.in_stride = 1;
  int64_t step = problem.in_channels;
  for (int i = kAxes - 1; i >= 0; --i) {
    const SummedAxis& summed = sums.axes[i];
    Axis& axis = problem.axes[i];
    const int64_t dilation = axis.dilation / summed.spacing;
    axis = {.in = axis.in / summed.scale,
            .out = axis.out,
            .kernel = summed.taps,
            .stride = summed.scale,
            .dilation = dilation,
            .pad = (axis.kernel - 1) * axis.dilation + summed.zeros * dilation - axis.pad};
    w.stride[i] = summed.taps > 1 ? step : 0;
    step *= summed.taps;
  }
  w.out_stride = step;
  w.group_stride = step * problem.out_channels;
  return problem;
}

}  // namespace tilefold
