// What tilefold.torch._capture lends to its hot path, and two quick ways to call Python.
#pragma once

#include "../bindings.hpp"

namespace tilefold::python {

/// An attribute's name. It is never released.
struct Name : nb::handle {
  explicit Name(const char* text) : nb::handle(PyUnicode_InternFromString(text)) {}
};

/// _capture/mode.py says what each of these is.
struct Package {
  nb::object tensor, blank, describe, translate, covers, stream, storage_id;
  nb::dict kinds, conditions_of;
  nb::tuple plain_types, conditions, under_autocast;
};

/// Never released: the interpreter may have ended by then.
inline const Package* package = nullptr;

inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* self = object.ptr();
  return checked(PyObject_VectorcallMethod(name.ptr(), &self, 1, nullptr));
}

}  // namespace tilefold::python
