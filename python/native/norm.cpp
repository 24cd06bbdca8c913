// Group norm for tensors of one shape, which tilefold.torch has checked. An address of 0 stands for no tensor.
#include "bindings.hpp"
#include "dispatch/tuning.hpp"

namespace tilefold::python {
namespace {

class BoundNorm {
 public:
  BoundNorm(const Layout& x, const Layout& y, const OptionalLayout& parameter, int64_t groups, float eps) {
    NormProblem problem = make_norm_problem(view_of(x, "x"), view_of(y, "y").dtype,
                                            view_of(parameter.value_or(y), "weight").dtype, groups, eps);
    for (auto& pass : passes_) {
      pass = choice_for<NormKernel>({problem, target_for(problem.device)});
      problem.backward = true;
    }
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return std::max(passes_[0]->info.workspace_bytes, passes_[1]->info.workspace_bytes);
  }

  void compile(bool backward) const { kernel(backward).compile(); }

  /// The pass is backward if `dy` is given.
  void run(Address x, Address dy, Address result, Address statistics, Address weight, Address bias, Address dweight,
           Address dbias, Address workspace, Address stream) const {
    kernel(dy != 0).run({{pointer(x), pointer(dy), pointer(result), static_cast<float*>(pointer(statistics)),
                          pointer(weight), pointer(bias), pointer(dweight), pointer(dbias)},
                         pointer(workspace),
                         {.stream = pointer(stream)}});
  }

 private:
  [[nodiscard]] const NormKernel& kernel(bool backward) const { return *passes_[backward ? 1 : 0]->kernel; }

  std::array<std::shared_ptr<const CandidateOf<NormKernel>>, 2> passes_;
};

}  // namespace

void bind_norm(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<BoundNorm>(module, "Norm")
      .def(nb::init<const Layout&, const Layout&, const OptionalLayout&, int64_t, float>())
      .def_ro_static("most_planes", &NormProblem::kMostPlanes)
      .def("workspace_bytes", &BoundNorm::workspace_bytes)
      .def("compile", &BoundNorm::compile, Unlocked())
      .def("run", &BoundNorm::run, Unlocked());
}

}  // namespace tilefold::python
