#include "cuda/backend.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms() { return {}; }

}  // namespace tilefold::cuda
