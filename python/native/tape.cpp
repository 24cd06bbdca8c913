// The hot path of tilefold.torch._capture: finds a call's operation by its signature, and writes it into the record.
//
// A model makes hundreds of calls in a few milliseconds. So all that happens on each of them is here, and what happens
// once for each kind of call, or seldom, is in Python: the rules, and the methods of `Record`, which derives from Tape.
#include <array>
#include <unordered_map>
#include <utility>

#include "bindings.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

constexpr size_t kMostSignatures = 16384, kMostIdleTensors = 8192;
// A longer record would gain nothing, and take longer to plan.
constexpr size_t kMostSteps = 4096;

struct Name : nb::handle {
  explicit Name(const char* text) : nb::handle(PyUnicode_InternFromString(text)) {}
};

// Never released: the interpreter may have ended by then.
struct Capture {
  nb::object lazy, cell, make_wrapper, strided, forbid_memory, no_memory, translate, stream;
  nb::tuple plain_types;     // whose values are part of a signature by their hash and equality
  nb::tuple conditions;      // functions whose answers a rule depends on
  nb::tuple under_autocast;  // more of them, if the first answers True
  nb::dict conditions_of;    // and for each function
  nb::dict numbers;          // for the values of `plain_types`
  Name cell_of{"_cell"}, meta_of{"_meta"}, meta{"meta"}, owner{"owner"}, value{"value"}, metas{"metas"},
      container{"container"}, target{"target"}, starts{"starts"}, arguments{"arguments"}, stream_index{"stream_index"},
      place{"place"}, version{"_version"}, is_inference{"is_inference"}, attributes{"__dict__"},
      weak_references{"__weakref__"}, use_count{"_use_count"};

  struct Known {
    nb::object found;
    std::vector<nb::object> metas;  // whose addresses are in the signature
  };
  std::unordered_map<std::string, Known> known{};

  // Making a tensor is half of the cost of a call. So those that nothing holds any more serve again, for the same Meta.
  struct Idle {
    std::unordered_map<const PyObject*, std::vector<nb::object>> by_meta;
    size_t count = 0;
  };
  std::array<Idle, 2> idle{};  // made outside inference mode, and in it
};

Capture* capture = nullptr;

class Signature {
 public:
  /// False if the call has an argument that no signature can hold.
  bool sign(nb::handle function, nb::handle args, nb::handle kwargs) {
    put(number(function));
    if (ask(capture->conditions)) ask(capture->under_autocast);
    if (PyObject* own = PyDict_GetItem(capture->conditions_of.ptr(), function.ptr())) ask(own);
    if (!add(args)) return false;
    if (kwargs.is_none()) return true;
    for (const auto& [name, value] : nb::borrow<nb::dict>(kwargs)) {
      put(number(name));
      if (!add(value)) return false;
    }
    return true;
  }

  std::string key;
  std::vector<nb::object> metas;
  nb::list tensors;
  std::vector<const void*> addresses;  // null for a recorded tensor

 private:
  enum class Tag : char { lazy, plain, integer, real, other, sequence, slice };

