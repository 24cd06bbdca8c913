#include "core/upsampling.hpp"

#include <algorithm>
#include <bit>

#include "core/geometry.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"

namespace tilefold {

Index3 upsampling_scales(const ConvOptions& options, int rank) {
  Index3 scales{1, 1, 1};
  for (int i = 0; i < rank; ++i) scales[kAxes - rank + i] = on_axis(options.upsample, i, 1);
  return scales;
}

bool upsamples(const ConvOptions& options) {
  return std::ranges::any_of(options.upsample, [](int64_t scale) { return scale != 1; });
}

TapSums tap_sums_of(const Problem& defining, const Index3& scales) {
  TapSums sums{defining.w, defining.groups, defining.out_channels, defining.in_channels, {}, defining.w.dtype};
  if (defining.device.kind == DeviceKind::cpu && sums.dtype == DType::float16) sums.dtype = DType::float32;
  Dims shape{defining.groups * defining.out_channels, defining.in_channels};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = defining.axes[i];
    // An axis that is not upsampled keeps its dilation, and has no taps between the given ones.
    const int64_t spacing = scales[i] > 1 ? axis.dilation : 1;
    sums.axes[i] = {axis.kernel, scales[i], spacing, (axis.kernel - 1) * spacing + scales[i]};
    shape.push_back(sums.axes[i].taps);
    check_shape({(sums.axes[i].taps - 1) * (axis.dilation / spacing) + 1}, "the window that upsample gives");
  }
  check_shape(shape, "the kernel that upsample gives");
  return sums;
}

bool can_sum_taps(const Problem& defining, const Index3& scales) {
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = defining.axes[i];
    const bool gaps = scales[i] > 1 && axis.kernel > 1 && axis.dilation > scales[i];
    if (gaps || axis.pad > (axis.kernel - 1) * axis.dilation) return false;
  }
  return true;
}

int64_t repeated_lanes(const Problem& defining) {
  if (defining.x.block != 0) return defining.x.block;
  const auto channels = static_cast<uint64_t>(defining.groups * defining.in_channels);
  return static_cast<int64_t>(
      std::min<uint64_t>(std::bit_ceil(channels), kFullAlignment / element_bytes(defining.x.dtype)));
}

namespace {

Problem of_repeated(Problem problem) {
  const auto& [z, y, x] = problem.axes;
  const int64_t pitch = round_up(problem.groups * problem.in_channels, repeated_lanes(problem));
  check_shape({problem.batch, pitch, z.in, y.in, x.in}, "the input that upsample gives");
  const auto step = [](int64_t extent, int64_t elements) { return extent > 1 ? elements : 0; };
  problem.x = {.dtype = problem.x.dtype,
               .alignment = kFullAlignment,
               .batch_stride = step(problem.batch, problem.in_pixels() * pitch),
               .channel_stride = 1,
               .stride = {step(z.in, y.in * x.in * pitch), step(y.in, x.in * pitch), step(x.in, pitch)}};
  return problem;
}

Problem as_transposed(const Problem& defining, const Index3& scales) {
  const TapSums sums = tap_sums_of(defining, scales);
  Problem problem = defining;
  problem.transposed = true;
  Weights& w = problem.w;
  w.dtype = sums.dtype;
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
            .pad = (axis.kernel - 1) * axis.dilation - axis.pad};
    w.stride[i] = summed.taps > 1 ? step : 0;
    step *= summed.taps;
  }
  w.out_stride = step;
  w.group_stride = step * problem.out_channels;
  return problem;
}

}  // namespace

Problem without_upsampling(const Problem& defining, const Index3& scales) {
  return can_sum_taps(defining, scales) ? as_transposed(defining, scales) : of_repeated(defining);
}

}  // namespace tilefold
