// The function mode of tilefold.torch._capture: it sees each PyTorch call, and records it or lets it pass.
//
// A model makes hundreds of calls in a few milliseconds. So all that happens on each of them is here, and what happens
// once for each kind of call, or seldom, is in Python: the rules, and the methods of the classes that derive from Tape.
#include <algorithm>
#include <limits>
#include <thread>
#include <unordered_map>
#include <utility>

#include "../tensors.hpp"
#include "memory_methods.hpp"
#include "signature.hpp"
#include "steps.hpp"

namespace tilefold::python {
namespace {

// A longer record would gain nothing, and take longer to plan.
constexpr int64_t kMostSteps = 4096;

// What the package says of a function. Each of the last two has a rule.
enum class Kind { other, question, follower, starter };

struct TapeNames {
  Name base{"_base"}, clone{"clone"}, resizable{"resizable"};
};

const TapeNames& tape_names() {
  static const TapeNames all;
  return all;
}

Kind kind_of(nb::handle function) {
  PyObject* found = PyDict_GetItem(package->kinds.ptr(), function.ptr());
  return found == nullptr ? Kind::other : nb::cast<Kind>(nb::handle(found));
}

// Whether `holds` is true of any value within these tuples, lists and dictionaries.
template <class Predicate>
bool any_within(nb::handle value, const Predicate& holds) {
  PyObject* object = value.ptr();
  if (const bool is_list = PyList_Check(object); is_list || PyTuple_Check(object)) {
    for (Py_ssize_t i = 0; i < (is_list ? PyList_Size(object) : PyTuple_Size(object)); ++i) {
      if (any_within(is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i), holds)) return true;
    }
    return false;
  }
  if (!PyDict_Check(object)) return holds(value);
  PyObject* item = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(object, &at, nullptr, &item) != 0;) {
    if (any_within(item, holds)) return true;
  }
  return false;
}

bool is_tensor(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(package->tensor.ptr())) != 0;
}

class Tape {
 public:
  /// Another thread that needs a value takes `lock`, a `threading.RLock`.
  Tape(nb::handle lock, bool freezes, const std::vector<Address>& left)
      : acquire_(lock.attr("acquire")), release_(lock.attr("release")), freezes_(freezes), left_(left) {}

  /// `__torch_function__`.
  static nb::object see(nb::handle self, nb::handle function, nb::handle /*types*/, nb::handle args,
                        nb::handle kwargs) {
    Tape& tape = *nb::inst_ptr<Tape>(self);
    const auto pass = [&] {
      return checked(PyObject_Call(function.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr()));
    };
    // PyTorch takes the modes along to its own threads, and puts one back after the call within which it has ended.
    const Kind kind = tape.is_open && tape.thread_ == std::this_thread::get_id() ? kind_of(function) : Kind::question;
    if (kind == Kind::question) return pass();
    const auto any = [&](const auto& holds) { return any_within(args, holds) || any_within(kwargs, holds); };
    const bool waits = any([](nb::handle value) { return is_tensor(value) && find_lazy(value) != nullptr; });
    nb::object result = nb::none();
    if (kind == Kind::starter || (kind == Kind::follower && waits)) result = record(self, function, args, kwargs);
    const bool is_unsigned = result.is(Py_NotImplemented);
    if (!result.is_none() && !is_unsigned) return result;
    if (waits || is_unsigned || tape.reads(args) || tape.reads(kwargs))
      return self.attr("fall_back")(function, args, kwargs.is_none() ? nb::dict() : kwargs, is_unsigned);
    return pass();
  }

