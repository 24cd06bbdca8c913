#include "measure/scenes.hpp"

#include <algorithm>
#include <cmath>

#include "core/quantization.hpp"
#include "measure/measuring.hpp"
#include "reference/carafe.hpp"
#include "reference/gradient.hpp"
#include "reference/norm.hpp"

namespace tilefold {
namespace {

using namespace measuring;
using reference::Sample;

// Of results that are each a sum over every pixel.
constexpr int64_t kFewestLongSums = 16;

// The slots of each pass. A weight gradient has the first two and the last of a convolution's.
enum ConvSlot { kConvX, kConvW, kConvBias, kConvResidual, kConvScale, kConvZeroPoint, kConvY };
enum CarafeSlot { kCarafeX, kCarafeMask, kCarafeY, kCarafeDmask };
enum NormSlot { kNormX, kNormDy, kNormResult, kNormStatistics, kNormWeight, kNormBias, kNormDweight, kNormDbias };

CarafeData carafe_data(const Addresses& at) { return {at[kCarafeX], at[kCarafeMask], at[kCarafeY], at[kCarafeDmask]}; }

NormData norm_data(const Addresses& at) {
  return {at[kNormX],      at[kNormDy],   at[kNormResult],  static_cast<float*>(at[kNormStatistics]),
          at[kNormWeight], at[kNormBias], at[kNormDweight], at[kNormDbias]};
}

void require_batch(const TensorDesc& x) {
  require(x.shape[0] > 0, "x has shape ", x.shape, ", but an empty batch cannot be timed");
}

int64_t long_sums(int64_t terms) { return std::clamp(kReferenceMultiplies / terms, kFewestLongSums, kFewestSamples); }

// `arrange` makes the kernel's arguments from the addresses, the packed weights, the workspace and the context.
template <class K, class Arrange>
Entrant enter(const std::shared_ptr<const K>& kernel, Arrange arrange) {
  const KernelNeeds needs = kernel->needs();
  AlgorithmInfo info;
  info.estimated_seconds = needs.estimated_seconds;
  info.workspace_bytes = needs.workspace_bytes;
  info.packed_bytes = needs.packed_bytes;
  info.detail = needs.detail;
  return {info, [kernel] { kernel->compile(); },
          [kernel, arrange](const Addresses& at, Buffer packed, Buffer workspace, const Context& context) {
            kernel->run(arrange(at, packed.data, workspace.data, context));
          }};
}

}  // namespace

Scene conv_scene(const Problem& p, const ConvTensors& t, const Index3& upsample) {
  require_batch(t.x);
  // The weights' scale gives sums of about unit size, in which a missing bias shows.
  const double terms = std::ceil(p.flops() / 2 / static_cast<double>(t.y.elements()));
  const double integer_sum = 1e4 * std::sqrt(terms);
  const double step = (is_8_bit(t.y.dtype) ? 64.0 : 1.0) / integer_sum * p.quant.y_scale / p.quant.x_scale;
  const double w_scale = p.quantized() ? step : 1;
  Scene scene{p.device};
  const auto add_parameter = [&](ConvSlot slot, const std::optional<ConstTensorView>& tensor, double scale,
                                 double centre) {
    if (tensor) scene.slots[slot] = {.desc = *tensor, .parameter = true, .scale = scale, .centre = centre};
  };
  scene.slots[kConvX] = {.desc = t.x, .scale = 2};
  scene.slots[kConvY] = {.desc = t.y, .written = true};
  if (t.residual) scene.slots[kConvResidual] = {.desc = *t.residual};
  add_parameter(kConvW, t.w, 2 / std::sqrt(terms), 0);
  add_parameter(kConvBias, t.bias, p.w.bias_dtype == DType::int32 ? integer_sum : 1, 0);
  add_parameter(kConvScale, t.w_scale, w_scale / 2, w_scale);
  add_parameter(kConvZeroPoint, t.w_zero_point, 1, 0);
  const int64_t count = std::clamp(kReferenceMultiplies / static_cast<int64_t>(terms), kFewestSamples,
                                   p.device.kind == DeviceKind::cuda ? kMostGpuSamples : kMostSamples);
  scene.expect = [=](const Addresses& at) -> std::vector<Expectation> {
    const reference::Inputs inputs{at[kConvX], at[kConvW],     at[kConvBias],      at[kConvResidual],
                                   kPeriod,    at[kConvScale], at[kConvZeroPoint], upsample};
    return {{kConvY, reference::output_precision(p), reference::draw_samples(p, inputs, count)}};
  };
  return scene;
}

Scene weight_gradient_scene(const Problem& p, const TensorDesc& x, const TensorDesc& y, const TensorDesc& w) {
  require_batch(x);
  Scene scene{p.device};
  scene.slots[kConvX] = {.desc = x};
  scene.slots[kConvY] = {.desc = y};
  scene.slots[kConvW] = {.desc = w, .written = true, .parameter = true};
  scene.expect = [p](const Addresses& at) -> std::vector<Expectation> {
    const Dims shape{p.groups, p.out_channels, p.in_channels, p.axes[0].kernel, p.axes[1].kernel, p.axes[2].kernel};
    const auto indices = reference::sample_indices(shape, long_sums(p.batch * p.out_pixels()));
    std::vector<Sample> samples(indices.size());
    try_side_by_side(indices.size(), [&](size_t i) {
      const Dims& index = indices[i];
      const Index3 tap{index[3], index[4], index[5]};
      samples[i] = {
          p.w.offset(index[0], index[1], index[2], tap),
          reference::weight_gradient_at(p, at[kConvX], at[kConvY], kPeriod, index[0], index[1], index[2], tap)};
    });
    return {{kConvW, p.precision, samples}};
  };
  return scene;
}

Scene carafe_scene(const CarafeProblem& p, const CarafeTensors& t) {
  require_batch(t.x);
  const CarafeSlot written = p.pass == CarafePass::forward          ? kCarafeY
                             : p.pass == CarafePass::input_gradient ? kCarafeX
                                                                    : kCarafeDmask;
  Scene scene{p.device, {Slot{t.x}, Slot{t.mask}, Slot{t.y}}};
  scene.slots[written] = {.desc = t.written(p.pass), .written = true};
  scene.expect = [=](const Addresses& at) -> std::vector<Expectation> {
    return {{written, reference::precision_of(p.dtype),
             reference::draw_samples(p, carafe_data(at), kFewestSamples, kPeriod)}};
  };
  return scene;
}

Scene norm_scene(const NormProblem& p) {
  const auto dense = [&](DType dtype, const Dims& shape) {
    return TensorDesc(dtype, shape, MemoryFormat::channels_first, p.device);
  };
  const Dims shape{p.batch, p.pixels, p.channels};
  const TensorDesc parameter = dense(p.parameter_dtype, {p.channels});
  const DType result = p.backward ? p.x_dtype : p.y_dtype;
  Scene scene{p.device};
  // The backward pass takes its statistics as given, so any positive values serve.
  scene.slots[kNormX] = {.desc = dense(p.x_dtype, shape), .scale = 2, .centre = 1};
  scene.slots[kNormStatistics] = {
      .desc = dense(DType::float32, {2 * p.batch * p.groups}), .written = !p.backward, .scale = 0.5, .centre = 1};
  scene.slots[kNormResult] = {.desc = dense(result, shape), .written = true};
  scene.slots[kNormWeight] = {.desc = parameter, .parameter = true, .scale = 0.5, .centre = 1};
  if (p.backward) {
    scene.slots[kNormDy] = {.desc = dense(p.y_dtype, shape)};
    scene.slots[kNormDweight] = scene.slots[kNormDbias] = {.desc = parameter, .written = true, .parameter = true};
  } else {
    scene.slots[kNormBias] = {.desc = parameter, .parameter = true};
  }
  scene.expect = [=](const Addresses& at) {
    reference::NormDefinition definition(p, norm_data(at), kPeriod);
    std::vector<Expectation> expected;
    const auto expect = [&](NormSlot slot, DType dtype, const Dims& extents, int64_t count, auto value_at) {
      expected.push_back({slot, reference::precision_of(dtype), {}});
      for (const Dims& index : reference::sample_indices(extents, count))
        expected.back().samples.push_back({index[0], value_at(index[0])});
    };
    expect(kNormResult, result, {p.elements()}, kFewestSamples, [&](int64_t i) { return definition.result(i); });
    if (p.backward) {
      const int64_t count = long_sums(p.batch * p.pixels);
      expect(kNormDweight, p.parameter_dtype, {p.channels}, count, [&](int64_t c) { return definition.dweight(c); });
      expect(kNormDbias, p.parameter_dtype, {p.channels}, count, [&](int64_t c) { return definition.dbias(c); });
    } else {
      expect(kNormStatistics, DType::float32, {2 * p.batch * p.groups}, kFewestSamples,
             [&](int64_t i) { return definition.statistic(i); });
    }
    return expected;
  };
  return scene;
}

Entrant entrant_of(const Plan& plan, const ConvTensors& tensors) {
  const auto placed = [tensors](const Addresses& at) {
    ConvTensors t = tensors;
    t.x.data = at[kConvX], t.w.data = at[kConvW], t.y.data = at[kConvY];
    if (t.bias) t.bias->data = at[kConvBias];
    if (t.residual) t.residual->data = at[kConvResidual];
    if (t.w_scale) t.w_scale->data = at[kConvScale];
    if (t.w_zero_point) t.w_zero_point->data = at[kConvZeroPoint];
    return t;
  };
  return {plan.info(), [plan] { plan.compile(); },
          [=](const Addresses& at, Buffer packed, Buffer workspace, const Context& context) {
            plan.run(placed(at), packed, workspace, context);
          },
          [=](const Addresses& at, Buffer packed, Buffer, const Context& context) {
            plan.pack(placed(at), packed, context);
          }};
}

Entrant entrant_of(const std::shared_ptr<const Kernel>& kernel) {
  const auto run_args = [](const Addresses& at, void* packed, void* workspace, const Context& context) {
    return RunArgs{at[kConvX], packed, at[kConvResidual], at[kConvY], workspace, context};
  };
  const auto weights = [](const Addresses& at, void* packed, const Context& context) {
    return PackArgs{at[kConvW],        at[kConvBias], packed, context, static_cast<float*>(at[kConvScale]),
                    at[kConvZeroPoint]};
  };
  Entrant entrant = enter(kernel, run_args);
  entrant.pack = [=](const Addresses& at, Buffer packed, Buffer, const Context& context) {
    kernel->pack(weights(at, packed.data, context));
  };
  entrant.pack_and_run = [=](const Addresses& at, Buffer packed, Buffer workspace, const Context& context) {
    kernel->pack_and_run(weights(at, packed.data, context), run_args(at, packed.data, workspace.data, context));
  };
  return entrant;
}

Entrant entrant_of(const std::shared_ptr<const WeightGradientKernel>& kernel) {
  return enter(kernel, [](const Addresses& at, void*, void* workspace, const Context& context) {
    return WeightGradientArgs{at[kConvX], at[kConvY], at[kConvW], workspace, context};
  });
}

Entrant entrant_of(const std::shared_ptr<const CarafeKernel>& kernel) {
  return enter(kernel, [](const Addresses& at, void*, void* workspace, const Context& context) {
    return CarafeArgs{carafe_data(at), workspace, context};
  });
}

Entrant entrant_of(const std::shared_ptr<const NormKernel>& kernel) {
  return enter(kernel, [](const Addresses& at, void*, void* workspace, const Context& context) {
    return NormArgs{norm_data(at), workspace, context};
  });
}

}  // namespace tilefold
