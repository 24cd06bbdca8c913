#include "c/bridge.hpp"

#include <new>

#include "core/views.hpp"
#include "dispatch/backends.hpp"
#include "tilefold/tune.hpp"

namespace tilefold::c {
namespace {

// C's constants are C++'s values, so that a cast converts them and the C++ checks name a bad one. tests/c/abi_test.cpp
// holds both to the released numbers.
static_assert(sizeof(tilefold_dims::values) == Dims::kCapacity * sizeof(int64_t));

// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

tilefold_status keep(tilefold_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

Dims dims_of(const tilefold_dims& dims, const char* name, const char* part = "") {
  require(dims.count >= 0 && dims.count <= Dims::kCapacity, name, part, ".count is ", dims.count,
          ", but must be from 0 to ", Dims::kCapacity);
  require(dims.count > 0 || dims.values[0] == 0, name, part, " has the value ", dims.values[0], ", but its count is 0");
  return Dims(std::span(dims.values, dims.count));
}

tilefold_dims to_c(const Dims& dims) {
  tilefold_dims result{dims.size(), {}};
  std::copy(dims.begin(), dims.end(), result.values);
  return result;
}

Activation activation_of(const tilefold_activation& given) {
  return {static_cast<ActivationKind>(given.kind), given.alpha, given.beta};
}

}  // namespace

tilefold_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return keep(static_cast<tilefold_status>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return keep(TILEFOLD_OUT_OF_MEMORY, "could not allocate memory on the CPU");
  } catch (const std::exception& error) {
    return keep(TILEFOLD_SYSTEM_ERROR, error.what());
  } catch (...) {
    return keep(TILEFOLD_SYSTEM_ERROR, "the executor threw an exception");
  }
}

size_t checked_size(const void* given, size_t least, const char* name) {
  constexpr size_t kLargest = 4096;
  const size_t size = *static_cast<const size_t*>(given);
  require(size >= least && size <= kLargest && size % sizeof size == 0, name, ".size is ", size,
          ", but must be the sizeof its struct");
  return size;
}

TensorView view_of(const tilefold_tensor* tensor, const char* name) {
  const tilefold_tensor t = read(&needed(tensor, name), name);
  require(t.format == TILEFOLD_CHANNELS_FIRST || t.format == TILEFOLD_CHANNELS_LAST, name, ".format is ", t.format,
          ", but must be TILEFOLD_CHANNELS_FIRST or TILEFOLD_CHANNELS_LAST");
  const Dims shape = dims_of(t.shape, name, ".shape"), strides = dims_of(t.strides, name, ".strides");
  check_shape(shape, name);
  TensorView view(t.data, {static_cast<DType>(t.dtype),
                           shape,
                           static_cast<MemoryFormat>(t.format),
                           {static_cast<DeviceKind>(t.device_kind), t.device_index}});
  if (!strides.empty()) view.strides = strides;
  return view;
}

std::optional<TensorView> optional_view(const tilefold_tensor* tensor, const char* name) {
  return tensor != nullptr ? std::optional(view_of(tensor, name)) : std::nullopt;
}

void write_desc(const TensorDesc& desc, tilefold_tensor* to, const char* name) {
  const bool channels_last = desc != TensorDesc(desc.dtype, desc.shape, MemoryFormat::channels_first, desc.device);
  checked_size(&needed(to, name), name);
  write({0, to->data, static_cast<int32_t>(desc.dtype), static_cast<int32_t>(desc.device.kind), desc.device.index,
         channels_last ? TILEFOLD_CHANNELS_LAST : TILEFOLD_CHANNELS_FIRST, to_c(desc.shape), to_c(desc.strides)},
        to, name);
}

ConvOptions options_of(const tilefold_conv_options* given) {
  const tilefold_conv_options o = read(given, "options");
  ConvOptions options{.stride = dims_of(o.stride, "stride"),
                      .padding = dims_of(o.padding, "padding"),
                      .padding_end = dims_of(o.padding_end, "padding_end"),
                      .auto_pad = static_cast<AutoPad>(o.auto_pad),
                      .dilation = dims_of(o.dilation, "dilation"),
                      .groups = o.groups != 0 ? o.groups : 1,
                      .output_padding = dims_of(o.output_padding, "output_padding"),
                      .output_shape = dims_of(o.output_shape, "output_shape"),
                      .input_activation = activation_of(o.input_activation),
                      .activation = activation_of(o.activation),
                      .precision = static_cast<Precision>(o.precision),
                      .quantization = {.x_zero_point = o.x_zero_point,
                                       .y_zero_point = o.y_zero_point,
                                       .rounding = static_cast<Rounding>(o.rounding)},
                      .layout = static_cast<BlockedLayout>(o.layout),
                      .weight_layout = static_cast<BlockedLayout>(o.weight_layout),
                      .weight_shape = dims_of(o.weight_shape, "weight_shape"),
                      .packs_every_call = o.packs_every_call != 0,
                      .upsample = dims_of(o.upsample, "upsample")};
  if (o.output_scale != nullptr) options.output_scale = *o.output_scale;
  if (o.algorithm != nullptr) options.algorithm = o.algorithm;
  if (o.workspace_limit != nullptr) options.workspace_limit = *o.workspace_limit;
  if (o.x_scale != nullptr) options.quantization.x_scale = *o.x_scale;
  if (o.y_scale != nullptr) options.quantization.y_scale = *o.y_scale;
  return options;
}

Operator operator_of(int32_t op) {
  require(op == TILEFOLD_CONV || op == TILEFOLD_CONV_TRANSPOSE, "op is ", op,
          ", but must be TILEFOLD_CONV or TILEFOLD_CONV_TRANSPOSE");
  return static_cast<Operator>(op);
}

CallerContext::CallerContext(const tilefold_context* given) : given_(read(given, "context")) {
  require(given_.run == nullptr || (given_.concurrency >= 1 && given_.concurrency <= kMostConcurrency),
          "context.concurrency is ", given_.concurrency, ", but must be from 1 to ", kMostConcurrency);
}

}  // namespace tilefold::c

using namespace tilefold;

const char* tilefold_last_error() { return c::last_error.data(); }

const char* tilefold_version() { return TILEFOLD_VERSION; }

tilefold_status tilefold_set_num_threads(int32_t count) {
  return c::guarded([&] { set_num_threads(count); });
}

tilefold_status tilefold_set_tuning_file(const char* path) {
  return c::guarded([&] { set_tuning_file(&c::needed(path, "path")); });
}
