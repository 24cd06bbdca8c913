// As much of JSON (RFC 8259) as the tuning file needs, since the library depends on the standard library alone.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tilefold::json {

struct Value {
  enum class Kind { literal, number, string, array, object };

  /// An object's member, or null.
  [[nodiscard]] const Value* find(std::string_view name) const;

  Kind kind = Kind::literal;
  double number = 0;
  std::string text;          ///< of a string, or "true", "false" or "null"
  std::vector<Value> items;  ///< of an array or an object
  std::string key;           ///< if this is an object's member
};

/// Throws an `invalid_argument` error that gives the line.
Value parse(std::string_view text);

/// The text as a JSON string.
std::string quote(std::string_view text);

}  // namespace tilefold::json
