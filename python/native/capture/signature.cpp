#include "signature.hpp"

#include <unordered_map>
#include <utility>

#include "../tensors.hpp"

namespace tilefold::python {
namespace {

constexpr size_t kMostSignatures = 16384, kUsualKeyBytes = 512, kUsualTensors = 5;

enum class Tag : char { none, no, yes, value, lazy, plain, integer, real, tuple, list, slice };

struct Known {
  std::shared_ptr<const Translation> translation;
  std::vector<nb::object> metas;  // whose addresses are in the key
};

// Guarded by the GIL, and never released.
struct Remembered {
  std::unordered_map<std::string, Known> known;
  nb::dict numbers;  // for values that count by their hash and equality
};

Remembered& remembered() {
  static Remembered& all = *new Remembered;
  return all;
}

std::shared_ptr<const Translation> read_translation(const nb::object& found) {
  if (found.is_none()) return nullptr;
  Translation made{found, found.attr("place")};
  made.is_view = nb::hasattr(found, "metas");
  if (made.is_view) {
    for (const nb::handle meta : found.attr("metas")) made.metas.push_back(nb::borrow(meta));
    made.container = found.attr("container");
  } else {
    made.metas = {found.attr("meta")};
    for (const nb::handle each : found.attr("arguments"))
      made.inputs.push_back({nb::cast<size_t>(each[0]), each[1], nb::cast<bool>(each[2])});
    if (const nb::object weights = found.attr("weights"); nb::len(weights) > 0)
      made.first_weight = nb::cast<size_t>(weights[0]);
    made.convolves = nb::cast<bool>(found.attr("convolves"));
    made.stream_index = nb::cast<std::optional<int>>(made.place.attr("device").attr("index"));
    made.overwrites = nb::cast<bool>(found.attr("target"));
    made.starts = nb::cast<bool>(found.attr("starts"));
  }
  return std::make_shared<const Translation>(std::move(made));
}

}  // namespace

bool Signature::sign(nb::handle function, nb::handle args, nb::handle kwargs) {
  key_.reserve(kUsualKeyBytes);
  tensors_.reserve(kUsualTensors);
  put_value(function);
  if (ask(package->conditions)) ask(package->under_autocast);
  if (PyObject* own = PyDict_GetItem(package->conditions_of.ptr(), function.ptr())) ask(own);
  if (!add(args)) return false;
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; !kwargs.is_none() && PyDict_Next(kwargs.ptr(), &at, &name, &value) != 0;) {
    put_value(name);
    if (!add(value)) return false;
  }
  return true;
}

std::shared_ptr<const Translation> Signature::translation(nb::handle function, nb::handle args, nb::handle kwargs) {
  auto& known = remembered().known;
  if (const auto found = known.find(key_); found != known.end()) return found->second.translation;
  Known made{read_translation(package->translate(function, args, kwargs)), {}};
  for (const Tensor& tensor : tensors_) {
    if (tensor.cell) made.metas.push_back(tensor.meta);
  }
  if (known.size() >= kMostSignatures) std::exchange(known, {});
  return known.emplace(std::move(key_), std::move(made)).first->second.translation;
}

void Signature::put_value(nb::handle value) {
  if (value.is_none() || value.is(Py_False) || value.is(Py_True))
    return put(value.is_none() ? Tag::none : value.is(Py_True) ? Tag::yes : Tag::no);
  put(Tag::value);
  nb::dict& numbers = remembered().numbers;
  if (PyObject* known = PyDict_GetItem(numbers.ptr(), value.ptr())) return put(PyLong_AsSsize_t(known));
  const Py_ssize_t next = PyDict_Size(numbers.ptr());
  numbers[value] = next;
  put(next);
}

// Returns whether the first said True.
bool Signature::ask(nb::handle questions) {
  bool first = false;
  for (Py_ssize_t i = 0, count = PyTuple_Size(questions.ptr()); i < count; ++i) {
    const nb::object answer = checked(PyObject_CallNoArgs(PyTuple_GetItem(questions.ptr(), i)));
    put_value(answer);
    first = first || (i == 0 && answer.is(Py_True));
  }
  return first;
}

bool Signature::add(nb::handle value) {
  PyObject* object = value.ptr();
  if (int overflow = 0; PyLong_CheckExact(object)) {
    put(Tag::integer), put(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow == 0;
  }
  if (PyFloat_CheckExact(object)) return put(Tag::real), put(PyFloat_AsDouble(object)), true;
  if (const bool is_list = PyList_CheckExact(object); is_list || PyTuple_Check(object)) {
    const Py_ssize_t count = is_list ? PyList_Size(object) : PyTuple_Size(object);
    put(is_list ? Tag::list : Tag::tuple), put(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!add(is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i))) return false;
    }
    return true;
  }
  if (value.type().is(package->tensor) || is_parameter(value)) return add_tensor(value);
  if (PySlice_Check(object)) {
    put(Tag::slice);
    return add(value.attr("start")) && add(value.attr("stop")) && add(value.attr("step"));
  }
  for (Py_ssize_t i = 0, count = PyTuple_Size(package->plain_types.ptr()); i < count; ++i) {
    if (value.type().is(PyTuple_GetItem(package->plain_types.ptr(), i))) return put_value(value), true;
  }
  return false;
}

bool Signature::add_tensor(nb::handle value) {
  if (const Lazy* lazy = find_lazy(value)) {
    put(Tag::lazy), put(lazy->meta.ptr());
    tensors_.push_back({value, lazy->cell, lazy->meta, {}});
    return true;
  }
  const std::optional<TensorView> view = read_plain(value);
  // One with no axes may stand for a number, whose value counts.
  if (!view || (view->shape.empty() && view->device.kind == DeviceKind::cpu) || view->dtype > DType::bfloat16)
    return false;
  put(Tag::plain), put(view->dtype), put(index_of(view->device)), put(view->shape.size());
  for (int axis = 0; axis < view->shape.size(); ++axis) put(view->shape[axis]), put(view->strides[axis]);
  tensors_.push_back({value, nullptr, {}, *view});
  return true;
}

}  // namespace tilefold::python
