// What the operators see of the CPU back end.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold::cpu {

/// Ends with the reference.
AlgorithmList algorithms();

/// The pool that serves calls which bring no executor.
Executor& default_executor();

}  // namespace tilefold::cpu
