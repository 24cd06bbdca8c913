// The C API of CARAFE.
#include "tilefold/carafe.hpp"

#include "c/bridge.hpp"

using namespace tilefold;
using namespace tilefold::c;

namespace {

CarafeOptions carafe_options(const tilefold_carafe_options* given) {
  const tilefold_carafe_options o = read(given, "options");
  CarafeOptions options{.logits = o.logits != 0};
  if (o.kernel_size != 0) options.kernel_size = o.kernel_size;
  if (o.groups != 0) options.groups = o.groups;
  if (o.scale_factor != 0) options.scale_factor = o.scale_factor;
  if (o.algorithm != nullptr) options.algorithm = o.algorithm;
  return options;
}

}  // namespace

tilefold_status tilefold_carafe_output_desc(const tilefold_tensor* x, const tilefold_tensor* mask,
                                            const tilefold_carafe_options* options, tilefold_tensor* y) {
  return guarded(
      [&] { write_desc(carafe_output_desc(view_of(x, "x"), view_of(mask, "mask"), carafe_options(options)), y, "y"); });
}

tilefold_status tilefold_carafe(const tilefold_tensor* x, const tilefold_tensor* mask, const tilefold_tensor* y,
                                const tilefold_carafe_options* options, const tilefold_context* context) {
  return guarded([&] {
    carafe(view_of(x, "x"), view_of(mask, "mask"), view_of(y, "y"), carafe_options(options), CallerContext(context));
  });
}

tilefold_status tilefold_carafe_backward(const tilefold_tensor* x, const tilefold_tensor* mask,
                                         const tilefold_tensor* dy, const tilefold_tensor* dx,
                                         const tilefold_tensor* dmask, const tilefold_carafe_options* options,
                                         const tilefold_context* context) {
  return guarded([&] {
    carafe_backward(view_of(x, "x"), view_of(mask, "mask"), view_of(dy, "dy"), optional_view(dx, "dx"),
                    optional_view(dmask, "dmask"), carafe_options(options), CallerContext(context));
  });
}
