// One validated pass of CARAFE, as plain numbers.
#pragma once

#include <array>
#include <ostream>

#include "tilefold/carafe.hpp"

namespace tilefold {

enum class CarafePass { forward, input_gradient, mask_gradient };
std::ostream& operator<<(std::ostream& out, CarafePass pass);

/// The tensors of a pass. A gradient stands in the place of its tensor, so the input gradient reads `y` and writes `x`.
/// Only the mask gradient has a `dmask`.
struct CarafeTensors {
  ConstTensorView x{}, mask{}, y{}, dmask{};

  [[nodiscard]] const ConstTensorView& written(CarafePass pass) const {
    return pass == CarafePass::forward ? y : pass == CarafePass::input_gradient ? x : dmask;
  }
};

/// Strides in elements, which are 0 along an extent of 1.
struct CarafeOperand {
  int64_t n = 0, c = 0, y = 0, x = 0;
  int alignment = 0;  ///< of the address, in bytes

  [[nodiscard]] int64_t offset(int64_t image, int64_t channel, int64_t row, int64_t column) const {
    return image * n + channel * c + row * y + column * x;
  }
  [[nodiscard]] bool channels_are_inner() const;
  bool operator==(const CarafeOperand&) const = default;
};

struct CarafeProblem {
  CarafePass pass = CarafePass::forward;
  DType dtype = DType::float32;
  Device device;
  int64_t batch = 0, groups = 1, channels = 0;  ///< `channels` of one group
  int64_t height = 0, width = 0;                ///< of x
  int64_t kernel = 1, scale = 1;
  bool logits = false;
  size_t scratchpad_bytes = 0;
  CarafeOperand x, mask, y, dmask;

  [[nodiscard]] int64_t taps() const { return kernel * kernel; }
  [[nodiscard]] int64_t radius() const { return kernel / 2; }
  [[nodiscard]] double flops() const;
  /// The bytes of x, the mask and y: what any one pass must move.
  [[nodiscard]] double least_bytes() const;
  /// Where output pixel (p, q) has its weight or logit for a tap, in `mask` or `dmask`.
  [[nodiscard]] int64_t tap_offset(const CarafeOperand& of, int64_t n, int64_t group, int64_t tap, int64_t p,
                                   int64_t q) const {
    const int64_t channel = group * taps() + tap;
    if (!logits) return of.offset(n, channel, p, q);
    return of.offset(n, (channel * scale + p % scale) * scale + q % scale, p / scale, q / scale);
  }
  bool operator==(const CarafeProblem&) const = default;
};

/// Checks x and the options, and fills in all but the pass and the operands.
CarafeProblem carafe_geometry(const TensorDesc& x, const CarafeOptions& options);
Dims carafe_mask_shape(const CarafeProblem& problem);
Dims carafe_output_shape(const CarafeProblem& problem);

/// Checks everything but the addresses, which count only for their alignment.
CarafeProblem make_carafe_problem(CarafePass pass, const CarafeTensors& tensors, const CarafeOptions& options);

}  // namespace tilefold
