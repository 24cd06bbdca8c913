#include "reference/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/element.hpp"
#include "core/quantization.hpp"
#include "reference/loops.hpp"

namespace tilefold::reference {
namespace {

// The input position that tap j brings to output o, or -1.
int64_t source(const Axis& axis, bool transposed, int64_t o, int64_t j) {
  int64_t i = o * axis.stride + j * axis.dilation - axis.pad;
  if (transposed) {
    const int64_t scaled = o + axis.pad - j * axis.dilation;
    if (scaled % axis.stride != 0) return -1;
    i = scaled / axis.stride;
  }
  return i >= 0 && i < axis.in ? i : -1;
}

// Calls `visit(offset in x, offset in w)` for each product of one output.
template <class Visit>
void for_each_term(const Problem& p, const Index3& scale, int64_t n, int64_t channel, const Index3& at, Visit visit) {
  const int64_t group = channel / p.out_channels;
  Index3 tap{}, from{};
  for (tap[0] = 0; tap[0] < p.axes[0].kernel; ++tap[0]) {
    if ((from[0] = source(p.axes[0], p.transposed, at[0], tap[0])) < 0) continue;
    for (tap[1] = 0; tap[1] < p.axes[1].kernel; ++tap[1]) {
      if ((from[1] = source(p.axes[1], p.transposed, at[1], tap[1])) < 0) continue;
      for (tap[2] = 0; tap[2] < p.axes[2].kernel; ++tap[2]) {
        if ((from[2] = source(p.axes[2], p.transposed, at[2], tap[2])) < 0) continue;
        const int64_t x_at = p.x.offset(n, 0, {from[0] / scale[0], from[1] / scale[1], from[2] / scale[2]});
        const int64_t w_at = p.w.offset(group, channel % p.out_channels, 0, tap);
        for (int64_t c = 0; c < p.in_channels; ++c)
          visit(x_at + p.x.channel_offset(group * p.in_channels + c), w_at + c * p.w.in_stride);
      }
    }
  }
}

// Packed: a Channel for each output channel, then the weights, all in their own types, as [group][out][tap][in].
class ReferenceKernel final : public Kernel {
 public:
  ReferenceKernel(const Problem& problem, const Target& target)
      : given_(problem), packed_(problem), workers_(target.workers) {
    Weights& w = packed_.w;
    w.in_stride = 1;
    w.stride[2] = problem.in_channels;
    w.stride[1] = w.stride[2] * problem.axes[2].kernel;
    w.stride[0] = w.stride[1] * problem.axes[1].kernel;
    w.out_stride = w.stride[0] * problem.axes[0].kernel;
    w.group_stride = w.out_stride * problem.out_channels;
    const auto channel_step = [](DType dtype) { return static_cast<int64_t>(sizeof(Channel) / element_bytes(dtype)); };
    w.bias_stride = channel_step(w.bias_dtype);
    w.scale_stride = packed_.quant.w_scale_stride = channel_step(DType::float32);
    packed_.quant.w_zero_point_stride = channel_step(w.dtype);
  }

  [[nodiscard]] Needs needs() const override {
    const auto weights = static_cast<size_t>(packed_.w.group_stride * given_.groups);
    return {.estimated_seconds = given_.flops() / kFlopsPerSecond / workers_,
            .packed_bytes = channels() * sizeof(Channel) + weights * element_bytes(given_.w.dtype),
            .packed_format = "reference",
            .detail = given_.quantized() ? "plain loops in int64" : "plain loops in double"};
  }

  void pack(const PackArgs& args) const override {
    const Problem& p = given_;
    auto* head = static_cast<Channel*>(args.packed);
    for (int64_t c = 0; c < channels(); ++c) {
      const auto keep = [&](DType dtype, const void* from, int64_t stride, void* to) {
        if (from != nullptr) store_element(dtype, to, 0, load_element(dtype, from, c * stride));
      };
      keep(p.w.bias_dtype, args.bias, p.w.bias_stride, &head[c].bias);
      keep(DType::float32, args.w_scale, p.quantized() ? p.quant.w_scale_stride : p.w.scale_stride, &head[c].w_scale);
      keep(p.w.dtype, args.w_zero_point, p.quant.w_zero_point_stride, &head[c].w_zero_point);
      const int64_t group = c / p.out_channels, out = c % p.out_channels;
      for (int64_t t = 0; t < p.taps(); ++t) {
        const Index3 tap = unflatten(t, p.axes[1].kernel, p.axes[2].kernel);
        for (int64_t in = 0; in < p.in_channels; ++in) {
          store_element(p.w.dtype, head + channels(), packed_.w.offset(group, out, in, tap),
                        load_element(p.w.dtype, args.w, p.w.offset(group, out, in, tap)));
        }
      }
    }
  }

