#include "core/norm/problem.hpp"

#include <algorithm>

#include "core/quantization.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold {

// Forward, 3 for the two sums and 3 for the result. Backward, 4 and 5.
double NormProblem::flops() const { return static_cast<double>(elements()) * (backward ? 9 : 6); }

double NormProblem::least_bytes() const {
  return static_cast<double>(elements() * (element_bytes(x_dtype) * (backward ? 2 : 1) + element_bytes(y_dtype)));
}

NormProblem make_norm_problem(const TensorDesc& x, DType y_dtype, DType parameter_dtype, int64_t groups, float eps) {
  check_desc(x, "x");
  for (const auto& [name, dtype] : {std::pair{"x", x.dtype}, {"y", y_dtype}, {"weight", parameter_dtype}}) {
    if (is_integer(dtype)) fail(ErrorCode::invalid_type, name, " is ", dtype, ", but a norm's must be floating-point");
  }
  require(x.shape.size() >= 3 && std::ranges::count(x.shape, 0) == 0, "x has shape ", x.shape,
          ", but a norm takes (N, C, spatial...) with no extent of 0");
  const int64_t batch = x.shape[0], channels = x.shape[1];
  require(groups >= 1 && channels % groups == 0, "groups is ", groups, ", but must be at least 1 and divide the ",
          channels, " channels of x");
  require(batch * channels <= NormProblem::kMostPlanes, "x has ", batch * channels,
          " channels over its batch, but a norm takes at most ", NormProblem::kMostPlanes);
  return {.device = x.device,
          .batch = batch,
          .pixels = x.elements() / batch / channels,
          .channels = channels,
          .groups = groups,
          .eps = eps,
          .x_dtype = x.dtype,
          .y_dtype = y_dtype,
          .parameter_dtype = parameter_dtype};
}

}  // namespace tilefold
