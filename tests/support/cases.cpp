#include "support/cases.hpp"

#include <algorithm>
#include <numeric>

#include "core/blocked.hpp"
#include "core/problem.hpp"
#include "core/quantization.hpp"
#include "core/text.hpp"

namespace tilefold::testing {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % static_cast<uint64_t>(limit)); }
  bool one_in(int64_t n) { return below(n) == 0; }
  template <class T>
  T among(const std::vector<T>& values) {
    return values[below(std::ssize(values))];
  }

 private:
  std::mt19937_64 random_;
};

void draw_geometry(Dice& dice, const CaseSpace& space, Case& c) {
  ConvOptions& o = c.options;
  const bool transposed = c.op == Operator::conv_transpose, uniform = dice.one_in(2);
  const int64_t rank = 1 + dice.below(3), in = dice.among(space.in_channels), out = dice.among(space.out_channels);
  o.groups = dice.among(space.groups);
  c.x = {dice.among(space.batches), in * o.groups};
  c.w = transposed ? Dims{in * o.groups, out} : Dims{out * o.groups, in};
  if (dice.one_in(6)) o.auto_pad = dice.one_in(2) ? AutoPad::same_upper : AutoPad::same_lower;
  const bool shaped = transposed && dice.one_in(8);
  for (int i = 0; i < rank; ++i) {
    const bool repeat = uniform && i > 0;
    c.x.push_back(1 + dice.below(space.longest[rank - 1]));
    c.w.push_back(repeat ? c.w[2] : dice.among(space.kernels));
    o.stride.push_back(repeat ? o.stride[0] : dice.among(space.strides));
    o.dilation.push_back(repeat ? o.dilation[0] : dice.among(space.dilations));
    const int64_t window = (c.w[2 + i] - 1) * o.dilation[i] + 1;
    if (transposed) o.output_padding.push_back(dice.below(std::max(o.stride[i], o.dilation[i])));
    if (shaped) {
      o.output_shape.push_back(c.x[2 + i] * o.stride[i] + dice.below(window + 3) - 1);
    } else if (o.auto_pad == AutoPad::none) {
      o.padding.push_back(dice.one_in(2) ? (window - 1) / 2 : dice.below(window + 2));
      o.padding_end.push_back(dice.one_in(3) ? dice.below(window + 2) : o.padding[i]);
    }
  }
}

void draw_epilogue(Dice& dice, Case& c) {
  ConvOptions& o = c.options;
  c.bias = !dice.one_in(4);
  c.float32_bias = dice.one_in(4);
  if (dice.one_in(3)) c.residual = dice.one_in(2) ? Residual::separate : Residual::in_place;
  if (dice.one_in(4)) o.input_activation = {dice.one_in(2) ? ActivationKind::relu : ActivationKind::leaky_relu, 0.1F};
  if (dice.one_in(4)) o.output_scale = dice.one_in(2) ? 0.375F : -1.5F;
  if (dice.one_in(2)) o.activation = {static_cast<ActivationKind>(1 + dice.below(9)), -0.75F, 1.25F};
}

// Keeps what the output's type allows of the epilogue.
void draw_quantization(Dice& dice, Case& c) {
  ConvOptions& o = c.options;
  const auto zero_point = [&](DType dtype) {
    const int64_t level = dice.one_in(2) ? dice.below(256) : dice.among<int64_t>({0, 255, -lowest_of(dtype)});
    return lowest_of(dtype) + static_cast<int32_t>(level);
  };
  c.quant = {.w_dtype = dice.one_in(3) ? DType::uint8 : DType::int8,
             .y_dtype = dice.among<DType>({DType::int8, DType::int8, DType::uint8, DType::uint8, DType::int32,
                                           DType::int32, DType::float32, DType::float16, DType::bfloat16}),
             .w_scale = dice.one_in(4) ? Per::tensor : Per::channel,
             .w_zero_point = dice.among<Per>({Per::nothing, Per::nothing, Per::tensor, Per::channel}),
             .extreme = dice.one_in(4)};
  const DType y = c.quant.y_dtype;
  c.quant.ties = is_8_bit(y) && !c.quant.extreme && dice.one_in(3);
  o.input_activation = {};
  o.quantization.x_zero_point = zero_point(c.dtype);
  if (y != DType::int32) o.quantization.x_scale = c.quant.ties ? 0.25F : 0.037F;
  if (!is_integer(y)) return;
  c.float32_bias = false;
  c.residual = Residual::none;
  o.output_scale = 1;
  o.activation = {};
  if (y == DType::int32) return;
  o.activation = {static_cast<ActivationKind>(dice.below(4)), -2.75F, 1.25F};
  o.quantization.y_scale = c.quant.ties ? 0.125F : 0.083F;
  o.quantization.y_zero_point = zero_point(y);
  o.quantization.rounding = dice.one_in(2) ? Rounding::half_even : Rounding::half_away;
}

