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
