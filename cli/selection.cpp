#include "selection.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "cuda/runtime/device.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/tuning.hpp"
#include "measure/tune.hpp"
#include "system/system.hpp"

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

// `*` stands for any text, and `?` for any letter. On a mismatch the last `*` takes one more letter.
bool fits_pattern(std::string_view name, std::string_view pattern) {
  size_t at = 0, after_star = 0, taken = 0;
  for (size_t i = 0; i < name.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at, taken = i;
    } else if (at < pattern.size() && (pattern[at] == '?' || pattern[at] == name[i])) {
      ++at, ++i;
    } else if (after_star > 0) {
      at = after_star, i = ++taken;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

bool matches(const std::string& name, const std::string& filter) {
  const std::string lower = lower_case(name), wanted = lower_case(filter);
  return lower.find(wanted) != std::string::npos || fits_pattern(lower, wanted);
}

void set_size(int64_t& size, std::optional<size_t> given) {
  if (given) size = static_cast<int64_t>(std::min<size_t>(*given, std::numeric_limits<int64_t>::max()));
}

template <class... Kernels>
void check_pin(const std::string& name, Device device) {
  std::vector<std::string> names;
  const auto add = [&](const auto& algorithms) {
    for (const auto& algorithm : algorithms) {
      if (std::ranges::count(names, algorithm.name) > 0) continue;
      for (int tiling = 1; tiling <= algorithm.tilings; ++tiling) names.push_back(tiling_name(algorithm.name, tiling));
    }
  };
  (add(algorithms_for<Kernels>(device.kind)), ...);
  require(std::ranges::count(names, name) > 0, "--algorithm is \"", name, "\", but on ", device, " it must be one of ",
          fmt::format("{}", fmt::join(names, ", ")));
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
  Form& form = selection.form;
  form.layout = parse_layout(arguments.layout);
  if (lower_case(arguments.layout) == "blocked") form.c0 = arguments.c0.value_or(0);
  if (const auto c0 = arguments.c0) {
    require(*c0 >= 1, "--c0 is ", *c0, ", but must be positive");
    require(form.c0.has_value(), "--c0 is ", *c0, ", but only --layout blocked takes it");
  }
  form.device = parse_device(arguments.device);
  selection.device_name = device_name(form.device);
  const bool on_gpu = form.device.kind == DeviceKind::cuda;
  if (arguments.threads) {
    require(!on_gpu, "--threads is for the CPU, but the device is ", form.device, "; add --device cpu");
    set_num_threads(*arguments.threads);
  }
  if (!on_gpu) selection.threads = complete({}, form.device).executor->concurrency();
  if (!arguments.algorithm.empty())
    check_pin<Kernel, WeightGradientKernel, CarafeKernel, NormKernel>(arguments.algorithm, form.device);
  selection.follows_tuning = arguments.algorithm.empty() && !arguments.writes_tuning;
  if (!arguments.tuning_file.empty() || arguments.untuned) {
    require(arguments.untuned || arguments.writes_tuning || std::filesystem::exists(to_path(arguments.tuning_file)),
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

  selection.layers.reserve(suite.size());
  for (SuiteLayer& layer : suite) {
    if (!arguments.pass.empty()) layer.pass = parse_pass(arguments.pass);
    set_size(layer.options.buffers.input_bytes, arguments.input_buffer);
    set_size(layer.options.buffers.accumulator_bytes, arguments.accumulator_buffer);
    layer.options.precision = precision;
    layer.options.algorithm = layer.carafe.algorithm = arguments.algorithm;
    layer.options.workspace_limit = arguments.workspace_limit.value_or(layer.options.workspace_limit);
    if (arguments.writes_tuning) layer.options.output_scale = scale_to_tune(layer.options.output_scale);
    layer.carafe.scratchpad_bytes = arguments.scratchpad.value_or(0);
    Form own = form;
    own.dtype = dtype.value_or(layer.dtype.value_or(on_gpu ? DType::float16 : DType::float32));
    const std::string skipped = reason_to_skip(layer, own);
    selection.layers.push_back({std::move(layer), own, skipped});
  }
  return selection;
}

void compile_ahead(Selection& selection, bool all) {
  // Keeps every core busy, and bounds the plans that are held. What is compiled stays loaded.
  constexpr size_t kBatch = 1024;
  if (selection.form.device.kind != DeviceKind::cuda) return;
  std::vector<Entrant> batch;
  for (SelectedLayer& layer : selection.layers) {
    layer.attempt([&](const Job& job) { std::ranges::move(line_up(job, all), std::back_inserter(batch)); });
    if (batch.size() >= kBatch) compile_together(std::exchange(batch, {}));
  }
  compile_together(batch);
}

}  // namespace tilefold::cli
