// The choice of a CARAFE kernel, for the operators, the command line and the tests.
#pragma once

#include "plan/carafe.hpp"

namespace tilefold {

std::span<const CarafeAlgorithm> carafe_algorithms(DeviceKind kind);

Target carafe_target(Device device, const Context& context);

struct CarafeChoice {
  std::string algorithm;
  std::unique_ptr<const CarafeKernel> kernel;
};

/// The pinned algorithm's kernel or, if `pinned` is empty, the first on offer.
CarafeChoice choose_carafe(const CarafeProblem& problem, const std::string& pinned, const Context& context = {});

CarafeData addresses_of(const CarafeTensors& tensors);

}  // namespace tilefold
