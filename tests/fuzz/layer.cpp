// Any numbers as a call: it is refused with an Error, or every planner of the CPU and of two GPUs answers it, quickly,
// in little memory and without overflow. No kernel runs.
#include <fuzzer/FuzzedDataProvider.h>

#include <bit>

#include "core/quantization.hpp"
#include "core/views.hpp"
#include "dispatch/backends.hpp"

namespace tilefold {
namespace {

// Mostly what a valid call would have, so that the checks deep inside are reached.
class Source {
 public:
  Source(const uint8_t* data, size_t size) : bytes_(data, size) {}

  int below(int limit) { return bytes_.ConsumeIntegralInRange(0, limit - 1); }
  bool rarely() { return below(16) == 15; }
  float real() { return std::bit_cast<float>(bytes_.ConsumeIntegral<uint32_t>()); }

  int64_t number(int64_t least) {
    const int kind = below(256);
    if (kind < 200) return least + kind % 20;
    if (kind < 250) return (int64_t{1} << below(33)) + below(3) - 1;
    return bytes_.ConsumeIntegral<int64_t>();
  }

  template <class Enum>
  Enum one_of(int count) {
    return static_cast<Enum>(rarely() ? below(256) - 8 : below(count));
  }

  Dims option(int rank, int64_t least) {
    Dims values;
    for (int count = rarely() ? below(6) : below(2) * rank; count > 0; --count) values.push_back(number(least));
    return values;
  }

  TensorDesc tensor(DType dtype, const Dims& shape, Device device) {
    TensorDesc desc(dtype, shape, static_cast<MemoryFormat>(below(2)), device);
    if (!rarely()) return desc;
    if (rarely()) desc.dtype = one_of<DType>(7);
    if (rarely()) desc.strides = option(shape.size(), -3);
    for (Dims* dims : {&desc.strides, &desc.strides, &desc.shape}) {
      if (!dims->empty() && below(2) == 1) (*dims)[below(dims->size())] = number(-3);
    }
    return desc;
  }