  template <class T>
  void put(T value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  static int64_t number(nb::handle value) {
    if (PyObject* known = PyDict_GetItem(capture->numbers.ptr(), value.ptr())) return PyLong_AsLongLong(known);
    const auto next = static_cast<int64_t>(capture->numbers.size());
    capture->numbers[value] = next;
    return next;
  }

  // Returns whether the first said True.
  bool ask(nb::handle questions) {
    bool first = false;
    for (Py_ssize_t i = 0, count = PyTuple_Size(questions.ptr()); i < count; ++i) {
      const nb::object answer = nb::handle(PyTuple_GetItem(questions.ptr(), i))();
      put(answer.is(Py_False) ? -1 : number(answer));
      first = first || (i == 0 && answer.is(Py_True));
    }
    return first;
  }

  bool add_tensor(nb::handle value) {
    const std::optional<TensorView> view = read_plain(value);
    // One with no axes may stand for a number, whose value counts.
    if (!view || (view->shape.empty() && view->device.kind == DeviceKind::cpu) || view->dtype > DType::bfloat16)
      return false;
    put(Tag::plain), put(view->dtype), put(index_of(view->device)), put(view->shape.size());
    for (int axis = 0; axis < view->shape.size(); ++axis) put(view->shape[axis]), put(view->strides[axis]);
    tensors.append(value);
    addresses.push_back(view->data);
    return true;
  }

  bool add(nb::handle value) {
    const nb::handle type = value.type();
    if (type.is(capture->lazy)) {
      put(Tag::lazy), put(metas.emplace_back(nb::getattr(value, capture->meta_of)).ptr());
      tensors.append(value);
      addresses.push_back(nullptr);
    } else if (int overflow = 0; PyLong_CheckExact(value.ptr())) {
      put(Tag::integer), put(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
      return overflow == 0;
    } else if (PyFloat_CheckExact(value.ptr())) {
      put(Tag::real), put(PyFloat_AsDouble(value.ptr()));
    } else if (PyTuple_Check(value.ptr()) || PyList_CheckExact(value.ptr())) {
      put(Tag::sequence), put(PyTuple_Check(value.ptr())), put(nb::len(value));
      for (const nb::handle item : value) {
        if (!add(item)) return false;
      }
    } else if (PySlice_Check(value.ptr())) {
      put(Tag::slice);
      return add(value.attr("start")) && add(value.attr("stop")) && add(value.attr("step"));
    } else {
      for (const nb::handle plain : capture->plain_types) {
        if (type.is(plain)) return put(Tag::other), put(number(value)), true;
      }
      return add_tensor(value);
    }
    return true;
  }
};

struct Tape {
  /// The call's result; None if PyTorch must make it; NotImplemented if it has no signature.
  static nb::object record(nb::handle self, nb::handle function, nb::handle args, nb::handle kwargs) {
    Signature signature;
    if (!signature.sign(function, args, kwargs)) return nb::borrow(Py_NotImplemented);
    const nb::object found = look_up(signature, function, args, kwargs);
    if (found.is_none()) return found;
    for (const nb::handle tensor : signature.tensors) {
      if (is_lazy(tensor) && !nb::getattr(nb::getattr(tensor, capture->cell_of), capture->owner).is(self))
        return nb::none();
    }
    Tape& tape = nb::cast<Tape&>(self);
    const nb::object metas = nb::getattr(found, capture->metas);
    return metas.is_none() ? tape.add(self, found, signature) : tape.add_views(found, metas, signature.tensors[0]);
  }

  /// A tensor that was made in inference mode has no version.
  void borrow(nb::handle tensor) {
    const bool counts = tensor.attr(capture->is_inference)().is(Py_False);
    borrowed.append(nb::make_tuple(tensor, counts ? nb::getattr(tensor, capture->version) : nb::none()));
  }

  /// Lets go of the tensors that were made since the last call, and adds to `tensors` those that are still held.
  void sift() {
    const nb::list made = std::exchange(fresh, nb::list());
    for (Py_ssize_t i = 0, count = PyList_Size(made.ptr()); i < count; ++i) {
      const nb::handle tensor = PyList_GetItem(made.ptr(), i);
      if (!is_idle(tensor)) {
        tensors.append(nb::weakref(tensor));
        continue;
      }
      nb::setattr(tensor, capture->cell_of, nb::none());
      if (idle_here().count >= kMostIdleTensors) std::exchange(idle_here(), {});
      idle_here().by_meta[nb::getattr(tensor, capture->meta_of).ptr()].push_back(nb::borrow(tensor));
      ++idle_here().count;
    }
  }

  nb::list fresh, steps, leaves, addresses, borrowed, tensors;
  nb::object place = nb::none();
  Address stream = 0;
  bool freezes = false;

 private:
  static bool is_lazy(nb::handle tensor) { return tensor.type().is(capture->lazy); }

  // Such as a running mean, which is too small to count as memory held.
  static bool is_vector(nb::handle meta) { return nb::len(PyTuple_GetItem(meta.ptr(), 0)) == 1; }

  static nb::object look_up(Signature& signature, nb::handle function, nb::handle args, nb::handle kwargs) {
    if (const auto known = capture->known.find(signature.key); known != capture->known.end())
      return known->second.found;
    nb::object found = capture->translate(function, args, kwargs);
    if (capture->known.size() >= kMostSignatures) std::exchange(capture->known, {});
    capture->known.emplace(std::move(signature.key), Capture::Known{found, std::move(signature.metas)});
    return found;
  }

  nb::int_ append(nb::handle step) {
    steps.append(step);
    return nb::int_(steps.size() - 1);
  }

  static nb::object make_new(nb::handle meta) {
    const auto field = [&](int i) { return nb::handle(PyTuple_GetItem(meta.ptr(), i)); };
    nb::object tensor = capture->make_wrapper(capture->lazy, field(0), field(1), field(4), nb::none(), field(2),
                                              capture->strided, field(3));
    capture->forbid_memory(tensor, capture->no_memory);
    nb::setattr(tensor, capture->meta_of, meta);
    return tensor;
  }

  nb::object make(nb::handle cell, nb::handle meta) {
    Capture::Idle& idle = idle_here();
    nb::object tensor;
    if (const auto alike = idle.by_meta.find(meta.ptr()); alike != idle.by_meta.end() && !alike->second.empty()) {
      tensor = std::move(alike->second.back());
      alike->second.pop_back();
      --idle.count;
    } else {
      tensor = make_new(meta);
    }
    nb::setattr(tensor, capture->cell_of, cell);
    fresh.append(tensor);
    return tensor;
  }

  // Whether only `fresh` holds it, and it has nothing of its last user's.
  static bool is_idle(nb::handle tensor) {
    return Py_REFCNT(tensor.ptr()) == 1 && nb::len(nb::getattr(tensor, capture->attributes)) == 2 &&
           nb::getattr(tensor, capture->weak_references).is_none() &&
           nb::cast<int>(tensor.attr(capture->use_count)()) == 1;
  }

  [[nodiscard]] Capture::Idle& idle_here() const {
    return capture->idle.at(PyTuple_GetItem(place.ptr(), 1) == Py_True ? 1 : 0);
  }

  nb::object add_views(nb::handle views, nb::handle metas, nb::handle source) {
    if (!is_lazy(source) || !nb::getattr(views, capture->place).equal(place)) return nb::none();
    const nb::object cell = nb::getattr(source, capture->cell_of), container = nb::getattr(views, capture->container);
    nb::list made;
    // What is no Meta is None for the source itself, or makes an ordinary tensor.
    for (const nb::handle meta : metas)
      made.append(meta.is_none() ? nb::borrow(source) : PyTuple_Check(meta.ptr()) ? make(cell, meta) : meta());
    return container.is_none() ? nb::object(made[0]) : container(made);
  }

  nb::object value_of(nb::handle self, nb::handle tensor) {
    const nb::object cell = nb::getattr(tensor, capture->cell_of), meta = nb::getattr(tensor, capture->meta_of);
    const nb::object whole = nb::getattr(cell, capture->meta);
    nb::object value = nb::getattr(cell, capture->value);
    if (value.is_none()) value = self.attr("reload")(cell);
    return meta.is(whole) ? value : append(nb::make_tuple(whole, meta, value));
  }

  [[nodiscard]] bool is_in_place(nb::handle operation) const {
    if (!nb::getattr(operation, capture->place).is(place)) return false;
    const nb::object index = nb::getattr(operation, capture->stream_index);
    return index.is_none() || nb::cast<Address>(capture->stream(index)) == stream;
  }

  nb::object add(nb::handle self, nb::handle operation, const Signature& signature) {
    const bool overwrites = nb::getattr(operation, capture->target).is(Py_True);
    if (!is_in_place(operation)) self.attr("move_to")(nb::getattr(operation, capture->place));
    if (steps.size() > kMostSteps) self.attr("run")(nb::tuple());
    if ((overwrites || nb::getattr(operation, capture->starts).is(Py_True)) &&
        !self.attr("admit")(operation, signature.tensors).is(Py_True))
      return nb::none();
    nb::list step;
    step.append(operation);
    for (const nb::handle argument : nb::getattr(operation, capture->arguments)) {
      const auto [index, meta, is_weight] = nb::cast<std::tuple<size_t, nb::handle, bool>>(argument);
      const nb::object tensor = signature.tensors[index];
      const auto address = reinterpret_cast<Address>(signature.addresses[index]);
      if (is_lazy(tensor)) {
        step.append(value_of(self, tensor));
      } else if (const bool parameter = is_parameter(tensor);
                 parameter || (is_weight && address != 0 && is_vector(meta))) {
        borrow(tensor), leaves.append(tensor), addresses.append(address);
        step.append(append(
            nb::make_tuple(nb::none(), meta, address % 16, parameter ? nb::object(nb::bool_(freezes)) : nb::none())));
      } else {
        step.append(self.attr("take")(tensor, is_weight));
      }
    }
    const nb::int_ value = append(nb::tuple(step));
    if (overwrites) return self.attr("overwrite")(signature.tensors[0], value);
    const nb::object meta = nb::getattr(operation, capture->meta);
    return make(capture->cell(meta, value, self), meta);
  }
};

void adopt_capture(const nb::kwargs& given) {
  capture = new Capture{given["lazy"],
                        given["cell"],
                        given["make_wrapper"],
                        given["strided"],
                        given["forbid_memory"],
                        given["no_memory"],
                        given["translate"],
                        given["stream"],
                        nb::tuple(given["plain_types"]),
                        nb::tuple(given["conditions"]),
                        nb::tuple(given["under_autocast"]),
                        nb::cast<nb::dict>(given["conditions_of"]),
                        {}};
}

}  // namespace

void bind_tape(nb::module_& module) {
  module.def("adopt_capture", &adopt_capture);
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<>())
      .def("record", &Tape::record, nb::arg(), nb::arg(), nb::arg().none())
      .def("borrow", &Tape::borrow)
      .def("sift", &Tape::sift)
      .def_ro("fresh", &Tape::fresh)
      .def_rw("steps", &Tape::steps)
      .def_rw("leaves", &Tape::leaves)
      .def_rw("addresses", &Tape::addresses)
      .def_rw("borrowed", &Tape::borrowed)
      .def_rw("tensors", &Tape::tensors)
      .def_rw("place", &Tape::place)
      .def_rw("stream", &Tape::stream)
      .def_rw("freezes", &Tape::freezes);
}

}  // namespace tilefold::python
