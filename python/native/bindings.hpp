// What the parts of the extension share. Python describes a tensor by an address and a layout, both plain values.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "dispatch/memory.hpp"
#include "operators/packed_weights.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::python {

namespace nb = nanobind;

using Address = uintptr_t;
using Integers = std::vector<int64_t>;
/// Shape, strides in elements, the name of the element type, the device, and the address modulo 16.
using Layout = std::tuple<Integers, Integers, std::string, int, Address>;
using OptionalLayout = std::optional<Layout>;

struct Options {
  Operator op;
  ConvOptions options;
  /// A new output's format: None for the library's choice, a bool, or a function of x and w that gives one.
  nb::object channels_last = nb::none();
  /// The call stands in for PyTorch's own, and gives None where that must run it.
  bool stands_in = false;
  /// Plans are found by it. Counted under the GIL.
  int64_t serial = ++last_serial;
  static inline int64_t last_serial = 0;
};

/// An attribute's name. It is never released.
struct Name : nb::handle {
  explicit Name(const char* text) : nb::handle(PyUnicode_InternFromString(text)) {}
};

inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* self = object.ptr();
  return checked(PyObject_VectorcallMethod(name.ptr(), &self, 1, nullptr));
}

inline void* pointer(Address address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)

/// Python names a device by its CUDA ordinal, and the CPU by -1.
inline Device device_of(int index) { return index < 0 ? Device{} : Device{DeviceKind::cuda, index}; }

inline int index_of(Device device) { return device.kind == DeviceKind::cpu ? -1 : device.index; }

inline MemoryFormat format_of(bool channels_last) {
  return channels_last ? MemoryFormat::channels_last : MemoryFormat::channels_first;
}

/// A view at an address that has the layout's alignment.
TensorView view_of(const Layout& layout, const char* name);

std::optional<ConstTensorView> optional_view(const OptionalLayout& layout, const char* name);

nb::tuple tuple_of(const Dims& dims);

/// A `_core.PackedWeights`.
struct Watched {
  explicit Watched(bool borrows_memory) : borrows_memory(borrows_memory) {}

  PackedWeights packed{PackedWeights::Source::watched};
  bool borrows_memory;  // from the framework, and not from the library
};

/// `_core.run`, with no residual and a new output.
nb::object run_layer(const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle bias,
                     Watched* kept, uint64_t version);

/// What a `_core.Layer` holds.
Layer layer_of(nb::handle prepared);

void bind_backward(nb::module_& module);
void bind_call(nb::module_& module);
void bind_carafe(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_layout(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_options(nb::module_& module);
void bind_shortcut(nb::module_& module);
void bind_streamer(nb::module_& module);
void bind_tape(nb::module_& module);
void bind_tensors(nb::module_& module);

}  // namespace tilefold::python
