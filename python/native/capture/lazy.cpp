#include "lazy.hpp"

#include <array>
#include <unordered_map>
#include <utility>

namespace tilefold::python {
namespace {

constexpr size_t kMostIdleTensors = 8192;
// Besides its methods: `dim` and `__torch_dispatch__`.
constexpr Py_ssize_t kUnboundAttributes = 2;

struct Idle {
  std::unordered_map<const PyObject*, std::vector<Lazy>> by_meta;
  size_t count = 0;
};

struct Table {
  std::unordered_map<const PyObject*, Lazy> waiting;
  std::array<Idle, 2> idle;                                   // made outside inference mode, and in it
  nb::object use_count = package->tensor.attr("_use_count");  // the class's, since a tensor's own would settle it
  Name weak_references{"__weakref__"};
};

Table& table() {
  static Table& all = *new Table;
  return all;
}

void put_aside(Lazy lazy, bool in_inference_mode) {
  Idle& idle = table().idle.at(in_inference_mode ? 1 : 0);
  if (idle.count >= kMostIdleTensors) std::exchange(idle, {});
  lazy.cell = nullptr;
  ++idle.count;
  const PyObject* meta = lazy.meta.ptr();
  idle.by_meta[meta].push_back(std::move(lazy));
}

bool is_held(const Lazy& lazy) {
  const Py_ssize_t methods = PyTuple_Size(lazy.methods.ptr());
  if (Py_REFCNT(lazy.tensor.ptr()) > 1 + methods) return true;
  for (Py_ssize_t i = 0; i < methods; ++i) {
    if (Py_REFCNT(PyTuple_GetItem(lazy.methods.ptr(), i)) > 2) return true;  // the tuple, and the attributes
  }
  return nb::cast<int>(table().use_count(lazy.tensor)) > 1;
}

// `Tensor.__dict__`: Python's own descriptor, and what is first done to a tensor that waits.
struct Attributes {
  nb::object get, set, settle;
};

int settle_for(const Attributes& attributes, PyObject* tensor) {
  if (find_lazy(tensor) == nullptr) return 0;
  return nb::steal(PyObject_CallFunctionObjArgs(attributes.settle.ptr(), tensor, nullptr)).is_valid() ? 0 : -1;
}

PyObject* get_attributes(PyObject* tensor, void* closure) {
  const auto& attributes = *static_cast<const Attributes*>(closure);
  if (settle_for(attributes, tensor) != 0) return nullptr;
  return PyObject_CallFunctionObjArgs(attributes.get.ptr(), tensor, nullptr);
}

// A null value deletes them, which leaves none.
int set_attributes(PyObject* tensor, PyObject* value, void* closure) {
  const auto& attributes = *static_cast<const Attributes*>(closure);
  const nb::object given = value != nullptr ? nb::borrow(value) : nb::steal(PyDict_New());
  if (!given.is_valid() || settle_for(attributes, tensor) != 0) return -1;
  return nb::steal(PyObject_CallFunctionObjArgs(attributes.set.ptr(), tensor, given.ptr(), nullptr)).is_valid() ? 0
                                                                                                                : -1;
}

// The new descriptor is of the same kind as Python's, which `inspect` tests. No assignment can give a class one.
void guard_attributes(nb::handle theirs, nb::object settle) {
  auto* attributes = new Attributes{theirs.attr("__get__"), theirs.attr("__set__"), std::move(settle)};
  auto* definition = new PyGetSetDef{"__dict__", get_attributes, set_attributes, nullptr, attributes};
  auto* type = reinterpret_cast<PyTypeObject*>(package->tensor.ptr());
  const nb::object members = checked(PyObject_GenericGetDict(package->tensor.ptr(), nullptr));
  const nb::object ours = checked(PyDescr_NewGetSet(type, definition));
  members["__dict__"] = ours;
  PyType_Modified(type);
}

}  // namespace

Lazy* find_lazy(nb::handle object) {
  const auto found = table().waiting.find(object.ptr());
  return found == table().waiting.end() ? nullptr : &found->second;
}

nb::object make_lazy(std::shared_ptr<Cell> cell, nb::handle meta, bool in_inference_mode) {
  Idle& idle = table().idle.at(in_inference_mode ? 1 : 0);
  Lazy lazy;
  if (const auto alike = idle.by_meta.find(meta.ptr()); alike != idle.by_meta.end() && !alike->second.empty()) {
    lazy = std::move(alike->second.back());
    alike->second.pop_back();
    --idle.count;
  } else {
    const nb::object made = package->blank(meta);
    lazy = {made[0], made[1], nb::borrow(meta), nullptr};
  }
  lazy.cell = std::move(cell);
  nb::object tensor = lazy.tensor;
  table().waiting.emplace(tensor.ptr(), std::move(lazy));
  return tensor;
}

// What the entry held may run Python's code as it goes, so it goes after the table has changed.
void forget_lazy(nb::handle tensor) { table().waiting.extract(tensor.ptr()); }

bool retire_if_unheld(nb::handle tensor, bool in_inference_mode) {
  if (is_held(table().waiting.at(tensor.ptr()))) return false;
  Lazy gone = std::move(table().waiting.extract(tensor.ptr()).mapped());
  const nb::object attributes = checked(PyObject_GenericGetDict(gone.tensor.ptr(), nullptr));
  const bool is_as_new = PyDict_Size(attributes.ptr()) == PyTuple_Size(gone.methods.ptr()) + kUnboundAttributes &&
                         nb::getattr(gone.tensor, table().weak_references).is_none();
  if (is_as_new) {
    put_aside(std::move(gone), in_inference_mode);
  } else {
    PyDict_Clear(attributes.ptr());  // which would keep it alive
  }
  return true;
}

void bind_lazy(nb::module_& module) {
  nb::class_<Cell>(module, "Cell")
      .def_ro("meta", &Cell::meta)
      .def_rw("value", &Cell::value, nb::arg().none())
      .def_rw("stored", &Cell::stored, nb::arg().none());

  module.def("guard_attributes", &guard_attributes);
  module.def("lazy_meta", [](nb::handle tensor) {
    const Lazy* lazy = find_lazy(tensor);
    return lazy != nullptr ? lazy->meta : nb::none();
  });
  module.def("lazy_cell", [](nb::handle tensor) {
    const Lazy* found = find_lazy(tensor);
    return found != nullptr ? found->cell : nullptr;
  });
  module.def("lazy_owner", [](nb::handle tensor) {
    const Lazy* lazy = find_lazy(tensor);
    return lazy != nullptr ? lazy->cell->owner : nb::none();
  });
  module.def("recycle_lazy", [](nb::object tensor, nb::object methods, nb::object meta, bool in_inference_mode) {
    put_aside({std::move(tensor), std::move(methods), std::move(meta), nullptr}, in_inference_mode);
  });
}

}  // namespace tilefold::python
