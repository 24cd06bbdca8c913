// The text of a graph's values, for passes and tails. What varies with the lane is an array of N, and EACH loops over
// e.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "graph/pass.hpp"

namespace tilefold::cuda {

/// As an expression: "v3", or "v3[e]".
std::string name_of(char letter, int id, unsigned varies);

std::string definition_of(const char* type, char letter, int id, unsigned varies, const std::string& expression);

/// Defines a value that is a constant or a function of others. `number` gives the text for a number, which is an
/// argument of the kernel, so that another needs no new code.
std::string formula_of(std::span<const graph::Value> values, int id, const std::function<std::string(float)>& number);

}  // namespace tilefold::cuda
