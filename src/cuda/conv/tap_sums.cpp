#include "cuda/conv/tap_sums.hpp"

#include <algorithm>
#include <bit>

#include "cuda/conv/gate.hpp"
#include "cuda/conv/tap_sums_arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {
namespace {

// A row's threads each work out its terms, so that wide rows give each of them several inputs.
constexpr int64_t kMostRowThreads = 32, kMostThreads = 1 << 24;

const Module& module_for(DType dtype, int device) {
  return Module::of(tap_sums_program(dtype, device_info(device).target), device);
}

}  // namespace

Program tap_sums_program(DType dtype, const Target& target) { return {"cuda/conv/tap_sums.cu", dtype, target}; }

void compile_tap_sums(DType dtype, int device) { module_for(dtype, device); }

void sum_taps(const TapSums& sums, const void* w, void* summed, int device, const Context& context, void* fingerprint) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const Weights& given = sums.given;
  const Sampled weights = sampled(w, given.dtype,
                                  {{sums.groups, given.group_stride},
                                   {sums.out_channels, given.out_stride},
                                   {sums.in_channels, given.in_stride},
                                   {sums.axes[0].kernel, given.stride[0]},
                                   {sums.axes[1].kernel, given.stride[1]},
                                   {sums.axes[2].kernel, given.stride[2]}});
  TapSumArguments a{.gate = {records_of(fingerprint, GatedStep::tap_sums), {weights}},
                    .w = w,
                    .summed = summed,
                    .rows = sums.groups * sums.out_channels * sums.taps(),
                    .group_stride = sums.given.group_stride,
                    .out_stride = sums.given.out_stride,
                    .in_stride = sums.given.in_stride,
                    .out_channels = narrow(sums.out_channels),
                    .in_channels = narrow(sums.in_channels),
                    .row_threads = narrow(std::bit_ceil<unsigned>(std::min(sums.in_channels, kMostRowThreads))),
                    .axes = {}};
  for (int i = 0; i < kAxes; ++i) {
    const SummedAxis& axis = sums.axes[i];
    a.axes[i] = {sums.given.stride[i], narrow(axis.kernel), narrow(axis.scale), narrow(axis.spacing),
                 narrow(axis.taps)};
  }
  const Grid grid = gated_grid(a.gate, std::min<int64_t>(a.rows * a.row_threads, kMostThreads));
  module_for(sums.given.dtype, device).launch(Entry::run, grid, context, a);
}

}  // namespace tilefold::cuda
