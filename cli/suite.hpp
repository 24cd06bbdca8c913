// Suites: one layer to a line, as JSON. docs/cli.md has the format.
#pragma once

#include <istream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tilefold/carafe.hpp"
#include "tilefold/options.hpp"

namespace tilefold::cli {

/// A suite past one of these is refused before any of it is parsed.
constexpr size_t kLargestSuiteBytes = size_t{64} << 20, kMostSuiteLines = 100'000, kLongestLineBytes = size_t{1} << 20;

enum class Family { convolution, carafe, group_norm };

/// A norm's `input_gradient` gives those of its parameters too.
enum class Pass { forward, input_gradient, weight_gradient, mask_gradient };
std::ostream& operator<<(std::ostream& out, Pass pass);

struct SuiteLayer {
  std::string name;
  Family family = Family::convolution;
  Pass pass = Pass::forward;
  std::optional<DType> dtype;
  Dims x;

  Operator op = Operator::conv;
  Dims w;
  ConvOptions options;  ///< with ReLU, unless the line names an activation
  bool names_activation = false;
  bool residual = false;

  CarafeOptions carafe;
  int64_t norm_groups = 1;

  /// As its line has it.
  [[nodiscard]] std::string op_name() const;
};

using Suite = std::vector<SuiteLayer>;

/// Reads a file, or standard input for "-". Throws an error that names the first bad line.
Suite read_suite(const std::string& path);
/// The same from a stream, which errors call `source`.
Suite read_suite(std::istream& in, const std::string& source);

/// Layers of real decoders, at a size that any machine runs in a moment.
Suite builtin_suite();

/// One layer from the keys of a suite's line, with values as typed after a flag: "conv", "2" or "1,64,32,32".
SuiteLayer layer_from_flags(const std::map<std::string, std::string>& flags);

/// Takes both "fp16" and "float16".
DType parse_dtype(const std::string& name);

Pass parse_pass(const std::string& name);

}  // namespace tilefold::cli
