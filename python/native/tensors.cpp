#include "tensors.hpp"

#include "core/quantization.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"

namespace tilefold::python {
namespace {

constexpr std::array kTypes{DType::float32, DType::float16, DType::bfloat16, DType::float64,
                            DType::int8,    DType::uint8,   DType::int32};

// DLPack's table of C functions, as far as it is used here.
struct ExchangeApi {
  uint32_t major, minor;
  void *earlier, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

// These objects are never released: the interpreter may have ended by then.
struct PyTorch {
  nb::handle framework, tensor, parameter, empty_cpu, empty_cuda, current_device, stream, allocate, free, threads,
      data_ptr;
  const ExchangeApi* exchange = nullptr;  // PyTorch 2.9 has none
  std::array<nb::handle, kTypes.size()> dtypes{};
  Name is_neg{"is_neg"}, is_zero{"_is_zerotensor"};
};

const PyTorch* pytorch = nullptr;
nb::handle view_beside;

void adopt_pytorch(nb::handle framework, nb::handle torch, bool has_cuda, bool has_openmp) {
  const auto keep = [](nb::handle owner, const char* name, bool exists = true) {
    return exists ? nb::getattr(owner, name).release() : nb::handle();
  };
  const nb::object c = torch.attr("_C"), guards = c.attr("_dynamo").attr("guards");
  auto* adopted = new PyTorch{framework.inc_ref(),
                              keep(torch, "Tensor"),
                              keep(torch.attr("nn"), "Parameter"),
                              keep(guards, "_empty_strided_cpu"),  // as Inductor's code does, in half the usual time
                              keep(guards, "_empty_strided_cuda", has_cuda),
                              keep(c, "_cuda_getDevice", has_cuda),
                              keep(c, "_cuda_getCurrentRawStream", has_cuda),
                              keep(c, "_cuda_cudaCachingAllocator_raw_alloc", has_cuda),
                              keep(c, "_cuda_cudaCachingAllocator_raw_delete", has_cuda),
                              keep(torch, "get_num_threads", has_openmp),
                              keep(c.attr("TensorBase"), "data_ptr")};
  if (const nb::object table = nb::getattr(adopted->tensor, "__dlpack_c_exchange_api__", nb::none());
      PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") != 0) {
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->describe != nullptr) adopted->exchange = api;
  }
  for (size_t i = 0; i < kTypes.size(); ++i) adopted->dtypes[i] = keep(torch, cat(kTypes[i]).c_str());
  pytorch = adopted;
}

// Gives null, with Python's error set, for a tensor that has no answer.
nb::object answer(nb::handle tensor, nb::handle name) {
  PyObject* self = tensor.ptr();
  return nb::steal(PyObject_VectorcallMethod(name.ptr(), &self, 1, nullptr));
}

bool describe(TensorView& view, nb::handle tensor) {
  nb::dlpack::dltensor found;
  if (pytorch->exchange->describe(tensor.ptr(), &found) != 0) return false;  // sparse, batched or wrapped
  const bool on_cuda = found.device.device_type == nb::device::cuda::value;
  if (!(on_cuda || found.device.device_type == nb::device::cpu::value) || found.ndim > Dims::kCapacity) return false;
  view.data = found.data == nullptr ? nullptr : static_cast<char*>(found.data) + found.byte_offset;
  view.device = device_of(on_cuda ? found.device.device_id : -1);
  view.shape = Dims(std::span<const int64_t>(found.shape, found.ndim));
  view.strides = Dims(std::span<const int64_t>(found.strides, found.ndim));
  for (const DType type : kTypes) {
    view.dtype = type;
    if (dlpack_type(type) == found.dtype) return true;
  }
  return false;
}

bool ask_package(TensorView& view, nb::handle tensor) {
  const nb::object found = pytorch->framework.attr("plain_view")(tensor);
  if (!found.is_none()) view = {pointer(nb::cast<Address>(found[0])), view_of(nb::cast<Layout>(found[1]), "a tensor")};
  return !found.is_none();
}

bool read_into(TensorView& view, nb::handle tensor) {
  if (!(pytorch->exchange != nullptr ? describe(view, tensor) : ask_package(view, tensor))) return false;
  // Autograd's zero tensors have no memory, but a slice of one has an address. No parameter is such a slice.
  return (view.data != nullptr || view.elements() == 0) && answer(tensor, pytorch->is_neg).is(Py_False) &&
         (tensor.type().is(pytorch->parameter) || answer(tensor, pytorch->is_zero).is(Py_False));
}

bool is_current(Device device) { return nb::cast<int>(pytorch->current_device()) == device.index; }

Memory borrow(nb::handle framework, Device device, size_t bytes) {
  if (bytes == 0) return {};
  const nb::gil_scoped_acquire locked;
  const nb::object lent = framework.attr("scratch")(bytes, device.index);
  return {{pointer(nb::cast<Address>(lent[0])), bytes}, [owner = nb::object(lent[1]).release()](void*) {
            const nb::gil_scoped_acquire again;
            owner.dec_ref();
          }};
}

}  // namespace

int workers_of(int openmp_threads, Device device) {
  return openmp_threads > 0 || device.kind == DeviceKind::cuda ? openmp_threads
                                                               : -cpu::default_executor().concurrency();
}

void preload_compiler(Device device) {
  if (device.kind == DeviceKind::cuda) nb::module_::import_("tilefold._nvrtc").attr("preload")();
}

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == DType::bfloat16 ? Code::Bfloat
                    : dtype == DType::uint8  ? Code::UInt
                    : is_integer(dtype)      ? Code::Int
                                             : Code::Float;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * element_bytes(dtype)), 1};
}