  void run(const RunArgs& args) const override {
    const auto* head = static_cast<const Channel*>(args.packed);
    const Inputs inputs{args.x, head + channels(), &head->bias, args.residual, 0, &head->w_scale, &head->w_zero_point};
    const Problem& p = packed_;
    const int64_t pixels = p.out_pixels();
    share_out(args.context, p.batch * channels() * pixels, [&](int64_t i) {
      const int64_t n = i / pixels / channels(), c = i / pixels % channels();
      const Index3 at = unflatten(i % pixels, p.axes[1].out, p.axes[2].out);
      store_element(p.y.dtype, args.y, p.y.offset(n, c, at), output_at(p, inputs, n, c, at));
    });
  }

 private:
  struct Channel {
    alignas(double) std::array<char, sizeof(double)> bias, w_scale, w_zero_point;
  };

  [[nodiscard]] int64_t channels() const { return given_.groups * given_.out_channels; }

  Problem given_, packed_;
  int workers_;
};

}  // namespace

double activate(const Activation& activation, double value) {
  if (activation.kind == ActivationKind::none || std::isnan(value)) return value;
  switch (activation.kind) {
    case ActivationKind::relu:
      return std::max(value, 0.0);
    case ActivationKind::clamp:
      return std::clamp<double>(value, activation.alpha, activation.beta);
    case ActivationKind::leaky_relu:
      return value < 0 ? value * activation.alpha : value;
    case ActivationKind::sigmoid:
      return 1 / (1 + std::exp(-value));
    case ActivationKind::tanh:
      return std::tanh(value);
    case ActivationKind::silu:
      return value / (1 + std::exp(-value));
    case ActivationKind::gelu:
      return value / 2 * std::erfc(-value / std::numbers::sqrt2);
    case ActivationKind::hardswish:
      return value * std::clamp(value + 3, 0.0, 6.0) / 6;
    default:
      return value;
  }
}

double output_at(const Problem& p, const Inputs& inputs, int64_t n, int64_t channel, const Index3& at) {
  const auto load = [&](DType dtype, const void* base, int64_t offset) {
    return load_element(dtype, base, inputs.period == 0 ? offset : offset % inputs.period);
  };
  const auto x = [&](int64_t offset) { return load(p.x.dtype, inputs.x, offset); };
  const auto w = [&](int64_t offset) { return load(p.w.dtype, inputs.w, offset); };
  const double bias = p.w.has_bias ? load(p.w.bias_dtype, inputs.bias, channel * p.w.bias_stride) : 0;
  double sum = 0;
  if (p.quantized()) {
    const Quantized& q = p.quant;
    const bool integer_bias = p.w.bias_dtype == DType::int32;
    const double w_zero =
        q.has_w_zero_point ? load(p.w.dtype, inputs.w_zero_point, channel * q.w_zero_point_stride) : 0;
    int64_t exact = integer_bias ? static_cast<int64_t>(bias) : 0;
    for_each_term(p, inputs.upsample, n, channel, at, [&](int64_t x_at, int64_t w_at) {
      exact += static_cast<int64_t>(x(x_at) - q.x_zero_point) * static_cast<int64_t>(w(w_at) - w_zero);
    });
    if (p.y.dtype == DType::int32) return static_cast<double>(exact);
    const auto w_scale = static_cast<float>(load(DType::float32, inputs.w_scale, channel * q.w_scale_stride));
    const float value = static_cast<float>(exact) * q.multiplier(w_scale);
    if (is_8_bit(p.y.dtype)) {
      const auto low = static_cast<float>(q.low - q.y_zero_point), high = static_cast<float>(q.high - q.y_zero_point);
      return round_to_integer(std::clamp(value, low, high), q.rounding) + q.y_zero_point;
    }
    sum = value + (integer_bias ? 0 : bias);
  } else {
    for_each_term(p, inputs.upsample, n, channel, at,
                  [&](int64_t x_at, int64_t w_at) { sum += activate(p.prologue.activation, x(x_at)) * w(w_at); });
    if (p.w.has_scale) sum *= load(DType::float32, inputs.w_scale, channel * p.w.scale_stride);
    sum += bias;
  }
  if (p.epilogue.has_residual) sum += load(p.residual.dtype, inputs.residual, p.residual.offset(n, channel, at));
  return activate(p.epilogue.activation, p.epilogue.output_scale * sum);
}

Algorithm algorithm() {
  const auto plan = [](const Problem& problem, const Target& target) -> Offer {
    return std::make_unique<const ReferenceKernel>(problem, target);
  };
  return {.name = kName, .plan = plan, .last_resort = true, .numbers = Numbers::both, .takes_blocks = true};
}

}  // namespace tilefold::reference