// A relative bound says little of a handful of outputs, any of which may be a sum that cancels.
bool is_usable(const Case& c, const CaseSpace& space) {
  try {
    const ConvTensors tensors = describe(c);
    const Problem problem = make_problem(c.op, tensors, c.options);
    const int64_t outputs = problem.batch * problem.groups * problem.out_channels * problem.out_pixels();
    // Leaves room for any zero points, and for a bias of half the largest sum.
    if (problem.quant.terms * 255 * 255 > INT32_MAX / 3 * 2) return false;
    return outputs >= 32 &&
           problem.flops() + 20.0 * static_cast<double>(outputs * problem.axes[2].kernel) <= space.most_flops;
  } catch (const Error&) {
    return false;
  }
}

TensorDesc lay_out_activations(const Case& c, DType dtype, const Dims& plain, Layout layout, Device device,
                               uint64_t seed) {
  if (c.c0 == 0) return lay_out(dtype, plain, layout, device, seed);
  const Dims shape = blocked_shape(plain, c.options.layout, c.c0);
  if (layout == Layout::scrambled) return lay_out(dtype, shape, layout, device, seed);
  Dims wider = shape;
  wider[block_axis(c.options.layout)] += layout == Layout::channel_slice ? 1 : 0;
  TensorDesc desc(dtype, wider, MemoryFormat::channels_first, device);
  desc.shape = shape;
  return desc;
}

}  // namespace

Case with_blocks(Case c, int64_t c0, int64_t w_c0) {
  ConvOptions& o = c.options;
  const bool deep = c.x.size() == 5;
  c.c0 = c0;
  c.w_c0 = w_c0;
  if (c0 != 0) o.layout = deep ? BlockedLayout::ndc1hwc0 : BlockedLayout::nc1hwc0;
  if (w_c0 == 0) return c;
  o.weight_layout = deep ? BlockedLayout::fractal_z_3d : BlockedLayout::fractal_z;
  o.weight_shape = c.w;
  if (c.op == Operator::conv_transpose) o.weight_shape[0] = c.w[1] * o.groups, o.weight_shape[1] = c.w[0] / o.groups;
  return c;
}

std::ostream& operator<<(std::ostream& out, const Case& c) {
  constexpr std::array kLayouts{"first", "last", "slice", "scrambled"};
  const auto name = [&](Layout layout) { return kLayouts[static_cast<size_t>(layout)]; };
  const ConvOptions& o = c.options;
  if (is_8_bit(c.dtype)) {
    out << "w " << c.quant.w_dtype << " y " << c.quant.y_dtype << " zero points " << o.quantization.x_zero_point << '/'
        << static_cast<int>(c.quant.w_zero_point) << '/' << o.quantization.y_zero_point << " rounding "
        << static_cast<int>(o.quantization.rounding) << " extreme " << c.quant.extreme << ' ';
  }
  if (c.w_scale != Per::nothing) out << "w_scale " << static_cast<int>(c.w_scale) << ' ';
  if (c.c0 != 0 || c.w_c0 != 0) out << "c0 " << c.c0 << '/' << c.w_c0 << ' ';
  return out << "seed " << c.seed << ": " << c.op << ' ' << c.dtype << '/' << o.precision << " x" << c.x << " w" << c.w
             << " groups " << o.groups << " stride" << o.stride << " dilation" << o.dilation << " padding" << o.padding
             << o.padding_end << " mode " << static_cast<int>(o.auto_pad) << " output_padding" << o.output_padding
             << " output_shape" << o.output_shape << " upsample" << o.upsample << " layouts " << name(c.x_layout)
             << "->" << name(c.y_layout) << " bias " << c.bias << " residual " << static_cast<int>(c.residual)
             << " scale " << o.output_scale << " activations " << o.input_activation.kind << '/' << o.activation.kind;
}

