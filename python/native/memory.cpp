// Memory, copies and DLPack, for what the tensors' framework cannot do for us.
#include "dispatch/memory.hpp"

#include <nanobind/ndarray.h>

#include "core/text.hpp"
#include "core/views.hpp"
#include "cuda/runtime/device.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

using Code = nb::dlpack::dtype_code;

std::string name_of(nb::dlpack::dtype dtype) {
  const int bits = dtype.bits;
  if (dtype.lanes != 1) return cat("a vector of ", dtype.lanes);
  switch (static_cast<Code>(dtype.code)) {
    case Code::Float:
      return cat("float", bits);
    case Code::Bfloat:
      return cat("bfloat", bits);
    case Code::Int:
      return cat("int", bits);
    case Code::UInt:
      return cat("uint", bits);
    default:
      return cat("of DLPack type ", int{dtype.code}, " with ", bits, " bits");
  }
}

// Gives the address, shape, strides, type, and an object that keeps the memory alive.
nb::tuple import_capsule(nb::handle capsule, const char* name, bool writable) {
  nb::ndarray<nb::ro> array;
  if (writable) {
    nb::ndarray<> mutable_array;
    // Before version 1 a producer could not say that its tensors are immutable, as JAX's are.
    require(PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0 && nb::try_cast(capsule, mutable_array, false),
            name, " is read-only or from before DLPack 1.0, but must be writable");
    array = nb::ndarray<nb::ro>(mutable_array);
  } else {
    require(nb::try_cast(capsule, array, false), name, " gave no DLPack tensor of version 0 or 1");
  }
  nb::list shape, strides;
  for (size_t i = 0; i < array.ndim(); ++i) {
    shape.append(array.shape(i));
    strides.append(array.stride(i));
  }
  const nb::capsule owner(new nb::ndarray<nb::ro>(array),
                          [](void* held) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(held); });
  return nb::make_tuple(reinterpret_cast<Address>(array.data()), nb::tuple(shape), nb::tuple(strides),
                        name_of(array.dtype()), owner);
}

nb::ndarray<nb::array_api> export_memory(nb::handle owner, const Layout& layout) {
  const TensorView view = view_of(layout, "the output");
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  const int kind = view.device.kind == DeviceKind::cuda ? nb::device::cuda::value : nb::device::cpu::value;
  return {nb::cast<Memory&>(owner).data(), shape.size(), shape.data(),     owner, view.strides.begin(),
          dlpack_type(view.dtype),         kind,         view.device.index};
}

void wait_unless_capturing(int device, Address stream) {
  if (!cuda::is_capturing(device, pointer(stream))) cuda::wait(device, pointer(stream));
}

}  // namespace

void bind_memory(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Memory>(module, "Memory")
      .def("__init__", [](Memory* self, int device, size_t bytes) { new (self) Memory(device_of(device), bytes); })
      .def_prop_ro("address", [](const Memory& self) { return reinterpret_cast<Address>(self.data()); })
      .def("export", &export_memory);

  module.def("import_capsule", &import_capsule);
  module.def("byte_range", [](const Layout& layout) {
    const ByteRange range = byte_range(view_of(layout, "a tensor"));
    return nb::make_tuple(range.begin, range.end);
  });
  module.def(
      "copy",
      [](int device, Address to, Address from, size_t bytes, Address stream) {
        require(from != 0, "a tensor to be copied has a null address");
        copy_memory(device_of(device), pointer(to), pointer(from), bytes, {.stream = pointer(stream)});
      },
      Unlocked());
  module.def("wait_unless_capturing", &wait_unless_capturing, Unlocked());
}

}  // namespace tilefold::python
