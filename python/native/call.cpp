// The one way from Python to a convolution's kernel: read the tensors, find the plan, make the output, pack and run.
#include "measure/tune.hpp"
#include "openmp.hpp"
#include "operators/layer_state.hpp"
#include "plans.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

// A plan with all that it was made from. The addresses count only for their alignment.
struct Planned {
  [[nodiscard]] bool is_on_reference() const { return plan.info().name == "reference"; }

  Operator op;
  ConvOptions options;
  ConvTensors tensors;
  int openmp_threads;
  Plan plan;
  Output output;
};

using PlannedPointer = std::shared_ptr<Planned>;

class Call {
 public:
  Call(const Options& layer, nb::handle framework) : layer_(layer), framework_(framework) {}

  /// Returns false for a call that is left to PyTorch.
  bool read(nb::handle x, nb::handle residual, nb::handle out) {
    x_ = x;
    out_ = out;
    if (!read(x, "x", tensors_.x) || !read(residual, "residual", tensors_.residual)) return false;
    if (!out.is_none()) tensors_.y = framework_.read(out, "out", true);
    return true;
  }

  bool read_weights(nb::handle w, nb::handle bias, nb::handle w_scale, nb::handle w_zero_point) {
    w_ = w;
    return read(w, "w", tensors_.w) && read(bias, "bias", tensors_.bias) &&
           read(w_scale, "w_scale", tensors_.w_scale) && read(w_zero_point, "w_zero_point", tensors_.w_zero_point);
  }

  void use_weights_of(const Layer::State& state) {
    tensors_ = state.tensors(tensors_.x, tensors_.y, tensors_.residual);
  }

  [[nodiscard]] PlannedPointer plan(bool packs_every_call) const {
    const Device device = tensors_.x.device;
    const int threads = framework_.openmp_threads(device);
    Key key;
    key.add(layer_.serial);
    key.add(workers_of(threads, device));
    key.add(int64_t{packs_every_call} * 2 + int64_t{framework_.is_pytorch()});
    key.add(tensors_.x), key.add(tensors_.w);
    out_.is_none() ? key.add(-1) : key.add(ConstTensorView(tensors_.y));
    for (const auto* each : {&tensors_.bias, &tensors_.residual, &tensors_.w_scale, &tensors_.w_zero_point})
      key.add(*each);
    const auto make_it = [&] { return make(packs_every_call, threads); };
    return Plans<Planned>::find(key, [&] { return plan_or_leave(layer_, make_it); });
  }

  /// Without `packed`, the weights are packed for this call alone.
  nb::object run(PackedWeights* packed, PackedWeights::Use use, bool lends_memory) {
    const PlannedPointer planned = plan(packed == nullptr);
    if (!planned) return nb::none();
    nb::object y = nb::borrow(out_);
    if (out_.is_none()) {
      auto [made, address] = framework_.make(planned->output, x_);
      y = std::move(made);
      tensors_.y = {address, planned->output.desc};
    } else {
      check_apart_from_weights(tensors_);
    }
    const Device device = tensors_.x.device;
    const AlgorithmInfo& info = planned->plan.info();
    OpenMP openmp(planned->openmp_threads);
    const Context context = openmp.context(framework_.stream(device));
    const Memory scratch =
        framework_.scratch(device, info.workspace_bytes + (packed != nullptr ? 0 : info.packed_bytes), context.stream);
    if (lends_memory) use.allocator = framework_.allocator(device);
    {
      const nb::gil_scoped_release unlocked;
      if (packed != nullptr) {
        packed->run(planned->plan, tensors_, context, use, scratch.buffer());
      } else {
        pack_and_run(planned->plan, tensors_, context, scratch.buffer());
      }
    }
    return y;
  }

 private:
  bool read(nb::handle tensor, const char* name, ConstTensorView& view) {
    const auto found = layer_.stands_in ? read_plain(tensor) : framework_.read(tensor, name);
    if (found) view = *found;
    return found.has_value();
  }

  bool read(nb::handle tensor, const char* name, std::optional<ConstTensorView>& view) {
    return tensor.is_none() || read(tensor, name, view.emplace());
  }

  [[nodiscard]] PlannedPointer make(bool packs_every_call, int threads) const {
    ConvTensors tensors = tensors_;
    preload_compiler(tensors.x.device);
    if (out_.is_none()) tensors.y = {nullptr, output_desc(layer_.op, tensors.x, tensors.w, layer_.options)};
    if (const nb::handle rule = layer_.channels_last; out_.is_none() && !rule.is_none()) {
      const bool last = nb::cast<bool>(nb::isinstance<nb::bool_>(rule) ? nb::borrow(rule) : rule(x_, w_));
      const TensorDesc y = tensors.y;
      tensors.y = {nullptr, {y.dtype, y.shape, format_of(last), y.device}};
    }
    ConvOptions options = layer_.options;
    options.packs_every_call = packs_every_call;
    OpenMP openmp(threads);
    return std::make_shared<Planned>(Planned{layer_.op, layer_.options, tensors, threads,
                                             Plan(layer_.op, tensors, options, openmp.context()),
                                             Output(tensors.y, framework_.is_pytorch())});
  }

  const Options& layer_;
  Framework framework_;
  ConvTensors tensors_;
  nb::handle x_, out_, w_ = Py_None;
};

