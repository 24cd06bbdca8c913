// CARAFE and its gradients by their definitions, in double: the oracle, and the algorithm for float64.
#pragma once

#include "plan/carafe.hpp"
#include "reference/check.hpp"

namespace tilefold::reference {

/// One element of the tensor that the pass writes. With a `period`, each input is a block of that many elements that
/// repeats.
double carafe_at(const CarafeProblem& problem, const CarafeData& data, const std::array<int64_t, 4>& index,
                 int64_t period = 0);

/// Samples of that tensor, as `sample_indices` draws them.
std::vector<Sample> draw_samples(const CarafeProblem& problem, const CarafeData& data, int64_t samples,
                                 int64_t period = 0);

CarafeAlgorithm carafe_algorithm();

}  // namespace tilefold::reference
