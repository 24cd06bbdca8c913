// The functions of single elements that a graph knows. Each back end has one table of them.
#pragma once

#include <array>

#include "tilefold/options.hpp"

namespace tilefold::graph {

enum class Function {
  copy,   ///< the value, which is worth keeping apart from a larger tensor that it is cut from
  round,  ///< to the node's type; an integer type takes ties to even, saturates, and takes NaN for its lowest value
  activation,
  absolute,
  sqrt,
  rsqrt,
  exp,
  expm1,
  log1p,
  sin,
  cos,
  erf,
  nearest,  ///< integer, with ties to even
  add,
  subtract,
  multiply,
  divide,
  minimum,  ///< these two keep a NaN in either argument
  maximum,
  if_positive,  ///< the second argument where the first is over 0, else the third
};

inline constexpr std::array kFunctionNames{
    "copy", "round", "activation", "absolute", "sqrt",     "rsqrt",    "exp",    "expm1",   "log1p",   "sin",
    "cos",  "erf",   "nearest",    "add",      "subtract", "multiply", "divide", "minimum", "maximum", "if_positive"};

constexpr int arity(Function function) {
  return function < Function::add ? 1 : function < Function::if_positive ? 2 : 3;
}

/// The ends of an integer type, as far as float32 holds them.
constexpr float lowest_float(DType dtype) { return dtype == DType::int32 ? -0x1p31F : dtype == DType::int8 ? -128 : 0; }
constexpr float highest_float(DType dtype) { return dtype == DType::int32 ? 0x1p31F - 128 : lowest_float(dtype) + 255; }

/// Arguments broadcast as in NumPy.
struct Pointwise {
  Function function;
  Activation activation{};
};

}  // namespace tilefold::graph
