// Group norm for tensors of one shape, which tilefold.torch has checked. An address of 0 stands for no tensor.
#include "cuda/norm/norm.hpp"

#include "bindings.hpp"

namespace tilefold::python {
namespace {

void make_norm(cuda::Norm* self, const Layout& x_layout, const Layout& y, const OptionalLayout& parameter,
               int64_t groups, float eps) {
  const TensorView x = view_of(x_layout, "x");
  const int64_t batch = x.shape[0], channels = x.shape[1];
  new (self) cuda::Norm({x.device.index, batch, x.elements() / batch / channels, channels, groups, eps, x.dtype,
                         view_of(y, "y").dtype, view_of(parameter.value_or(y), "weight").dtype},
                        cuda::device_info(x.device.index).target);
}

void run(const cuda::Norm& self, Address x, Address dy, Address result, Address statistics, Address weight,
         Address bias, Address dweight, Address dbias, Address workspace, Address stream) {
  self.run({pointer(x), pointer(dy), pointer(result), static_cast<float*>(pointer(statistics)), pointer(weight),
            pointer(bias), pointer(dweight), pointer(dbias)},
           pointer(workspace), {.stream = pointer(stream)});
}

}  // namespace

void bind_norm(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<cuda::Norm>(module, "Norm")
      .def("__init__", &make_norm)
      .def_ro_static("most_planes", &cuda::Norm::kMostPlanes)
      .def("workspace_bytes", &cuda::Norm::workspace_bytes)
      .def("compile", &cuda::Norm::compile, Unlocked())
      .def("run", &run, Unlocked());
}

}  // namespace tilefold::python
