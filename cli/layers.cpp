#include "layers.hpp"

#include "core/quantization.hpp"
#include "core/upsampling.hpp"

namespace tilefold::cli {
namespace {

// PyTorch's default. It has no bearing on the time.
constexpr float kNormEps = 1e-5F;

void block(Workload& workload, int64_t c0) {
  ConvTensors& t = workload.tensors;
  const BlockedLayout layout = t.x.shape.size() == 2 + kAxes ? BlockedLayout::ndc1hwc0 : BlockedLayout::nc1hwc0;
  t.x = {nullptr, blocked_desc(t.x, layout, c0)};
  t.y = {nullptr, blocked_desc(t.y, layout, c0)};
  workload.options.layout = layout;
}

DescribedJob convolution_of(const SuiteLayer& layer, const Form& form) {
  const Workload workload = workload_of(layer, form);
  const ConvTensors& t = workload.tensors;
  return {layer.pass == Pass::forward          ? forward_job(workload)
          : layer.pass == Pass::input_gradient ? input_gradient_job(workload)
                                               : weight_gradient_job(workload),
          {{"x", t.x.shape}, {"w", t.w.shape}, {"y", t.y.shape}}};
}

DescribedJob carafe_of(const SuiteLayer& layer, const Form& form) {
  const CarafeTensors t = describe_carafe({form.dtype, layer.x, form.layout, form.device}, layer.carafe, form.layout);
  const CarafePass pass = layer.pass == Pass::forward          ? CarafePass::forward
                          : layer.pass == Pass::input_gradient ? CarafePass::input_gradient
                                                               : CarafePass::mask_gradient;
  return {carafe_job(pass, t, layer.carafe), {{"x", t.x.shape}, {"mask", t.mask.shape}, {"y", t.y.shape}}};
}

DescribedJob norm_of(const SuiteLayer& layer, const Form& form) {
  NormProblem problem = make_norm_problem({form.dtype, layer.x, form.layout, form.device}, form.dtype, form.dtype,
                                          layer.norm_groups, kNormEps);
  problem.backward = layer.pass != Pass::forward;
  return {norm_job(problem, layer.options.algorithm), {{"x", layer.x}, {"y", layer.x}}};
}

}  // namespace

DType dtype_of(Precision precision) {
  return precision == Precision::fp16 || precision == Precision::fp8 ? DType::float16
         : precision == Precision::bf16                              ? DType::bfloat16
         : precision == Precision::fp64                              ? DType::float64
         : precision == Precision::int8                              ? DType::int8
                                                                     : DType::float32;
}

std::string reason_to_skip(const SuiteLayer& layer, const Form& form) {
  const bool convolution = layer.family == Family::convolution;
  if ((layer.pass == Pass::weight_gradient && !convolution) ||
      (layer.pass == Pass::mask_gradient && layer.family != Family::carafe))
    return cat(layer.op_name(), " has no pass named ", layer.pass);
  if (convolution && layer.pass == Pass::forward) return "";
  const std::string subject = convolution ? "a gradient" : layer.op_name();
  if (form.c0) return subject + " takes no blocked tensors";
  if (is_8_bit(form.dtype)) return subject + " has no 8-bit form";
  if (layer.family == Family::group_norm && form.layout != MemoryFormat::channels_last)
    return subject + " takes only channels-last tensors";
  return upsamples(layer.options) ? "a layer with upsample has no backward pass" : "";
}

Workload workload_of(const SuiteLayer& layer, const Form& form) {
  const bool quantized = is_8_bit(form.dtype);
  Workload workload{layer.op, {}, layer.options};
  if (quantized) {
    workload.options.quantization = {
        .x_zero_point = form.dtype == DType::uint8 ? 120 : 0, .x_scale = 0.03F, .y_scale = 0.05F};
  }
  const auto dense = [&](DType dtype, const Dims& shape, MemoryFormat format = MemoryFormat::channels_first) {
    return TensorView(nullptr, {dtype, shape, format, form.device});
  };
  ConvTensors& t = workload.tensors;
  t.x = dense(form.dtype, layer.x, form.layout);
  // A model that is trained channels-last keeps its weights so too.
  t.w = dense(quantized ? DType::int8 : form.dtype, layer.w,
              layer.pass == Pass::forward ? MemoryFormat::channels_first : form.layout);
  t.y = dense(form.dtype, output_desc(layer.op, t.x, t.w, workload.options).shape, form.layout);
  t.bias = dense(quantized ? DType::int32 : form.dtype, {t.y.shape[1]});
  if (quantized) t.w_scale = dense(DType::float32, {t.y.shape[1]});
  if (form.c0) block(workload, *form.c0);
  if (layer.residual) t.residual = t.y;
  return workload;
}

DescribedJob job_of(const SuiteLayer& layer, const Form& form) {
  if (layer.family == Family::convolution) return convolution_of(layer, form);
  return layer.family == Family::carafe ? carafe_of(layer, form) : norm_of(layer, form);
}

}  // namespace tilefold::cli
