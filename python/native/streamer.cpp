// Streamed layers, on the tensors of any framework. Their state is the library's.
#include "tilefold/streamer.hpp"

#include "openmp.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

// A chunk that `is_spent` only gives its batch size and type.
nb::object advance(Streamer& self, nb::handle lender, nb::handle x, bool is_spent, nb::handle residual, bool last) {
  Framework framework(lender);
  ConstTensorView chunk = framework.read(x, "x");
  if (is_spent) chunk.shape[2] = 0;
  const std::optional<ConstTensorView> added = framework.read_optional(residual, "residual");
  preload_compiler(chunk.device);
  const Output output(self.output_desc(chunk, added, last), framework.is_pytorch());
  const auto [y, address] = framework.make(output, x);
  OpenMP openmp(framework.openmp_threads(chunk.device));
  const Context context = openmp.context(framework.stream(chunk.device));
  {
    const nb::gil_scoped_release unlocked;
    (self.*(last ? &Streamer::flush : &Streamer::push))(chunk, {address, output.desc}, added, context);
  }
  return y;
}

}  // namespace

void bind_streamer(nb::module_& module) {
  nb::class_<Streamer>(module, "Streamer")
      .def("__init__", [](Streamer* self, nb::handle layer) { new (self) Streamer(layer_of(layer)); })
      .def("advance", &advance, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("reset", &Streamer::reset);
}

}  // namespace tilefold::python