  /// The call's result; None if PyTorch must make it; NotImplemented if it has no signature.
  static nb::object record(nb::handle self, nb::handle function, nb::handle args, nb::handle kwargs) {
    Tape& tape = *nb::inst_ptr<Tape>(self);
    const Locked locked(tape);
    for (;;) {
      Signature signature;
      if (!signature.sign(function, args, kwargs)) return nb::borrow(Py_NotImplemented);
      for (const Signature::Tensor& tensor : signature.tensors()) {
        if (tensor.cell && !tensor.cell->owner.is(self)) return nb::none();
      }
      const std::shared_ptr<const Translation> call = signature.translation(function, args, kwargs);
      if (!call) return nb::none();
      if (call->is_view) return tape.add_views(*call, signature.tensors()[0]);
      if (!tape.admits(*call, signature.tensors())) return nb::none();
      // A run may turn the call's tensors into ordinary ones, which have another signature.
      if (!tape.runs_first(self, *call)) return tape.add(self, *call, signature.tensors());
    }
  }

  /// Whether a recorded call has yet to read the memory of any tensor among these values.
  bool reads(nb::handle values) {
    if (steps_.count() == 0) return false;
    const Locked locked(*this);  // another thread may be running the steps, which have let go of their tensors by then
    return steps_.borrows() &&
           any_within(values, [&](nb::handle value) { return is_tensor(value) && steps_.reads(value); });
  }

  /// Lets go of the tensors that nothing else holds. Gives each cell that is left, with its tensors.
  nb::list sift() {
    nb::list cells;
    std::unordered_map<const Cell*, nb::list> tensors_of;
    for (const nb::handle tensor : std::exchange(tensors_, {})) {
      if (retire_if_unheld(tensor, in_inference_mode())) continue;
      tensors_.push_back(tensor);
      const std::shared_ptr<Cell> cell = find_lazy(tensor)->cell;
      const auto [entry, is_first] = tensors_of.try_emplace(cell.get());
      if (is_first) cells.append(nb::make_tuple(cell, entry->second));
      entry->second.append(tensor);
    }
    return cells;
  }

  /// A new tensor that waits, with contents that are stored already.
  nb::object adopt(nb::handle self, nb::handle meta, nb::handle stored) {
    return make(std::make_shared<Cell>(Cell{nb::borrow(meta), nb::borrow(self), std::nullopt, nb::borrow(stored)}),
                meta);
  }

  /// For a tensor that waits no longer.
  void forget(nb::handle tensor) {
    std::erase_if(tensors_, [&](nb::handle each) { return each.is(tensor); });
    forget_lazy(tensor);
  }

  /// The step that gives the cell's contents, which an earlier run may have stored.
  int64_t value_of(Cell& cell) {
    if (!cell.value) cell.value = add_own(cell.stored);
    return *cell.value;
  }

  void clear() {
    std::exchange(steps_, {});
    held_bytes_ = 0, due_ = 0, convolves = false;
  }

  [[nodiscard]] bool waits() const { return !tensors_.empty(); }
  Steps& steps() { return steps_; }

  nb::object place = nb::none();
  Address stream = 0;
  bool is_open = true, convolves = false;
  /// Copies and computed weights are kept until the record runs, which eager PyTorch would have freed.
  int64_t most_held_bytes = 32 << 20;
  /// A larger tensor is read where it lies, as weights are.
  int64_t most_copied_bytes = std::numeric_limits<int64_t>::max();
  bool suspects = false;  ///< whether `witness` is to be told of every borrowed leaf

 private:
  using Tensors = std::vector<Signature::Tensor>;

  struct Locked {
    explicit Locked(Tape& tape) : release(tape.release_) { checked(PyObject_CallNoArgs(tape.acquire_.ptr())); }
    ~Locked() { Py_XDECREF(PyObject_CallNoArgs(release.ptr())); }
    Locked(const Locked&) = delete;
    Locked& operator=(const Locked&) = delete;

    nb::handle release;
  };

  [[nodiscard]] bool in_inference_mode() const { return PyTuple_GetItem(place.ptr(), 1) == Py_True; }

  nb::object make(std::shared_ptr<Cell> cell, nb::handle meta) {
    nb::object tensor = make_lazy(std::move(cell), meta, in_inference_mode());
    tensors_.push_back(tensor);
    return tensor;
  }

