#include "core/json.hpp"

#include <algorithm>
#include <charconv>

#include "core/text.hpp"

namespace tilefold::json {
namespace {

constexpr int kDeepest = 16;

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { take("\xef\xbb\xbf"); }

  Value document() {
    Value result = value(0);
    skip_space();
    expect(at_ == text_.size(), "the end of the file");
    return result;
  }

 private:
  void expect(bool ok, const char* what) const {
    if (ok) return;
    const std::string_view before = text_.substr(0, at_);
    fail(ErrorCode::invalid_argument, "line ", 1 + std::count(before.begin(), before.end(), '\n'),
         at_ < text_.size() ? " is not valid JSON" : " ends too soon", ": expected ", what);
  }

  bool take(std::string_view token) {
    const bool found = text_.substr(at_).starts_with(token);
    if (found) at_ += token.size();
    return found;
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take_token(std::string_view token) {
    skip_space();
    return take(token);
  }

  Value value(int depth) {
    expect(depth < kDeepest, "less nesting");
    if (take_token("{")) return container(Value::Kind::object, depth);
    if (take("[")) return container(Value::Kind::array, depth);
    Value result;
    if (take("\"")) {
      result.kind = Value::Kind::string;
      result.text = rest_of_string();
      return result;
    }
    for (const char* literal : {"true", "false", "null"}) {
      if (!take(literal)) continue;
      result.text = literal;
      return result;
    }
    const std::string_view digits = text_.substr(at_, text_.find_first_not_of("0123456789+-.eE", at_) - at_);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), result.number);
    expect(error == std::errc(), "a value");
    at_ += end - digits.data();
    result.kind = Value::Kind::number;
    return result;
  }

  Value container(Value::Kind kind, int depth) {
    const bool object = kind == Value::Kind::object;
    Value result;
    result.kind = kind;
    if (take_token(object ? "}" : "]")) return result;
    do {
      std::string key;
      if (object) {
        expect(take_token("\""), "a key in quotes");
        key = rest_of_string();
        expect(take_token(":"), "a colon");
      }
      result.items.emplace_back(value(depth + 1)).key = key;
    } while (take_token(","));
    expect(take(object ? "}" : "]"), "a comma or a closing bracket");
    return result;
  }

  std::string rest_of_string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string out;
    while (!take("\"")) {
      expect(at_ < text_.size() && static_cast<unsigned char>(text_[at_]) >= ' ', "a closing quote");
      if (take("\\u")) {
        append_utf8(code_point(), out);
      } else if (take("\\")) {
        expect(at_ < text_.size() && kEscapes.find(text_[at_]) != std::string_view::npos, "an escape");
        out += kMeanings[kEscapes.find(text_[at_++])];
      } else {
        out += text_[at_++];
      }
    }
    return out;
  }

  uint32_t code_unit() {
    const std::string_view digits = text_.substr(at_, 4);
    uint32_t unit = 0;
    expect(std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr - digits.data() == 4,
           "four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  uint32_t code_point() {
    const uint32_t high = code_unit();
    if (high >> 11 != 0x1b) return high;
    const uint32_t low = take("\\u") ? code_unit() : 0;
    expect(high >> 10 == 0x36 && low >> 10 == 0x37, "a surrogate pair");
    return 0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff);
  }

  static void append_utf8(uint32_t code, std::string& out) {
    const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    out += static_cast<char>((trailing == 0 ? 0 : 0xff80 >> trailing) | code >> 6 * trailing);
    for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

const Value* Value::find(std::string_view name) const {
  const auto found = std::find_if(items.begin(), items.end(), [&](const Value& item) { return item.key == name; });
  return found != items.end() ? &*found : nullptr;
}

Value parse(std::string_view text) { return Parser(text).document(); }

std::string quote(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out = "\"";
  for (const unsigned char c : text) {
    if (c == '"' || c == '\\') out += '\\';
    if (c < ' ') {
      out.append("\\u00").append({kDigits[c / 16], kDigits[c % 16]});
    } else {
      out += static_cast<char>(c);
    }
  }
  return out + '"';
}

}  // namespace tilefold::json
