#include "selection.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "core/quantization.hpp"
#include "cuda/runtime/device.hpp"
#include "operators/backends.hpp"
#include "operators/tuning.hpp"
#include "tilefold/tune.hpp"

namespace tilefold::cli {
namespace {

Device best_device() {
  try {
    cuda::device_info(0);
    return {DeviceKind::cuda, 0};
  } catch (const Error&) {
    return {};
  }
}

Device parse_device(const std::string& typed) {
  const std::string name = lower_case(typed);
  if (name.empty()) return best_device();
  if (name == "cpu") return {};
  Device device{DeviceKind::cuda, 0};
  if (name == "cuda") return device;
  if (name.starts_with("cuda:")) {
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + 5, end, device.index);
    if (error == std::errc() && stop == end) return device;
  }
  fail(ErrorCode::invalid_argument, "--device is \"", typed, "\", but must be cpu, cuda or cuda:N");
}

MemoryFormat parse_layout(const std::string& typed) {
  std::string name = lower_case(typed);
  std::replace(name.begin(), name.end(), '-', '_');
  if (name.empty() || name == "channels_last" || name == "blocked") return MemoryFormat::channels_last;
  require(name == "channels_first", "--layout is \"", typed,
          "\", but must be channels_last, channels_first or blocked");
  return MemoryFormat::channels_first;
}

bool matches(const std::string& name, const std::string& filter) {
  return lower_case(name).find(lower_case(filter)) != std::string::npos ||
         fnmatch(filter.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
}

DType dtype_of(Precision precision) {
  return precision == Precision::fp16   ? DType::float16
         : precision == Precision::bf16 ? DType::bfloat16
         : precision == Precision::fp64 ? DType::float64
         : precision == Precision::int8 ? DType::int8
                                        : DType::float32;
}

ConvTensors describe(const SuiteLayer& layer, DType dtype, const Selection& selection) {
  const Device device = selection.device;
  const TensorDesc x(dtype, layer.x, selection.layout, device),
      w(is_8_bit(dtype) ? DType::int8 : dtype, layer.w, MemoryFormat::channels_first, device);
  const Dims shape = output_desc(layer.op, x, w, layer.options).shape;
  const auto per_channel = [&](DType type) {
    return ConstTensorView(nullptr, TensorDesc(type, {shape[1]}, MemoryFormat::channels_first, device));
  };
  ConvTensors tensors{{nullptr, x},
                      {nullptr, w},
                      {nullptr, TensorDesc(dtype, shape, selection.layout, device)},
                      per_channel(is_8_bit(dtype) ? DType::int32 : dtype)};
  if (is_8_bit(dtype)) tensors.w_scale = per_channel(DType::float32);
  if (layer.residual) tensors.residual = tensors.y;
  return tensors;
}

void block(Workload& workload, int64_t c0) {
  ConvTensors& t = workload.tensors;
  const BlockedLayout layout = t.x.shape.size() == 2 + kAxes ? BlockedLayout::ndc1hwc0 : BlockedLayout::nc1hwc0;
  t.x = {nullptr, blocked_desc(t.x, layout, c0)};
  t.y = {nullptr, blocked_desc(t.y, layout, c0)};
  if (t.residual) t.residual = t.y;
  workload.options.layout = layout;
}

void set_size(int64_t& size, std::optional<size_t> given) {
  if (given) size = static_cast<int64_t>(std::min<size_t>(*given, std::numeric_limits<int64_t>::max()));
}

CarafeLayer describe_carafe_layer(const SuiteLayer& layer, DType dtype, const Selection& selection,
                                  const Arguments& arguments) {
  CarafeOptions options = *layer.carafe;
  options.algorithm = arguments.algorithm;
  options.scratchpad_bytes = arguments.scratchpad.value_or(0);
  const CarafeTensors tensors =
      describe_carafe({dtype, layer.x, selection.layout, selection.device}, options, selection.layout);
  return {tensors, options, make_carafe_problem(layer.pass, tensors, options)};
}

// Empty if there is none.
std::string reason_to_skip(const SuiteLayer& layer, DType dtype, const Selection& selection,
                           const Arguments& arguments) {
  if (!layer.carafe)
    return layer.pass == CarafePass::forward ? "" : "the command takes only a convolution's forward pass";
  if (selection.c0) return "CARAFE takes no blocked tensors";
  if (arguments.writes_tuning) return "CARAFE has nothing to tune";
  return is_8_bit(dtype) ? "CARAFE has no 8-bit form" : "";
}

}  // namespace

void SelectedLayer::attempt(const std::function<void()>& work) {
  try {
    if (usable()) work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
}

void SelectedLayer::add_failure(const std::string& algorithm, const std::string& reason) {
  failure += cat(failure.empty() ? "" : "; ", algorithm, ": ", reason);
}

Suite filtered_suite(const Arguments& arguments) {
  Suite suite = !arguments.suite.empty()         ? read_suite(arguments.suite)
                : !arguments.layer_flags.empty() ? Suite{layer_from_flags(arguments.layer_flags)}
                                                 : builtin_suite();
  const auto& filters = arguments.filters;
  for (const std::string& filter : filters) {
    require(std::any_of(suite.begin(), suite.end(), [&](const auto& layer) { return matches(layer.name, filter); }),
            "--filter is \"", filter, "\", which matches no layer's name");
  }
  std::erase_if(suite, [&](const SuiteLayer& layer) {
    return !filters.empty() && std::none_of(filters.begin(), filters.end(),
                                            [&](const auto& filter) { return matches(layer.name, filter); });
  });
  return suite;
}

Selection select(const Arguments& arguments, Suite suite) {
  Selection selection;
  selection.layout = parse_layout(arguments.layout);
  if (lower_case(arguments.layout) == "blocked") selection.c0 = arguments.c0.value_or(0);
  require(!arguments.c0 || (selection.c0 && *arguments.c0 >= 1), "--c0 is ", arguments.c0.value_or(0),
          ", but must be positive, and needs --layout blocked");
  selection.device = parse_device(arguments.device);
  selection.device_name = device_name(selection.device);
  const bool on_gpu = selection.device.kind == DeviceKind::cuda;
  if (arguments.threads) {
    require(!on_gpu, "--threads is for the CPU, but the device is ", selection.device, "; add --device cpu");
    set_num_threads(*arguments.threads);
  }
  if (!on_gpu) selection.threads = complete({}, selection.device).executor->concurrency();
  const auto is_pinned = [&](const CarafeAlgorithm& algorithm) { return algorithm.name == arguments.algorithm; };
  if (!arguments.algorithm.empty() && std::ranges::none_of(carafe_algorithms(selection.device.kind), is_pinned)) {
    find_algorithm(algorithms_for(selection.device.kind), arguments.algorithm, selection.device);
  }
  if (!arguments.tuning_file.empty() || arguments.untuned) {
    require(arguments.untuned || arguments.writes_tuning || std::filesystem::exists(arguments.tuning_file),
            "--tuning-file is \"", arguments.tuning_file, "\", but there is no such file");
    set_tuning_file(arguments.tuning_file);
  }

  Precision precision = Precision::automatic;
  std::optional<DType> dtype;
  if (!arguments.precision.empty()) {
    precision = parse_precision(lower_case(arguments.precision), "--precision");
    dtype = dtype_of(precision);
  }
  if (!arguments.dtype.empty()) dtype = parse_dtype(arguments.dtype);

  for (SuiteLayer& layer : suite) {
    if (!arguments.pass.empty()) layer.pass = parse_pass(arguments.pass);
    const DType type = dtype.value_or(layer.dtype.value_or(on_gpu ? DType::float16 : DType::float32));
    set_size(layer.options.buffers.input_bytes, arguments.input_buffer);
    set_size(layer.options.buffers.accumulator_bytes, arguments.accumulator_buffer);
    layer.options.precision = precision;
    layer.options.algorithm = arguments.algorithm;
    layer.options.workspace_limit = arguments.workspace_limit.value_or(layer.options.workspace_limit);
    SelectedLayer& selected = selection.layers.emplace_back();
    selected.name = layer.name;
    selected.skipped = reason_to_skip(layer, type, selection, arguments);
    selected.names_activation = layer.names_activation;
    selected.attempt([&] {
      if (layer.carafe) {
        selected.carafe = describe_carafe_layer(layer, type, selection, arguments);
        return;
      }
      if (is_8_bit(type)) {
        layer.options.quantization = {
            .x_zero_point = type == DType::uint8 ? 120 : 0, .x_scale = 0.03F, .y_scale = 0.05F};
      }
      selected.workload = {layer.op, describe(layer, type, selection), layer.options};
      if (selection.c0) block(selected.workload, *selection.c0);
      const Request request = make_request(layer.op, selected.workload.tensors, selected.workload.options, {});
      selected.problem = request.problem;
      if (arguments.algorithm.empty() && !arguments.writes_tuning) selected.tuned = tuned_algorithm(request);
    });
  }
  return selection;
}

}  // namespace tilefold::cli
