// CARAFE for tensors of fixed layouts, so that a call passes only addresses.
#include "tilefold/carafe.hpp"

#include "bindings.hpp"
#include "openmp.hpp"

namespace tilefold::python {
namespace {

TensorView dense_like(const TensorDesc& tensor, bool channels_last) {
  return {nullptr,
          {tensor.dtype, tensor.shape, channels_last ? MemoryFormat::channels_last : MemoryFormat::channels_first,
           tensor.device}};
}

TensorView at(Address address, const TensorDesc& desc) { return {pointer(address), desc}; }

class BoundCarafe {
 public:
  BoundCarafe(int64_t kernel_size, int64_t groups, int64_t scale_factor, bool logits, const std::string& algorithm,
              const Layout& x, bool x_last, const Layout& mask, bool mask_last, const std::optional<Layout>& dy,
              int openmp_threads)
      : options_{kernel_size, groups, scale_factor, logits, algorithm},
        x_(view_of(x, "x")),
        mask_(view_of(mask, "mask")),
        y_(dense_like(carafe_output_desc(x_, mask_, options_), x_last)),
        dx_(dense_like(x_, x_last)),
        dmask_(dense_like(mask_, mask_last)),
        dy_(dy ? view_of(*dy, "dy") : y_),
        openmp_(openmp_threads) {}

  /// The shapes and strides of y, dx and dmask.
  [[nodiscard]] std::vector<std::tuple<Integers, Integers>> outputs() const {
    std::vector<std::tuple<Integers, Integers>> all;
    for (const TensorDesc* t : {&y_, &dx_, &dmask_}) {
      all.emplace_back(Integers(t->shape.begin(), t->shape.end()), Integers(t->strides.begin(), t->strides.end()));
    }
    return all;
  }

  void forward(Address x, Address mask, Address y, Address stream) {
    carafe(at(x, x_), at(mask, mask_), at(y, y_), options_, context(stream));
  }

  void backward(Address x, Address mask, Address dy, std::optional<Address> dx, std::optional<Address> dmask,
                Address stream) {
    carafe_backward(at(x, x_), at(mask, mask_), at(dy, dy_), dx ? std::optional(at(*dx, dx_)) : std::nullopt,
                    dmask ? std::optional(at(*dmask, dmask_)) : std::nullopt, options_, context(stream));
  }

 private:
  Context context(Address stream) { return openmp_.context(pointer(stream)); }

  const CarafeOptions options_;
  const TensorDesc x_, mask_, y_, dx_, dmask_, dy_;
  OpenMP openmp_;
};

}  // namespace

void bind_carafe(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<BoundCarafe>(module, "Carafe")
      .def(nb::init<int64_t, int64_t, int64_t, bool, const std::string&, const Layout&, bool, const Layout&, bool,
                    const std::optional<Layout>&, int>())
      .def("outputs", &BoundCarafe::outputs)
      .def("forward", &BoundCarafe::forward, Unlocked())
      .def("backward", &BoundCarafe::backward, Unlocked());
}

}  // namespace tilefold::python
