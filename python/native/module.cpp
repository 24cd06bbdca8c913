// tilefold._core: the private extension behind the Python package.
#include "bindings.hpp"
#include "cpu/backend.hpp"
#include "cpu/conv/int8/levels.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/device.hpp"
#include "dispatch/backends.hpp"
#include "openmp.hpp"
#include "tilefold/error.hpp"

namespace tilefold::python {
namespace {

PyObject* exception_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
    case ErrorCode::unsupported:
      return PyExc_ValueError;
    case ErrorCode::invalid_type:
      return PyExc_TypeError;
    case ErrorCode::out_of_memory:
      return PyExc_MemoryError;
    case ErrorCode::device:
      break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(exception_for(error.code()), error.what());
  }
}

bool to_levels(Address from, int64_t count, float factor, float offset, Address to, int openmp_threads) {
  OpenMP openmp(openmp_threads);
  return cpu::int8::to_levels(static_cast<const float*>(pointer(from)), count, factor, offset,
                              static_cast<uint8_t*>(pointer(to)),
                              openmp_threads > 0 ? openmp : cpu::default_executor());
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // frameworks keep tensors, and with them our objects, past the interpreter's end
  nb::register_exception_translator(translate);
  module.attr("version") = TILEFOLD_PYTHON_VERSION;
  module.def("set_num_threads", &set_num_threads, nb::call_guard<nb::gil_scoped_release>());
  module.def("pool_threads", [] { return cpu::default_executor().concurrency(); });
  module.def("adopt_openmp", &OpenMP::adopt);
  module.def("to_levels", &to_levels, nb::call_guard<nb::gil_scoped_release>());
  module.def("outrun_intensity", [](int gpu) { return cuda::outrun_intensity(cuda::device_info(gpu).target); });
  module.def("check_precision", [](const std::string& precision, int device) {
    check_precision(parse_precision(precision, "precision"), device_of(device));
  });
  bind_backward(module);
  bind_call(module);
  bind_carafe(module);
  bind_graph(module);
  bind_layout(module);
  bind_memory(module);
  bind_norm(module);
  bind_options(module);
  bind_shortcut(module);
  bind_streamer(module);
  bind_tape(module);
  bind_tensors(module);
}

}  // namespace
}  // namespace tilefold::python

NB_MODULE(_core, module) { tilefold::python::bind(module); }