  nb::object add_views(const Translation& call, const Signature::Tensor& source) {
    if (!source.cell || !(call.place.is(place) || call.place.equal(place))) return nb::none();
    // What is no Meta is None for the source itself, or makes an ordinary tensor.
    const auto view = [&](nb::handle meta) {
      return meta.is_none() ? nb::borrow(source.object) : PyTuple_Check(meta.ptr()) ? make(source.cell, meta) : meta();
    };
    if (call.container.is_none()) return view(call.metas[0]);
    nb::list made;
    for (const nb::handle meta : call.metas) made.append(view(meta));
    return call.container(made);
  }

  // A call in place must write all of a recorded tensor's memory, and read that in no other way.
  [[nodiscard]] bool admits(const Translation& call, const Tensors& tensors) const {
    if (call.convolves)
      return std::ranges::count(left_, reinterpret_cast<Address>(tensors[*call.first_weight].object.ptr())) == 0;
    if (!call.overwrites) return true;
    const Signature::Tensor& target = tensors[0];
    if (!target.cell) return false;
    const nb::handle meta = target.meta, whole = target.cell->meta;
    const auto differs = [&](const Signature::Tensor& each) {
      return each.cell == target.cell && !each.meta.equal(meta);
    };
    return (meta.is(whole) || package->covers(meta, whole).is(Py_True)) && std::ranges::none_of(tensors, differs);
  }

  bool runs_first(nb::handle self, const Translation& call) {
    const bool is_in_place = call.place.is(place) &&
                             (!call.stream_index || nb::cast<Address>(package->stream(*call.stream_index)) == stream);
    if (!is_in_place) return self.attr("move_to")(call.place), true;
    const bool is_full = steps_.count() > kMostSteps || (call.starts && convolves && held_bytes_ > most_held_bytes);
    if (is_full) self.attr("run")(nb::tuple());
    return is_full;
  }

  // For a tensor that only the record holds.
  int64_t add_own(nb::handle tensor) {
    const nb::object described = package->describe(tensor);
    return steps_.add_leaf(tensor, pointer(nb::cast<Address>(described[0])), described[1], nb::none());
  }

  // A layer's weights are read where they lie. Anything else is copied now, since NumPy or native code could change it
  // unseen before the record runs.
  int64_t add_ordinary(nb::handle self, const Translation::Input& input, const Signature::Tensor& given) {
    const TapeNames& names = tape_names();
    const nb::handle tensor = given.object;
    const TensorView& view = given.view;
    const bool parameter = is_parameter(tensor);
    const int64_t bytes = view.elements() * static_cast<int64_t>(element_bytes(view.dtype));
    // A running mean, like any vector of a layer's, is too small to count.
    const bool lasts = parameter || (input.is_weight ? view.shape.size() == 1 : bytes > most_copied_bytes) ||
                       is_parameter(nb::getattr(tensor, names.base));
    if (!lasts) held_bytes_ += bytes;
    if (!lasts && !input.is_weight) {
      const nb::object copy = call_method(tensor, names.clone);
      const std::optional<TensorView> made = read_plain(copy);
      return made && made->strides == view.strides ? steps_.add_leaf(copy, made->data, input.meta, nb::none())
                                                   : add_own(copy);
    }
    const int64_t step =
        steps_.add_leaf(tensor, view.data, input.meta, parameter ? nb::bool_(freezes_) : nb::handle(Py_None));
    steps_.borrow(tensor, view);
    // PyTorch fixes the size of memory that it shares with NumPy.
    if (suspects || is_exposed(tensor) ||
        (view.device.kind == DeviceKind::cpu && call_method(package->storage(tensor), names.resizable).is(Py_False)))
      self.attr("witness")(steps_.leaves.size() - 1, tensor);
    return step;
  }

  int64_t add_lazy(const Signature::Tensor& lazy) {
    const int64_t value = value_of(*lazy.cell);
    return lazy.meta.is(lazy.cell->meta) ? value : steps_.add_view(lazy.cell->meta, lazy.meta, value);
  }

