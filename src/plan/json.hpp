// As much of JSON (RFC 8259) as the tuning file needs, since the library depends on the standard library alone.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace tilefold::json {

/// Goes through a document once and builds no tree, so it needs no more memory than what its caller keeps.
///
/// Each of the five calls that read passes over the next value, whatever that is, and gives nothing or false if it is
/// of another kind. Text that is not JSON throws an `invalid_argument` error that gives the line.
class Reader {
 public:
  explicit Reader(std::string_view text) : text_(text) { take("\xef\xbb\xbf"); }

  std::optional<std::string> string();
  std::optional<double> number();
  /// `read` must read one value each time.
  bool members(const std::function<void(const std::string& key)>& read);
  bool items(const std::function<void()>& read);
  void skip();

  /// Whether the next value begins with this character.
  bool is_at(char first);
  /// Throws if there is more.
  void finish();

 private:
  void expect(bool ok, const char* what) const;
  bool take(std::string_view token);
  bool take_token(char token);
  bool container(char open, char close, const std::function<void()>& read);
  std::string rest_of_string();
  uint32_t code_unit();
  uint32_t code_point();

  std::string_view text_;
  size_t at_ = 0;
  int depth_ = 0;
};

/// The text as a JSON string.
std::string quote(std::string_view text);

}  // namespace tilefold::json
