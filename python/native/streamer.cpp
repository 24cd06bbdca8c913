// Streamed layers. Their state is the library's, so a call passes each tensor's address and layout.
#include "tilefold/streamer.hpp"

#include "bindings.hpp"
#include "core/text.hpp"
#include "openmp.hpp"

namespace tilefold::python {
namespace {

TensorView view_at(Address address, const Layout& layout, const char* name) {
  return {pointer(address), view_of(layout, name)};
}

std::optional<ConstTensorView> optional_view_at(Address address, const OptionalLayout& layout, const char* name) {
  if (!layout) return std::nullopt;
  return view_at(address, *layout, name);
}

nb::tuple output(const Streamer& self, const Layout& x, const OptionalLayout& residual, bool last) {
  const TensorDesc y = self.output_desc(view_of(x, "x"), optional_view(residual, "residual"), last);
  return nb::make_tuple(tuple_of(y.shape), tuple_of(y.strides), cat(y.dtype));
}

void run_chunk(Streamer& self, Address x, const Layout& x_layout, Address residual,
               const OptionalLayout& residual_layout, Address y, bool last, int openmp_threads, Address stream) {
  const ConstTensorView chunk = view_at(x, x_layout, "x");
  const std::optional<ConstTensorView> added = optional_view_at(residual, residual_layout, "residual");
  OpenMP openmp(openmp_threads);
  (self.*(last ? &Streamer::flush : &Streamer::push))(chunk, {pointer(y), self.output_desc(chunk, added, last)}, added,
                                                      {openmp_threads > 0 ? &openmp : nullptr, pointer(stream)});
}

}  // namespace

void bind_streamer(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Streamer>(module, "Streamer")
      .def("__init__", [](Streamer* self, nb::handle layer) { new (self) Streamer(layer_of(layer)); })
      .def("output", &output)
      .def("run", &run_chunk, Unlocked())
      .def("reset", &Streamer::reset);
}

}  // namespace tilefold::python