Case random_case(uint64_t seed, const CaseSpace& space) {
  Dice dice(seed);
  for (;;) {
    Case c{.op = dice.one_in(2) ? Operator::conv : Operator::conv_transpose,
           .dtype = dice.among(space.dtypes),
           .seed = seed};
    if (c.dtype == DType::float32) c.options.precision = dice.among(space.float32_precisions);
    draw_geometry(dice, space, c);
    draw_epilogue(dice, c);
    if (is_8_bit(c.dtype)) draw_quantization(dice, c);
    c.x_layout = dice.among(space.layouts);
    c.y_layout = dice.one_in(3) ? dice.among(space.layouts) : c.x_layout;
    c.residual_layout = dice.one_in(3) ? dice.among(space.layouts) : c.y_layout;
    c.w_layout = static_cast<Layout>(dice.below(4));
    if (!space.blocks.empty()) c = with_blocks(c, dice.among(space.blocks));
    if (!space.weight_blocks.empty()) c = with_blocks(c, c.c0, dice.among(space.weight_blocks));
    if (!is_usable(c, space)) continue;
    if (!is_8_bit(c.dtype)) c.w_scale = dice.among(space.w_scales);
    return c;
  }
}

TensorDesc lay_out(DType dtype, const Dims& shape, Layout layout, Device device, uint64_t seed) {
  Dims padded = shape;
  if (layout == Layout::channel_slice && shape.size() > 2) padded[1] += 8;
  TensorDesc desc(dtype, padded,
                  layout == Layout::channels_first ? MemoryFormat::channels_first : MemoryFormat::channels_last,
                  device);
  desc.shape = shape;
  if (layout != Layout::scrambled) return desc;
  Dice dice(seed);
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  for (int i = shape.size() - 1; i > 0; --i) std::swap(order[i], order[dice.below(i + 1)]);
  int64_t step = 1 + dice.below(2);
  for (const int axis : order) {
    desc.strides[axis] = dice.one_in(4) ? -step : step;
    step = step * std::max<int64_t>(shape[axis], 1) + dice.below(3);
  }
  return desc;
}

ConvTensors describe(const Case& c, Device device) {
  const bool quantized = is_8_bit(c.dtype);
  const DType w_dtype = quantized ? c.quant.w_dtype : c.dtype, y_dtype = quantized ? c.quant.y_dtype : c.dtype;
  ConvTensors tensors{.x = {nullptr, lay_out_activations(c, c.dtype, c.x, c.x_layout, device, c.seed + 1)},
                      .w = {nullptr, lay_out(w_dtype, c.w, c.w_layout, device, c.seed + 2)}};
  ConvOptions plain = c.options;
  plain.layout = plain.weight_layout = BlockedLayout::none;
  plain.weight_shape = {};
  const Dims shape = output_desc(c.op, {c.dtype, c.x, MemoryFormat::channels_first, device}, tensors.w, plain).shape;
  if (c.w_c0 != 0) {
    tensors.w = {nullptr,
                 blocked_desc(unblocked_weights(tensors.w, c.options), c.options.weight_layout, c.w_c0, plain.groups)};
  }
  tensors.y = {nullptr, lay_out_activations(c, y_dtype, shape, c.y_layout, device, c.seed + 3)};
  const auto vector = [&](DType dtype, Per per, uint64_t salt) {
    return ConstTensorView(nullptr,
                           lay_out(dtype, {per == Per::channel ? shape[1] : 1}, c.w_layout, device, c.seed + salt));
  };
  if (c.bias)
    tensors.bias = vector(c.float32_bias ? DType::float32 : quantized ? DType::int32 : c.dtype, Per::channel, 4);
  if (quantized && y_dtype != DType::int32) tensors.w_scale = vector(DType::float32, c.quant.w_scale, 6);
  if (!quantized && c.w_scale != Per::nothing) tensors.w_scale = vector(DType::float32, c.w_scale, 6);
  if (quantized && c.quant.w_zero_point != Per::nothing)
    tensors.w_zero_point = vector(w_dtype, c.quant.w_zero_point, 7);
  if (c.residual == Residual::in_place) tensors.residual = tensors.y;
  if (c.residual == Residual::separate)
    tensors.residual = {nullptr, lay_out_activations(c, y_dtype, shape, c.residual_layout, device, c.seed + 5)};
  return tensors;
}

}  // namespace tilefold::testing