// The library's Layer, whose copies of the weights are the framework's memory.
struct Prepared {
  Prepared(const Options& layer, nb::handle framework, nb::handle w, nb::handle bias, nb::handle w_scale,
           nb::handle w_zero_point)
      : options(layer) {
    Framework lender(framework);
    const ConvTensors weights{.w = lender.read(w, "w"),
                              .bias = lender.read_optional(bias, "bias"),
                              .w_scale = lender.read_optional(w_scale, "w_scale"),
                              .w_zero_point = lender.read_optional(w_zero_point, "w_zero_point")};
    const Device device = weights.w.device;
    state = std::make_shared<Layer::State>(layer.op, weights, layer.options, Context{.stream = lender.stream(device)},
                                           lender.allocator(device));
  }

  [[nodiscard]] Call call(nb::handle framework, nb::handle x, nb::handle residual, nb::handle out) const {
    Call call(options, framework);
    call.read(x, residual, out);
    call.use_weights_of(*state);
    return call;
  }

  Options options;
  std::shared_ptr<Layer::State> state;
};

// The packed form of weights that stay the caller's.
nb::object run(const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle bias,
               nb::handle w_scale, nb::handle w_zero_point, nb::handle residual, nb::handle out, Watched* kept,
               uint64_t version) {
  Call call(layer, framework);
  if (!call.read(x, residual, out) || !call.read_weights(w, bias, w_scale, w_zero_point)) return nb::none();
  if (kept == nullptr) return call.run(nullptr, {}, false);
  return call.run(&kept->packed, {std::to_string(layer.serial), version}, kept->borrows_memory);
}

nb::object as_object(PlannedPointer planned) { return planned ? nb::cast(*planned) : nb::none(); }

// The seconds of each algorithm that ran these tensors right.
std::vector<std::tuple<std::string, double>> tune(const Planned& self) {
  std::vector<std::tuple<std::string, double>> times;
  {
    const nb::gil_scoped_release unlocked;
    const auto heed_ctrl_c = [] {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    };
    OpenMP openmp(self.openmp_threads);
    const TuneResult result = tune_with_pauses(self.op, self.tensors, self.options, openmp.context(), 0, heed_ctrl_c);
    for (const Timing& timing : result.all) {
      if (timing.failure.empty()) times.emplace_back(timing.algorithm, timing.seconds);
    }
  }
  Plans<Planned>::clear();
  return times;
}

}  // namespace

nb::object run_layer(const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle bias,
                     Watched* kept, uint64_t version) {
  return run(layer, framework, x, w, bias, Py_None, Py_None, Py_None, Py_None, kept, version);
}

Layer layer_of(nb::handle prepared) { return Layer::State::as_layer(nb::cast<const Prepared&>(prepared).state); }

void bind_call(nb::module_& module) {
  const auto optional = nb::arg().none();

  nb::class_<Planned>(module, "Plan")
      .def_prop_ro("algorithm", [](const Planned& self) { return self.plan.info().name; })
      .def_prop_ro("detail", [](const Planned& self) { return self.plan.info().detail; })
      .def_prop_ro("packed_format", [](const Planned& self) { return self.plan.info().packed_format; })
      .def_prop_ro("packed_bytes", [](const Planned& self) { return self.plan.info().packed_bytes; })
      .def_prop_ro("workspace_bytes", [](const Planned& self) { return self.plan.info().workspace_bytes; })
      .def_prop_ro("output", [](const Planned& self) { return self.output.layout; })
      .def(
          "compile", [](const Planned& self) { self.plan.compile(); }, nb::call_guard<nb::gil_scoped_release>())
      .def("tune", &tune);

  nb::class_<Prepared>(module, "Layer")
      .def(nb::init<const Options&, nb::handle, nb::handle, nb::handle, nb::handle, nb::handle>(), nb::arg(), nb::arg(),
           optional, optional, optional, optional)
      .def(
          "plan",
          [](const Prepared& self, nb::handle framework, nb::handle x, nb::handle residual, nb::handle out) {
            return as_object(self.call(framework, x, residual, out).plan(false));
          },
          nb::arg(), optional, optional, optional)
      .def(
          "run",
          [](const Prepared& self, nb::handle framework, nb::handle x, nb::handle residual, nb::handle out) {
            return self.call(framework, x, residual, out).run(&self.state->packed, {}, true);
          },
          nb::arg(), optional, optional, optional);

  nb::class_<Watched>(module, "PackedWeights")
      .def(nb::init<bool>())
      .def_prop_ro("bytes", [](const Watched& self) { return self.packed.bytes(); })
      .def("release", [](Watched& self) { return self.packed.release(); });

  module.def("run", &run, nb::arg(), nb::arg(), optional, optional, optional, optional, optional, optional, optional,
             optional, nb::arg());
  module.def(
      "plan",
      [](const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle bias, nb::handle w_scale,
         nb::handle residual, bool packs_every_call) {
        Call call(layer, framework);
        const bool served = call.read(x, residual, Py_None) && call.read_weights(w, bias, w_scale, Py_None);
        return as_object(served ? call.plan(packs_every_call) : nullptr);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), optional, optional, optional, nb::arg());
  module.def("stamp", [](nb::handle tensor) -> std::optional<uint64_t> {
    const auto view = read_plain(tensor);
    if (!view || view->device.kind != DeviceKind::cpu) return std::nullopt;
    return stamp_of(*view, 0);
  });
}

}  // namespace tilefold::python
