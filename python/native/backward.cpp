// The backward pass, as call.cpp has the forward one: read the tensors, find the plan, make the gradients and run.
#include "tilefold/backward.hpp"

#include <nanobind/stl/shared_ptr.h>

#include "core/views.hpp"
#include "openmp.hpp"
#include "plans.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

using Wanted = std::tuple<bool, bool, bool, bool>;  // dx, dw, dbias, dresidual
using Float32 = std::tuple<bool, bool>;             // dw, dbias

bool is_dense(const TensorDesc& tensor) {
  const ByteRange range = byte_range(tensor);
  return range.begin == 0 && range.end == tensor.elements() * static_cast<int64_t>(element_bytes(tensor.dtype)) &&
         !may_overlap_itself(tensor);
}

BackwardTensors lay_out(const Options& layer, BackwardTensors t, const Wanted& wanted, const Float32& float32,
                        std::optional<bool> channels_last) {
  const TensorDesc y = output_desc(layer.op, t.x, t.w, layer.options);
  const auto dense = [&](DType dtype, const Dims& shape, bool last) {
    return TensorView(nullptr, {dtype, shape, format_of(last), y.device});
  };
  const auto& [dx, dw, dbias, dresidual] = wanted;
  const bool last = channels_last.value_or(t.x.shape[1] > 1 ? t.x.strides[1] == 1 : y.strides[1] == 1);
  if (dx) t.dx = dense(y.dtype, t.x.shape, last);
  if (dw) {
    // Where PyTorch is asked for the format, its weight gradient has that too.
    const bool is_pytorchs = PyCallable_Check(layer.channels_last.ptr()) != 0;
    t.dw = dense(std::get<0>(float32) ? DType::float32 : y.dtype, t.w.shape, is_pytorchs && last);
    if (!is_pytorchs && is_dense(t.w)) t.dw->strides = t.w.strides;
  }
  if (dbias) t.dbias = dense(std::get<1>(float32) ? DType::float32 : y.dtype, {y.shape[1]}, false);
  if (dresidual) t.dresidual = dense(y.dtype, y.shape, last);
  return t;
}

struct PlannedBackward {
  [[nodiscard]] bool is_on_reference() const {
    const auto is = [](const std::optional<AlgorithmInfo>& info) { return info && info->name == "reference"; };
    return is(plan.input_gradient()) || is(plan.weight_gradient());
  }

  BackwardPlan plan;
  std::array<std::optional<Output>, 4> outputs;  // as in `Wanted`
};

class BackwardCall {
 public:
  BackwardCall(const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle dy,
               const Wanted& wanted, nb::handle y, nb::handle preactivation, const Float32& float32,
               std::optional<bool> channels_last)
      : framework_(framework),
        like_(dy),
        tensors_{.x = framework_.read(x, "x"),
                 .w = framework_.read(w, "w"),
                 .dy = framework_.read(dy, "dy"),
                 .y = framework_.read_optional(y, "y"),
                 .preactivation = framework_.read_optional(preactivation, "preactivation")},
        openmp_(framework_.openmp_threads(tensors_.dy.device)) {
    int64_t flags = 0;
    std::apply([&](auto... flag) { ((flags = 2 * flags + int64_t{flag}), ...); },
               std::tuple_cat(wanted, float32,
                              std::tuple(channels_last.has_value(), channels_last == true, framework_.is_pytorch())));
    Key key;
    key.add(layer.serial), key.add(flags), key.add(workers_of(openmp_.concurrency(), tensors_.dy.device));
    key.add(tensors_.x), key.add(tensors_.w), key.add(tensors_.dy), key.add(tensors_.y),
        key.add(tensors_.preactivation);
    const auto make = [&] {
      preload_compiler(tensors_.dy.device);
      if (!channels_last && PyCallable_Check(layer.channels_last.ptr()) != 0)
        channels_last = nb::cast<bool>(layer.channels_last(x, w));
      const BackwardTensors t = lay_out(layer, tensors_, wanted, float32, channels_last);
      const auto output = [&](const std::optional<TensorView>& tensor) {
        return tensor ? std::optional(Output(*tensor, framework_.is_pytorch())) : std::nullopt;
      };
      return std::make_shared<PlannedBackward>(
          PlannedBackward{BackwardPlan(layer.op, t, layer.options, openmp_.context()),
                          {output(t.dx), output(t.dw), output(t.dbias), output(t.dresidual)}});
    };
    planned_ = Plans<PlannedBackward>::find(key, [&] { return plan_or_leave(layer, make); });
  }

  nb::object plan() { return nb::cast(planned_); }

  nb::object run() {
    if (!planned_) return nb::none();
    nb::list gradients;
    const std::array views{&tensors_.dx, &tensors_.dw, &tensors_.dbias, &tensors_.dresidual};
    for (size_t i = 0; i < views.size(); ++i) {
      const std::optional<Output>& output = planned_->outputs[i];
      const auto [made, view] = framework_.make_optional(output ? &*output : nullptr, like_);
      gradients.append(made);
      *views[i] = view;
    }
    const Device device = tensors_.dy.device;
    const Context context = openmp_.context(framework_.stream(device));
    const size_t bytes = planned_->plan.workspace_bytes();
    // On the CPU, the library keeps a block whose pages are mapped.
    const Memory scratch = device.kind == DeviceKind::cpu ? Memory::scratch({}, bytes, {})
                                                          : framework_.scratch(device, bytes, context.stream);
    {
      const nb::gil_scoped_release unlocked;
      planned_->plan.run(tensors_, {scratch.data(), bytes}, context);
    }
    return nb::tuple(gradients);
  }

 private:
  Framework framework_;
  nb::handle like_;
  BackwardTensors tensors_;
  OpenMP openmp_;
  std::shared_ptr<PlannedBackward> planned_;
};

nb::object named(const std::optional<AlgorithmInfo>& info) {
  return info ? nb::object(nb::make_tuple(info->name, info->detail)) : nb::none();
}

}  // namespace

void bind_backward(nb::module_& module) {
  nb::class_<PlannedBackward>(module, "BackwardPlan")
      .def_prop_ro("input_gradient", [](const PlannedBackward& self) { return named(self.plan.input_gradient()); })
      .def_prop_ro("weight_gradient", [](const PlannedBackward& self) { return named(self.plan.weight_gradient()); })
      .def_prop_ro("workspace_bytes", [](const PlannedBackward& self) { return self.plan.workspace_bytes(); })
      .def(
          "compile", [](const PlannedBackward& self) { self.plan.compile(); },
          nb::call_guard<nb::gil_scoped_release>());

  using namespace nb::literals;
  for (const auto& [name, action] :
       {std::pair("backward", &BackwardCall::run), {"plan_backward", &BackwardCall::plan}}) {
    module.def(
        name,
        [action = action](const Options& layer, nb::handle framework, nb::handle x, nb::handle w, nb::handle dy,
                          const Wanted& wanted, nb::handle y, nb::handle preactivation, const Float32& float32,
                          std::optional<bool> channels_last) {
          return (BackwardCall(layer, framework, x, w, dy, wanted, y, preactivation, float32, channels_last).*action)();
        },
        "options"_a, "framework"_a, "x"_a, "w"_a, "dy"_a, "wanted"_a, "y"_a = nb::none(),
        "preactivation"_a = nb::none(), "float32"_a = Float32(), "channels_last"_a = nb::none());
  }
}

}  // namespace tilefold::python
