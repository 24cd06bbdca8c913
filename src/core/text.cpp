#include "core/text.hpp"

#include <array>

namespace tilefold {
namespace {

constexpr std::array kDTypes{"float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32"};
constexpr std::array kOperators{"conv", "conv_transpose"};
constexpr std::array kPrecisions{"automatic", "fp32", "tf32", "mixed", "fp16", "bf16", "fp64", "int8", "fp8"};
constexpr std::array kActivations{"none",    "relu", "relu6", "clamp", "leaky_relu",
                                  "sigmoid", "tanh", "silu",  "gelu",  "hardswish"};

template <class Enum, size_t N>
std::ostream& print(std::ostream& out, const std::array<const char*, N>& names, Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < N ? out << names[index] : out << static_cast<int>(value);
}

// The first name is the default's, which users ask for by giving none.
template <class Enum, size_t N>
Enum parse(const std::array<const char*, N>& names, std::string_view name, std::string_view argument) {
  std::string valid;
  for (size_t i = 1; i < N; ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
    valid.append(i > 1 ? ", " : "").append(names[i]);
  }
  fail(ErrorCode::invalid_argument, argument, " is \"", name, "\", but must be one of ", valid);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '(';
  for (int i = 0; i < dims.size(); ++i) out << (i > 0 ? ", " : "") << dims[i];
  return out << ')';
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.kind == DeviceKind::cpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return print(out, kDTypes, dtype); }
std::ostream& operator<<(std::ostream& out, Operator op) { return print(out, kOperators, op); }
std::ostream& operator<<(std::ostream& out, Precision precision) { return print(out, kPrecisions, precision); }
std::ostream& operator<<(std::ostream& out, ActivationKind kind) { return print(out, kActivations, kind); }

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

ActivationKind parse_activation(std::string_view name, std::string_view argument) {
  return parse<ActivationKind>(kActivations, name, argument);
}

Precision parse_precision(std::string_view name, std::string_view argument) {
  return parse<Precision>(kPrecisions, name, argument);
}

}  // namespace tilefold
