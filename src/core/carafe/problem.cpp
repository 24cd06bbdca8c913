#include "core/carafe/problem.hpp"

#include <cstdlib>

#include "core/quantization.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

CarafeOperand operand_of(const ConstTensorView& tensor) {
  const auto stride = [&](int axis) { return tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]; };
  return {stride(0), stride(1), stride(2), stride(3), alignment_of(tensor.data)};
}

void check_tensor(const TensorDesc& tensor, const char* name, const Dims& shape, const char* formula,
                  const TensorDesc& x, const CarafeProblem& p) {
  check_desc(tensor, name);
  require(tensor.shape == shape, name, " has shape ", tensor.shape, ", but must have shape ", shape, ", which is ",
          formula, " for x of shape ", x.shape, ", kernel_size K = ", p.kernel, ", groups G = ", p.groups,
          " and scale_factor S = ", p.scale);
  require(tensor.device == x.device, name, " is on ", tensor.device, ", but x is on ", x.device);
  if (tensor.dtype != x.dtype) fail(ErrorCode::invalid_type, name, " is ", tensor.dtype, ", but x is ", x.dtype);
}

void check_mask(const TensorDesc& mask, const char* name, const TensorDesc& x, const CarafeProblem& p) {
  check_tensor(mask, name, carafe_mask_shape(p), p.logits ? "[N, G*K*K*S*S, H, W]" : "[N, G*K*K, H*S, W*S]", x, p);
}

CarafeProblem check_inputs(const TensorDesc& x, const TensorDesc& mask, const CarafeOptions& options) {
  const int64_t k = options.kernel_size;
  if (k > 0 && k % 2 == 0) {
    CarafeOptions odd = options;
    ++odd.kernel_size;
    fail(ErrorCode::invalid_argument, "kernel_size is ", k, ", but must be odd; the mask has shape ", mask.shape,
         ", and with kernel_size ", k + 1, " it must have shape ", carafe_mask_shape(carafe_geometry(x, odd)));
  }
  const CarafeProblem p = carafe_geometry(x, options);
  check_mask(mask, "mask", x, p);
  return p;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, CarafePass pass) {
  return out << std::array{"forward", "input_gradient", "mask_gradient"}[static_cast<size_t>(pass)];
}

bool CarafeOperand::channels_are_inner() const {
  return c != 0 && (x == 0 || std::abs(c) < std::abs(x)) && (y == 0 || std::abs(c) < std::abs(y));
}

double CarafeProblem::flops() const {
  return 2 * static_cast<double>(batch * groups * channels * height * width) * static_cast<double>(scale * scale) *
         static_cast<double>(taps());
}

double CarafeProblem::least_bytes() const {
  const double per_pixel =
      static_cast<double>(channels) + static_cast<double>(channels + taps()) * static_cast<double>(scale * scale);
  return static_cast<double>(batch * groups * height * width) * per_pixel * static_cast<double>(element_bytes(dtype));
}

CarafeProblem carafe_geometry(const TensorDesc& x, const CarafeOptions& options) {
  check_desc(x, "x");
  if (is_integer(x.dtype)) {
    fail(ErrorCode::invalid_type, "x is ", x.dtype, ", but CARAFE takes float32, float16, bfloat16 or float64");
  }
  require(x.shape.size() == 4, "x has shape ", x.shape, ", but must have the 4 axes [N, C, H, W]");
  require(x.shape[1] > 0 && x.shape[2] > 0 && x.shape[3] > 0, "x has shape ", x.shape,
          ", but only its batch may be empty");
  const int64_t k = options.kernel_size, g = options.groups, s = options.scale_factor;
  require(k >= 1 && k % 2 == 1, "kernel_size is ", k, ", but must be odd and at least 1");
  require(s >= 1, "scale_factor is ", s, ", but must be at least 1");
  require(g >= 1 && x.shape[1] % g == 0, "groups is ", g, ", but must be at least 1 and divide the ", x.shape[1],
          " channels of x");
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const double weights = real(g) * real(k) * real(k), phases = real(s) * real(s);
  require(weights * (options.logits ? phases : 1) <= kMaxExtent && real(s) * real(x.shape[2]) <= kMaxExtent &&
              real(s) * real(x.shape[3]) <= kMaxExtent &&
              std::max(weights, real(x.shape[1])) * phases * real(std::max<int64_t>(x.shape[0], 1)) *
                      real(x.shape[2] * x.shape[3]) <=
                  kMaxElements,
          "kernel_size is ", k, " and scale_factor is ", s, " for x of shape ", x.shape,
          ", but the mask and the output may have extents up to ", kMaxExtent, " and at most 2^44 elements");
  CarafeProblem p;
  p.dtype = x.dtype;
  p.device = x.device;
  p.batch = x.shape[0];
  p.groups = g;
  p.channels = x.shape[1] / g;
  p.height = x.shape[2];
  p.width = x.shape[3];
  p.kernel = k;
  p.scale = s;
  p.logits = options.logits;
  p.scratchpad_bytes = options.scratchpad_bytes;
  return p;
}

Dims carafe_mask_shape(const CarafeProblem& p) {
  if (p.logits) return {p.batch, p.groups * p.taps() * p.scale * p.scale, p.height, p.width};
  return {p.batch, p.groups * p.taps(), p.height * p.scale, p.width * p.scale};
}

Dims carafe_output_shape(const CarafeProblem& p) {
  return {p.batch, p.groups * p.channels, p.height * p.scale, p.width * p.scale};
}

CarafeProblem make_carafe_problem(CarafePass pass, const CarafeTensors& t, const CarafeOptions& options) {
  CarafeProblem p = check_inputs(t.x, t.mask, options);
  p.pass = pass;
  check_tensor(t.y, pass == CarafePass::forward ? "the output" : "dy", carafe_output_shape(p), "[N, C, H*S, W*S]", t.x,
               p);
  p.x = operand_of(t.x);
  p.mask = operand_of(t.mask);
  p.y = operand_of(t.y);
  if (pass == CarafePass::mask_gradient) {
    check_mask(t.dmask, "dmask", t.x, p);
    p.dmask = operand_of(t.dmask);
  }
  return p;
}

TensorDesc carafe_output_desc(const TensorDesc& x, const TensorDesc& mask, const CarafeOptions& options) {
  const Dims shape = carafe_output_shape(check_inputs(x, mask, options));
  const bool last = x.shape[2] * x.shape[3] > 1 && operand_of({nullptr, x}).channels_are_inner();
  return {x.dtype, shape, last ? MemoryFormat::channels_last : MemoryFormat::channels_first, x.device};
}

}  // namespace tilefold