bool is_parameter(nb::handle tensor) { return pytorch != nullptr && tensor.type().is(pytorch->parameter); }

std::optional<TensorView> read_plain(nb::handle tensor) {
  if (pytorch == nullptr || !(tensor.type().is(pytorch->tensor) || tensor.type().is(pytorch->parameter))) return {};
  std::optional<TensorView> view(std::in_place);
  if (read_into(*view, tensor)) return view;
  PyErr_Clear();
  return {};
}

std::pair<nb::object, void*> make_plain(Device device, nb::handle layout) {
  const nb::handle empty = device.kind == DeviceKind::cpu ? pytorch->empty_cpu : pytorch->empty_cuda;
  const nb::object tensor = checked(PyObject_Call(empty.ptr(), layout.ptr(), nullptr));
  return {tensor, PyLong_AsVoidPtr(pytorch->data_ptr(tensor).ptr())};
}

TensorView view_of(const Layout& layout, const char* name) {
  static const auto& names = *[] {
    auto* all = new std::array<std::string, kTypes.size()>;
    for (size_t i = 0; i < kTypes.size(); ++i) (*all)[i] = cat(kTypes[i]);
    return all;
  }();
  const auto& [shape, strides, dtype, device, misalignment] = layout;
  require(shape.size() <= Dims::kCapacity, name, " has ", shape.size(), " axes, but may have at most ",
          Dims::kCapacity);
  TensorView view;
  view.data = pointer(misalignment);
  view.device = device_of(device);
  view.shape = Dims(shape);
  view.strides = Dims(strides);
  for (size_t i = 0; i < kTypes.size(); ++i) {
    view.dtype = kTypes[i];
    if (names[i] == dtype) return view;
  }
  fail(ErrorCode::invalid_type, name, " is ", dtype,
       ", but must be float32, float16, bfloat16 or float64, or in a quantised call int8, uint8 or int32");
}

std::optional<ConstTensorView> optional_view(const OptionalLayout& layout, const char* name) {
  if (!layout) return std::nullopt;
  return view_of(*layout, name);
}

nb::tuple tuple_of(const Dims& dims) { return nb::tuple(nb::cast(Integers(dims.begin(), dims.end()))); }

