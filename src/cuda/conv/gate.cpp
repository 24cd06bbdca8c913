#include "cuda/conv/gate.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/integer.hpp"
#include "core/views.hpp"

namespace tilefold::cuda {

u32* records_of(void* fingerprint, GatedStep step) {
  static_assert(sizeof(u32) * 4 * kGatedBlocks <= kFingerprintBytes);
  return fingerprint == nullptr ? nullptr : static_cast<u32*>(fingerprint) + static_cast<size_t>(step) * kGatedBlocks;
}

Sampled sampled(const void* data, DType dtype, std::initializer_list<SampledAxis> axes) {
  constexpr int64_t kLongest = std::numeric_limits<u32>::max(), kWideUnit = 16;
  if (data == nullptr) return {};
  const auto size = static_cast<int64_t>(element_bytes(dtype));
  std::array<SampledAxis, 6> sorted{};
  std::copy(axes.begin(), axes.end(), sorted.begin());
  std::ranges::sort(sorted, {}, [](const SampledAxis& axis) { return std::abs(axis.stride); });
  Sampled s{static_cast<const char*>(data), static_cast<int>(size), 0, {}, {}};
  for (const auto& [extent, stride] : sorted) {
    if (extent <= 1 || stride == 0) continue;
    const int last = s.axes - 1;
    if (last >= 0 && stride * size == s.stride_bytes[last] * s.extent[last] && extent <= kLongest / s.extent[last]) {
      s.extent[last] *= static_cast<u32>(extent);
    } else {
      s.extent[s.axes] = static_cast<u32>(extent), s.stride_bytes[s.axes++] = stride * size;
    }
  }
  int64_t offsets = alignment_of(data) | s.extent[0] * size;
  for (int axis = 1; axis < s.axes; ++axis) offsets |= s.stride_bytes[axis];
  if (s.stride_bytes[0] == size && offsets % kWideUnit == 0) {
    s.extent[0] /= static_cast<u32>(kWideUnit / size);
    s.stride_bytes[0] = s.unit_bytes = kWideUnit;
  }
  return s;
}

Gate gate_of(const Problem& p, const PackArgs& args) {
  if (args.fingerprint == nullptr) return {};
  const Weights& w = p.w;
  const int64_t channels = p.groups * p.out_channels;
  return {records_of(args.fingerprint, GatedStep::pack),
          {sampled(args.w, w.dtype,
                   {{p.groups, w.group_stride},
                    {p.out_channels, w.out_stride},
                    {p.in_channels, w.in_stride},
                    {p.axes[0].kernel, w.stride[0]},
                    {p.axes[1].kernel, w.stride[1]},
                    {p.axes[2].kernel, w.stride[2]}}),
           sampled(args.bias, w.bias_dtype, {{channels, w.bias_stride}}),
           sampled(args.w_scale, DType::float32, {{channels, p.quantized() ? p.quant.w_scale_stride : w.scale_stride}}),
           sampled(args.w_zero_point, w.dtype, {{channels, p.quant.w_zero_point_stride}})}};
}

Grid gated_grid(const Gate& gate, int64_t threads) {
  constexpr int kThreads = 256;
  if (gate.seen == nullptr) return {ceil_div(threads, kThreads), kThreads};
  return {std::min<int64_t>(ceil_div(threads, kGatedThreads), kGatedBlocks), kGatedThreads,
          kGatedThreads / 32 * sizeof(u32)};
}

}  // namespace tilefold::cuda
