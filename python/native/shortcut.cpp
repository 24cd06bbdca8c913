// A converted layer's usual call in inference, which goes to the kernel with no more Python.
//
// The package decides how a call is served. While nothing follows PyTorch's calls, and all that the package looked at
// is as it was, its last decision holds.
#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "tensors.hpp"

namespace tilefold::python {
namespace {

// _modules/layers.py says what each of these is.
struct Questions {
  nb::object tensor, decide, forward_ad, profiler;
  nb::tuple watchers, attributes, of_cpu, of_cuda, of_cuda_in_float32;
  nb::object float32, framework;
  Name dtype{"dtype"}, is_cuda{"is_cuda"}, level{"_current_level"}, profiles{"_is_profiler_enabled"}, packed{"packed"},
      version{"version"};
};

const Questions* questions = nullptr;  // never released: the interpreter may have ended by then

template <class Visit>
void for_each_in(nb::handle tuple, const Visit& visit) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(tuple.ptr()); i < count; ++i) visit(PyTuple_GetItem(tuple.ptr(), i));
}

bool is_watched() {
  const Questions& q = *questions;
  for (Py_ssize_t i = 0, count = PyTuple_Size(q.watchers.ptr()); i < count; ++i) {
    if (PyObject_IsTrue(checked(PyObject_CallNoArgs(PyTuple_GetItem(q.watchers.ptr(), i))).ptr()) != 0) return true;
  }
  return nb::cast<int>(nb::getattr(q.forward_ad, q.level)) >= 0 || !nb::getattr(q.profiler, q.profiles).is(Py_False);
}

class Shortcut {
 public:
  /// None for a call that must go the long way.
  nb::object call(nb::handle layer, nb::handle x, nb::handle w, nb::handle bias) {
    const Questions& q = *questions;
    if (!x.type().is(q.tensor) || !(w.type().is(q.tensor) || is_parameter(w)) || is_watched()) return nb::none();
    Facts facts;
    size_t count = 0;
    const auto note = [&](nb::object fact) { facts.at(count++) = std::move(fact); };
    const auto ask = [&](PyObject* question) { note(checked(PyObject_CallNoArgs(question))); };
    const nb::object dtype = nb::getattr(x, q.dtype), is_cuda = nb::getattr(x, q.is_cuda);
    note(dtype), note(is_cuda), note(nb::getattr(w, q.dtype)), note(nb::borrow(w.type())),
        note(nb::borrow(bias.type()));
    for_each_in(q.attributes, [&](PyObject* name) { note(nb::getattr(layer, name)); });
    for_each_in(is_cuda.is(Py_False) ? q.of_cpu : dtype.is(q.float32) ? q.of_cuda_in_float32 : q.of_cuda, ask);

    std::shared_ptr<const Decision> decision = last_;  // another thread may replace it while the kernel runs
    if (!decision || !std::equal(facts.begin(), facts.end(), decision->facts.begin(), is_same)) {
      const nb::object made = q.decide(layer, x, w, bias);
      last_ = decision = std::make_shared<const Decision>(Decision{std::move(facts), made[0], made[1]});
    }
    if (decision->options.is_none()) return nb::none();
    const Options& options = nb::cast<const Options&>(decision->options);
    if (decision->kept.is_none()) return run_layer(options, q.framework, x, w, bias, nullptr, 0);
    const auto version = nb::cast<uint64_t>(decision->kept.attr(q.version)(w, bias));
    const nb::object packed = nb::getattr(decision->kept, q.packed);
    return run_layer(options, q.framework, x, w, bias, &nb::cast<Watched&>(packed), version);
  }

 private:
  using Facts = std::array<nb::object, 16>;

  struct Decision {
    Facts facts;
    nb::object options, kept;
  };

  // PyTorch makes a new string for each answer.
  static bool is_same(nb::handle a, nb::handle b) {
    return a.is(b) || (a.is_valid() && b.is_valid() && PyUnicode_CheckExact(a.ptr()) && a.equal(b));
  }

  std::shared_ptr<const Decision> last_;
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  module.def("adopt_layers", [](const nb::kwargs& given) {
    const auto tuple = [&](const char* name) { return nb::tuple(given[name]); };
    questions = new Questions{given["tensor"],   given["decide"],   given["forward_ad"],
                              given["profiler"], tuple("watchers"), tuple("attributes"),
                              tuple("of_cpu"),   tuple("of_cuda"),  tuple("of_cuda_in_float32"),
                              given["float32"],  given["framework"]};
  });
  const auto any = nb::arg().none();
  nb::class_<Shortcut>(module, "Shortcut").def(nb::init<>()).def("call", &Shortcut::call, nb::arg(), any, any, any);
}

}  // namespace tilefold::python
