// Seeded CARAFE cases in guarded memory, held against the reference.
#pragma once

#include <gtest/gtest.h>

#include "plan/carafe.hpp"

namespace tilefold::testing {

inline constexpr std::array kCarafePasses{CarafePass::forward, CarafePass::input_gradient, CarafePass::mask_gradient};

enum class CarafeLayout { first, last, sliced_last, stepped_and_flipped };

struct CarafeCase {
  DType dtype = DType::float32;
  Dims x;
  CarafeOptions options;
  std::array<CarafeLayout, 4> layouts{};  ///< of x, the mask, y and dmask
  bool non_finite = false;                ///< a few infinities and NaNs among the inputs
  uint64_t seed = 0;
};
std::ostream& operator<<(std::ostream& out, const CarafeCase& c);

CarafeCase random_carafe_case(uint64_t seed, const std::vector<DType>& dtypes);

CarafeTensors describe(const CarafeCase& c, Device device);

using CarafePlanner = std::function<CarafeOffer(const CarafeProblem&)>;

/// Runs the kernel on each executor in turn. The results must be right, and the same to the bit.
::testing::AssertionResult carafe_passes(const CarafeCase& c, CarafePass pass, Device device, const CarafePlanner& plan,
                                         const std::vector<Executor*>& executors = {nullptr, nullptr});

/// Equal terms all round the same way, so one running sum would be off by up to 35 times the bound.
void check_long_carafe_sums(Device device);

}  // namespace tilefold::testing
