// CARAFE and its gradients, on the tensors of any framework.
#include "tilefold/carafe.hpp"

#include "openmp.hpp"
#include "plans.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

// The kernel's size, the groups, the scale factor, whether the mask is logits, and the algorithm.
using GivenOptions = std::tuple<int64_t, int64_t, int64_t, bool, std::string>;

struct CarafeOutputs {
  Output y, dx, dmask;
};

class CarafeCall {
 public:
  /// `is_last` says from a tensor's shape and strides whether what follows it is channels-last.
  CarafeCall(const GivenOptions& given, nb::handle framework, nb::handle is_last, nb::handle x, nb::handle mask)
      : options_(std::apply([](const auto&... each) { return CarafeOptions{each...}; }, given)),
        framework_(framework),
        like_(x),
        x_(framework_.read(x, "x")),
        mask_(framework_.read(mask, "mask")),
        openmp_(framework_.openmp_threads(x_.device)) {
    Key key;
    for (const int64_t each : {options_.kernel_size, options_.groups, options_.scale_factor}) key.add(each);
    key.add(int64_t{options_.logits} * 2 + int64_t{framework_.is_pytorch()});
    key.add(x_), key.add(mask_);
    outputs_ = Plans<CarafeOutputs>::find(key, [&] {
      preload_compiler(x_.device);
      const auto dense = [&](const TensorDesc& tensor, const TensorDesc& leader) {
        const bool last = nb::cast<bool>(is_last(tuple_of(leader.shape), tuple_of(leader.strides)));
        return Output({tensor.dtype, tensor.shape, format_of(last), tensor.device}, framework_.is_pytorch());
      };
      return std::make_shared<CarafeOutputs>(
          CarafeOutputs{dense(carafe_output_desc(x_, mask_, options_), x_), dense(x_, x_), dense(mask_, mask_)});
    });
  }

  nb::object forward() {
    const auto [y, address] = framework_.make(outputs_->y, like_);
    const Context context = openmp_.context(framework_.stream(x_.device));
    {
      const nb::gil_scoped_release unlocked;
      carafe(x_, mask_, {address, outputs_->y.desc}, options_, context);
    }
    return y;
  }

  nb::tuple backward(nb::handle given_dy, bool of_x, bool of_mask) {
    const ConstTensorView dy = framework_.read(given_dy, "dy");
    const auto [dx, dx_view] = framework_.make_optional(of_x ? &outputs_->dx : nullptr, like_);
    const auto [dmask, dmask_view] = framework_.make_optional(of_mask ? &outputs_->dmask : nullptr, like_);
    const Context context = openmp_.context(framework_.stream(x_.device));
    {
      const nb::gil_scoped_release unlocked;
      carafe_backward(x_, mask_, dy, dx_view, dmask_view, options_, context);
    }
    return nb::make_tuple(dx, dmask);
  }

 private:
  const CarafeOptions options_;
  Framework framework_;
  const nb::handle like_;
  const ConstTensorView x_, mask_;
  OpenMP openmp_;
  std::shared_ptr<CarafeOutputs> outputs_;
};

}  // namespace

void bind_carafe(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def(
      "carafe",
      [](const GivenOptions& options, nb::handle framework, nb::handle is_last, nb::handle x, nb::handle mask) {
        return CarafeCall(options, framework, is_last, x, mask).forward();
      },
      nb::arg(), nb::arg(), nb::arg(), any, any);
  module.def(
      "carafe_backward",
      [](const GivenOptions& options, nb::handle framework, nb::handle is_last, nb::handle x, nb::handle mask,
         nb::handle dy, bool of_x,
         bool of_mask) { return CarafeCall(options, framework, is_last, x, mask).backward(dy, of_x, of_mask); },
      nb::arg(), nb::arg(), nb::arg(), any, any, any, nb::arg(), nb::arg());
}

}  // namespace tilefold::python