 private:
  FuzzedDataProvider bytes_;
};

// Wraps, so that the overflows found are the library's.
int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

ConvOptions draw_options(Source& source, int rank) {
  ConvOptions options{.stride = source.option(rank, 1),
                      .padding = source.option(rank, 0),
                      .dilation = source.option(rank, 1),
                      .groups = source.below(2) == 0 ? 1 : source.number(1)};
  if (source.rarely()) options.padding_end = source.option(rank, 0);
  if (source.rarely()) options.auto_pad = source.one_of<AutoPad>(3);
  if (source.rarely()) options.output_padding = source.option(rank, 0);
  if (source.rarely()) options.output_shape = source.option(rank, 1);
  if (source.rarely()) options.upsample = source.option(rank, 1);
  if (source.rarely()) options.input_activation = {source.one_of<ActivationKind>(10), source.real()};
  if (source.rarely()) options.activation = {source.one_of<ActivationKind>(10), source.real(), source.real()};
  if (source.rarely()) options.output_scale = source.real();
  if (source.rarely()) options.precision = source.one_of<Precision>(8);
  if (source.rarely()) options.workspace_limit = source.number(0);
  if (source.rarely()) options.buffers = {source.number(0), source.number(0)};
  if (source.rarely()) {
    options.quantization = {static_cast<int32_t>(source.number(-3)), source.real(), source.real(),
                            static_cast<int32_t>(source.number(-3)), source.one_of<Rounding>(2)};
  }
  return options;
}

template <class Algorithms>
void ask_one(Source& source, const Algorithms& algorithms, const Request& request) {
  ask(algorithms[source.below(static_cast<int>(algorithms.size()))], request);
}

void try_backward(Source& source, Operator op, const ConvTensors& t, const ConvOptions& options, const Target& target) {
  const Device device = t.x.device;
  const auto like = [&](const TensorDesc& tensor) {
    return TensorView(nullptr, source.tensor(tensor.dtype, tensor.shape, device));
  };
  BackwardTensors tensors{t.x, t.w, t.y, like(t.x), like(t.w)};
  if (t.bias) tensors.dbias = like(*t.bias);
  if (t.residual) tensors.dresidual = like(t.y);
  (source.below(2) == 0 ? tensors.y : tensors.preactivation) = like(t.y);
  const BackwardSteps steps = make_backward_steps(op, tensors, options);
  if (steps.input_gradient && source.below(2) == 0)
    return ask_one(source, algorithms_for(device.kind), {*steps.input_gradient, target, "", options.workspace_limit});
  if (steps.weight_gradient && steps.weight_gradient->batch > 0)
    ask_one(source, algorithms_for<WeightGradientKernel>(device.kind),
            {*steps.weight_gradient, target, "", options.workspace_limit});
}

void try_convolution(Source& source, Device device, const Target& target) {
  const auto op = source.one_of<Operator>(2);
  const auto dtype = source.one_of<DType>(6);
  const int rank = 1 + source.below(3);
  ConvOptions options = draw_options(source, rank);
  const int64_t in = source.number(1), out = source.number(1), groups = options.groups;
  Dims x{source.number(0), times(in, groups)};
  Dims w = op == Operator::conv ? Dims{times(out, groups), in} : Dims{x[1], out};
  for (int axis = 0; axis < rank; ++axis) x.push_back(source.number(1)), w.push_back(source.number(1));

  ConvTensors t{.x = {nullptr, source.tensor(dtype, x, device)}, .w = {nullptr, source.tensor(dtype, w, device)}};
  if (source.rarely())
    t.x = {nullptr, blocked_desc(t.x, options.layout = source.one_of<BlockedLayout>(6), source.number(0))};
  if (source.rarely()) {
    options.weight_shape = w;
    t.w = {nullptr,
           blocked_desc(t.w, options.weight_layout = source.one_of<BlockedLayout>(6), source.number(0), groups)};
  }
  const TensorDesc y = output_desc(op, t.x, t.w, options);
  t.y = {nullptr, source.tensor(y.dtype, y.shape, device)};
  const auto per_channel = [&](DType type) {
    return ConstTensorView(nullptr, source.tensor(type, {times(out, groups)}, device));
  };
  if (source.below(2) == 1) t.bias = per_channel(is_8_bit(dtype) ? DType::int32 : dtype);
  if (source.rarely()) t.residual = {nullptr, source.tensor(y.dtype, y.shape, device)};
  if (options.quantization.x_scale) t.w_scale = per_channel(DType::float32);
  if (source.rarely()) t.w_zero_point = per_channel(dtype);

  if (source.below(4) == 3) return try_backward(source, op, t, options, target);
  ask_one(source, algorithms_for(device.kind), {make_problem(op, t, options), target, "", options.workspace_limit});
  may_overlap(t.y, t.x);
}

void try_carafe(Source& source, Device device, const Target& target) {
  const CarafeOptions options{source.number(1),
                              source.number(1),
                              source.number(1),
                              source.below(2) == 1,
                              "",
                              static_cast<size_t>(source.rarely() ? source.number(0) : 0)};
  const Dims shape{source.number(0), times(source.number(1), options.groups), source.number(1), source.number(1)};
  const TensorDesc x = source.tensor(source.one_of<DType>(4), shape, device);
  const CarafeProblem geometry = carafe_geometry(x, options);
  const ConstTensorView mask(nullptr, source.tensor(x.dtype, carafe_mask_shape(geometry), device));
  const ConstTensorView y(nullptr, source.tensor(x.dtype, carafe_output_shape(geometry), device));
  const CarafeProblem problem =
      make_carafe_problem(static_cast<CarafePass>(source.below(3)), {{nullptr, x}, mask, y, mask}, options);
  for (const CarafeAlgorithm& algorithm : algorithms_for<CarafeKernel>(device.kind)) algorithm.plan(problem, target);
  plan_carafe_tiles(x, options,
                    {static_cast<size_t>(source.number(0)), static_cast<size_t>(source.number(0)), source.number(0)});
}

}  // namespace
}  // namespace tilefold

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tilefold;
  Source source(data, size);
  const std::array targets{Target{1}, Target{24}, Target{132, 90, 227 << 10}, Target{40, 75, 64 << 10}};
  const Target& target = targets[source.below(targets.size())];
  const Device device{target.compute_capability > 0 ? DeviceKind::cuda : DeviceKind::cpu};
  try {
    (source.below(8) == 7 ? try_carafe : try_convolution)(source, device, target);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
