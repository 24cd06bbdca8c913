#include "dispatch/sums.hpp"

#include <algorithm>
#include <vector>

#include "core/element.hpp"
#include "core/quantization.hpp"
#include "core/views.hpp"
#include "cuda/runtime/device.hpp"
#include "dispatch/memory.hpp"

namespace tilefold {
namespace {

// Of a tensor with at most one axis.
std::vector<int32_t> values_on_host(const ConstTensorView& tensor, const Context& context) {
  const void* data = tensor.data;
  Memory copy;
  if (tensor.device.kind != DeviceKind::cpu) {
    const cuda::OutsideCapture outside;  // a layer packs on a stream of its own while its caller captures another
    const auto [begin, end] = byte_range(tensor);
    copy = Memory(Device{}, end - begin);
    copy_memory(tensor.device, copy.data(), static_cast<const char*>(data) + begin, end - begin, context);
    data = static_cast<const char*>(copy.data()) - begin;
  }
  std::vector<int32_t> values(tensor.elements());
  const int64_t step = channel_step(tensor);
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = static_cast<int32_t>(load_element(tensor.dtype, data, i * step));
  return values;
}

}  // namespace

void check_sums(const Quantized& quant, const ConvTensors& tensors, const Context& context) {
  const DType w = tensors.w.dtype;
  const Device device = tensors.w.device;
  const bool has_bias = device.kind == DeviceKind::cpu && tensors.bias && tensors.bias->dtype == DType::int32;
  std::vector<int32_t> zero_points{0}, biases{0};
  // Until they are read, zero points stand at the ends of their range, where the sums are largest.
  if (tensors.w_zero_point) zero_points = {lowest_of(w), highest_of(w)};
  if (!has_bias && std::ranges::all_of(zero_points, [&](int32_t zero) { return sum_fits(quant, w, zero, 0); })) return;
  if (device.kind == DeviceKind::cpu || !cuda::is_capturing(device.index, context.stream)) {
    if (tensors.w_zero_point) zero_points = values_on_host(*tensors.w_zero_point, context);
    if (has_bias) biases = values_on_host(*tensors.bias, context);
  }
  for (size_t c = 0; c < std::max(zero_points.size(), biases.size()); ++c)
    check_sum(quant, w, zero_points[c % zero_points.size()], biases[c % biases.size()]);
}

}  // namespace tilefold