  nb::object add(nb::handle self, const Translation& call, const Tensors& tensors) {
    convolves = convolves || call.convolves;
    if (call.starts && steps_.count() >= due_) {
      const nb::handle weight = call.first_weight ? tensors[*call.first_weight].object : nb::handle(Py_None);
      due_ = nb::cast<std::optional<int64_t>>(self.attr("consult")(call.found, weight)).value_or(2 * kMostSteps);
    }
    std::vector<int64_t> inputs;
    inputs.reserve(call.inputs.size());
    for (const Translation::Input& input : call.inputs) {
      const Signature::Tensor& tensor = tensors[input.tensor];
      inputs.push_back(tensor.cell ? add_lazy(tensor) : add_ordinary(self, input, tensor));
    }
    const int64_t value = steps_.add_operation(call.found, inputs);
    if (!call.overwrites)
      return make(std::make_shared<Cell>(Cell{call.metas[0], nb::borrow(self), value}), call.metas[0]);
    const Signature::Tensor& target = tensors[0];
    Cell& cell = *target.cell;
    cell.value = target.meta.is(cell.meta) ? value : steps_.add_view(target.meta, cell.meta, value);
    cell.stored = nb::none();
    return nb::borrow(target.object);
  }

  const std::thread::id thread_ = std::this_thread::get_id();
  const nb::object acquire_, release_;
  const bool freezes_;
  const std::vector<Address> left_;  // the ids of the weights whose layers PyTorch is to run
  Steps steps_;
  std::vector<nb::handle> tensors_;  // which wait, and which their table holds
  int64_t held_bytes_ = 0;
  int64_t due_ = 0;  // the number of steps from which `consult` wants to be called again
};

void adopt_capture(const nb::kwargs& given) {
  package = new Package{given["tensor"],
                        given["blank"],
                        given["describe"],
                        given["translate"],
                        given["covers"],
                        given["stream"],
                        given["storage_id"],
                        given["storage"],
                        given["data_ptr"],
                        given["without_modes"],
                        nb::cast<nb::dict>(given["kinds"]),
                        nb::cast<nb::dict>(given["conditions_of"]),
                        nb::tuple(given["plain_types"]),
                        nb::tuple(given["conditions"]),
                        nb::tuple(given["under_autocast"])};
}

}  // namespace

void bind_tape(nb::module_& module) {
  bind_lazy(module);
  bind_memory_methods(module);
  module.def("adopt_capture", &adopt_capture);
  nb::enum_<Kind>(module, "Kind")
      .value("question", Kind::question)
      .value("follower", Kind::follower)
      .value("starter", Kind::starter);

  nb::class_<Steps>(module, "Steps")
      .def_ro("leaves", &Steps::leaves)
      .def_ro("addresses", &Steps::addresses)
      .def("__len__", &Steps::count)
      .def("key", &Steps::key)
      .def("decode", &Steps::decode)
      .def("changed", &Steps::changed)
      .def("release", &Steps::release);

  nb::class_<Tape>(module, "Tape")
      .def(nb::init<nb::handle, bool, const std::vector<Address>&>())
      .def("__torch_function__", &Tape::see, nb::arg(), nb::arg(), nb::arg("args") = nb::tuple(),
           nb::arg("kwargs").none() = nb::none())
      .def("record", &Tape::record)
      .def("reads", &Tape::reads)
      .def("sift", &Tape::sift)
      .def("adopt", [](nb::handle self, nb::handle meta,
                       nb::handle stored) { return nb::inst_ptr<Tape>(self)->adopt(self, meta, stored); })
      .def("forget", &Tape::forget)
      .def("value_of", &Tape::value_of)
      .def("clear", &Tape::clear)
      .def_prop_ro("waits", &Tape::waits)
      .def_prop_ro("steps", &Tape::steps, nb::rv_policy::reference_internal)
      .def_ro("convolves", &Tape::convolves)
      .def_rw("place", &Tape::place)
      .def_rw("stream", &Tape::stream)
      .def_rw("most_held_bytes", &Tape::most_held_bytes)
      .def_rw("most_copied_bytes", &Tape::most_copied_bytes)
      .def_rw("is_open", &Tape::is_open)
      .def_rw("suspects", &Tape::suspects);
}

}  // namespace tilefold::python