Output::Output(const TensorDesc& desc, bool of_pytorch) : desc(desc) {
  const nb::tuple shape = tuple_of(desc.shape), strides = tuple_of(desc.strides);
  layout = nb::make_tuple(shape, strides, cat(desc.dtype), index_of(desc.device), 0);
  for (size_t i = 0; of_pytorch && i < kTypes.size(); ++i) {
    if (kTypes[i] == desc.dtype) for_pytorch = nb::make_tuple(shape, strides, pytorch->dtypes[i]);
  }
}

Framework::Framework(nb::handle framework)
    : framework_(framework), is_pytorch_(pytorch != nullptr && framework.is(pytorch->framework)) {}

TensorView Framework::read(nb::handle tensor, const char* name, bool writable) {
  if (const auto plain = is_pytorch_ ? read_plain(tensor) : std::nullopt) return *plain;
  const nb::object& view = owners_.at(owned_++) = view_beside(framework_, tensor, name, writable);
  return {pointer(nb::cast<Address>(view[0])), view_of(nb::cast<Layout>(view[1]), name)};
}

std::optional<ConstTensorView> Framework::read_optional(nb::handle tensor, const char* name) {
  if (tensor.is_none()) return std::nullopt;
  return read(tensor, name);
}

std::pair<nb::object, void*> Framework::make(const Output& output, nb::handle like) const {
  const bool on_cpu = output.desc.device.kind == DeviceKind::cpu;
  if (!is_pytorch_ || !(on_cpu || is_current(output.desc.device))) {
    const nb::object made = framework_.attr("empty")(output.layout, like);
    return {made[1], pointer(nb::cast<Address>(made[0]))};
  }
  return make_plain(output.desc.device, output.for_pytorch);
}

std::pair<nb::object, std::optional<TensorView>> Framework::make_optional(const Output* output, nb::handle like) const {
  if (output == nullptr) return {nb::none(), std::nullopt};
  auto [tensor, address] = make(*output, like);
  return {std::move(tensor), TensorView(address, output->desc)};
}

Memory Framework::scratch(Device device, size_t bytes, void* stream) const {
  if (bytes == 0 || device.kind == DeviceKind::cpu) return {};
  if (!is_pytorch_ || !is_current(device)) return borrow(framework_, device, bytes);
  const nb::handle address = pytorch->allocate(bytes, reinterpret_cast<Address>(stream)).release();
  return {{PyLong_AsVoidPtr(address.ptr()), bytes}, [address](void*) {
            const nb::object done =
                nb::steal(PyObject_CallFunctionObjArgs(pytorch->free.ptr(), address.ptr(), nullptr));
            if (!done.is_valid()) PyErr_WriteUnraisable(address.ptr());
            address.dec_ref();
          }};
}

Allocator Framework::allocator(Device device) const {
  if (device.kind == DeviceKind::cpu) return nullptr;
  return [framework = framework_](Device on, size_t bytes) { return borrow(framework, on, bytes); };
}

void* Framework::stream(Device device) const {
  if (device.kind == DeviceKind::cpu) return nullptr;
  return pointer(
      nb::cast<Address>(is_pytorch_ ? pytorch->stream(device.index) : framework_.attr("stream")(device.index)));
}

int Framework::openmp_threads(Device device) const {
  const bool lends = is_pytorch_ && device.kind == DeviceKind::cpu && pytorch->threads.is_valid();
  return lends ? nb::cast<int>(pytorch->threads()) : 0;
}

void bind_tensors(nb::module_& module) {
  module.def("adopt_pytorch", &adopt_pytorch);
  module.def("adopt_reader", [](nb::handle function) { view_beside = function.inc_ref(); });
  module.def("make_plain", [](int device, const nb::tuple& layout) {
    const auto [tensor, address] = make_plain(device_of(device), layout);
    return nb::make_tuple(reinterpret_cast<Address>(address), tensor);
  });
  module.def("are_plain", [](const nb::args& tensors) {
    for (const nb::handle tensor : tensors) {
      if (!tensor.is_none() && !read_plain(tensor)) return false;
    }
    return true;
  });
}

}  // namespace tilefold::python
