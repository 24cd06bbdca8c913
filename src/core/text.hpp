// The names of the public enumerations, and the building of messages from them.
#pragma once

#include <locale>
#include <ostream>
#include <sstream>
#include <string>
#include <string_view>

#include "tilefold/error.hpp"
#include "tilefold/options.hpp"

namespace tilefold {

std::ostream& operator<<(std::ostream& out, const Dims& dims);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Operator op);
std::ostream& operator<<(std::ostream& out, Precision precision);
std::ostream& operator<<(std::ostream& out, ActivationKind kind);

/// Only the letters of ASCII change, whatever the locale.
std::string lower_case(std::string_view text);

/// These throw an error that names `argument` and lists the valid names.
ActivationKind parse_activation(std::string_view name, std::string_view argument);
Precision parse_precision(std::string_view name, std::string_view argument);

/// The parts, written one after the other. The host program's locale has no say: kernel sources are built with this.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, cat(parts...));
}

/// Throws `invalid_argument` unless `ok`.
template <class... Parts>
void require(bool ok, const Parts&... parts) {
  if (!ok) fail(ErrorCode::invalid_argument, parts...);
}

}  // namespace tilefold
