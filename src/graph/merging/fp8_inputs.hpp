// A convolution in fp8 would first round its input, in a pass of its own. Where a pass has made that input for it
// alone, that pass can store it rounded: see `Problem::x_in_fp8`.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

struct Fp8Input {
  size_t pass, store, conv;
};

std::vector<Fp8Input> find_fp8_inputs(const Schedule& schedule);
void take_fp8_input(Schedule& schedule, const Fp8Input& input);

}  // namespace tilefold::graph
