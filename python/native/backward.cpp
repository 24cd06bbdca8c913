// The backward pass. A plan lays out the gradients, Python allocates them, and a call passes only addresses.
#include "tilefold/backward.hpp"

#include "bindings.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "openmp.hpp"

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
    return TensorView(nullptr,
                      {dtype, shape, last ? MemoryFormat::channels_last : MemoryFormat::channels_first, y.device});
  };
  const auto& [dx, dw, dbias, dresidual] = wanted;
  const bool last = channels_last.value_or(t.x.shape[1] > 1 ? t.x.strides[1] == 1 : y.strides[1] == 1);
  if (dx) t.dx = dense(y.dtype, t.x.shape, last);
  if (dw) {
    t.dw = dense(std::get<0>(float32) ? DType::float32 : y.dtype, t.w.shape, false);
    if (is_dense(t.w)) t.dw->strides = t.w.strides;
  }
  if (dbias) t.dbias = dense(std::get<1>(float32) ? DType::float32 : y.dtype, {y.shape[1]}, false);
  if (dresidual) t.dresidual = dense(y.dtype, y.shape, last);
  return t;
}

class BoundBackward {
 public:
  BoundBackward(const Options& layer, const Layout& x, const Layout& w, const Layout& dy, const OptionalLayout& y,
                const OptionalLayout& preactivation, const Wanted& wanted, const Float32& float32,
                std::optional<bool> channels_last, int openmp_threads)
      : tensors_(lay_out(layer,
                         {.x = view_of(x, "x"),
                          .w = view_of(w, "w"),
                          .dy = view_of(dy, "dy"),
                          .y = optional_view(y, "y"),
                          .preactivation = optional_view(preactivation, "preactivation")},
                         wanted, float32, channels_last)),
        openmp_(openmp_threads),
        plan_(layer.op, tensors_, layer.options, context(0)) {}

  [[nodiscard]] nb::list outputs() const {
    nb::list layouts;
    for (const auto& each : {tensors_.dx, tensors_.dw, tensors_.dbias, tensors_.dresidual}) {
      layouts.append(each ? nb::object(nb::make_tuple(tuple_of(each->shape), tuple_of(each->strides), cat(each->dtype)))
                          : nb::none());
    }
    return layouts;
  }

  [[nodiscard]] nb::tuple info() const {
    const auto named = [](const std::optional<AlgorithmInfo>& info) {
      return info ? nb::object(nb::make_tuple(info->name, info->detail)) : nb::none();
    };
    return nb::make_tuple(named(plan_.input_gradient()), named(plan_.weight_gradient()), plan_.workspace_bytes());
  }

  void compile() const { plan_.compile(); }

  void run(Address x, Address w, Address dy, Address y, Address preactivation, Address dx, Address dw, Address dbias,
           Address dresidual, Address workspace, Address stream) {
    BackwardTensors t = tensors_;
    const auto place = [](auto& tensor, Address address) {
      if (tensor) tensor->data = pointer(address);
    };
    t.x.data = pointer(x);
    t.w.data = pointer(w);
    t.dy.data = pointer(dy);
    place(t.y, y);
    place(t.preactivation, preactivation);
    place(t.dx, dx);
    place(t.dw, dw);
    place(t.dbias, dbias);
    place(t.dresidual, dresidual);
    const Scratch scratch(t.dy.device, workspace, plan_.workspace_bytes());
    plan_.run(t, scratch.buffer, context(stream));
  }

 private:
  Context context(Address stream) { return openmp_.context(pointer(stream)); }

  const BackwardTensors tensors_;
  OpenMP openmp_;
  const BackwardPlan plan_;
};

}  // namespace

void bind_backward(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<BoundBackward>(module, "Backward")
      .def(nb::init<const Options&, const Layout&, const Layout&, const Layout&, const OptionalLayout&,
                    const OptionalLayout&, const Wanted&, const Float32&, std::optional<bool>, int>())
      .def("outputs", &BoundBackward::outputs)
      .def("info", &BoundBackward::info)
      .def("compile", &BoundBackward::compile, Unlocked())
      .def("run", &BoundBackward::run, Unlocked());
}

}  // namespace tilefold::python
