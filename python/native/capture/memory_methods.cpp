#include "memory_methods.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lazy.hpp"

namespace tilefold::python {
namespace {

constexpr size_t kMostMethods = 16;

struct Method {
  std::string name, doc;
  PyMethodDef definition;
  nb::object theirs;
  bool exposes;
  std::vector<std::string> trusted;  // packages whose calls expose nothing
};

struct Methods {
  std::vector<std::unique_ptr<Method>> all;
  bool any_exposed = false;
  // The mark is an attribute of the storage's Python object, which PyTorch keeps for as long as the storage.
  Name mark{"_tilefold_exposed"}, module{"__name__"}, enter{"__enter__"}, exit{"__exit__"};
};

Methods& methods() {
  static Methods& table = *new Methods;
  return table;
}

bool is_trusted(const Method& method) {
  PyObject* globals = PyEval_GetGlobals();
  std::string_view name;
  const nb::handle module = globals != nullptr ? PyDict_GetItem(globals, methods().module.ptr()) : nullptr;
  return module.is_valid() && nb::try_cast(module, name) &&
         std::ranges::count(method.trusted, name.substr(0, name.find('.'))) > 0;
}

// Null for a tensor that has none. No mode or subclass sees the question.
nb::object storage_within(nb::handle owner) {
  if (!nb::isinstance(owner, package->tensor)) return nb::getattr(owner, "_untyped_storage", owner);
  const nb::object unseen = package->without_modes();
  call_method(unseen, methods().enter);
  nb::object storage = nb::steal(PyObject_CallFunctionObjArgs(package->storage.ptr(), owner.ptr(), nullptr));
  PyErr_Clear();
  call_method(unseen, methods().exit);
  return storage;
}

void expose(nb::handle owner) {
  if (const nb::object storage = storage_within(owner); storage.is_valid()) {
    nb::setattr(storage, methods().mark, Py_True);
    methods().any_exposed = true;
  }
}

PyObject* call(const Method& method, PyObject* self, PyObject* args, PyObject* kwargs) {
  try {
    const nb::object all = nb::make_tuple(nb::handle(self)) + nb::handle(args);
    for (const nb::handle each : all) {
      if (const Lazy* lazy = find_lazy(each))
        nb::object(lazy->cell->owner).attr("settle")(method.theirs, nb::list(nb::make_tuple(each)));
    }
    nb::object result = checked(PyObject_Call(method.theirs.ptr(), all.ptr(), kwargs));
    if (method.exposes && !is_trusted(method)) expose(self);
    return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

// A method's definition has no room for a closure, so each has a function of its own.
template <size_t... kIndex>
constexpr auto entries(std::index_sequence<kIndex...> /*indices*/) {
  return std::array<PyCFunctionWithKeywords, sizeof...(kIndex)>{[](PyObject* self, PyObject* args, PyObject* kwargs) {
    return call(*methods().all[kIndex], self, args, kwargs);
  }...};
}

nb::object stand_in(nb::handle type, nb::handle theirs, bool exposes, std::vector<std::string> trusted) {
  static constexpr auto kEntries = entries(std::make_index_sequence<kMostMethods>());
  const auto entry = reinterpret_cast<void (*)()>(kEntries.at(methods().all.size()));
  const nb::object doc = theirs.attr("__doc__");
  Method& method = *methods().all.emplace_back(new Method{nb::cast<std::string>(theirs.attr("__name__")),
                                                          doc.is_none() ? "" : nb::cast<std::string>(doc),
                                                          {},
                                                          nb::borrow(theirs),
                                                          exposes,
                                                          std::move(trusted)});
  method.definition = {method.name.c_str(), reinterpret_cast<PyCFunction>(entry), METH_VARARGS | METH_KEYWORDS,
                       method.doc.c_str()};
  return checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method.definition));
}

}  // namespace

bool is_exposed(nb::handle tensor) {
  return methods().any_exposed && PyObject_HasAttr(package->storage(tensor).ptr(), methods().mark.ptr()) != 0;
}

void bind_memory_methods(nb::module_& module) {
  module.def("stand_in", &stand_in);
  module.def("expose", &expose);
  module.def("is_exposed", &is_exposed);
}

}  // namespace tilefold::python
