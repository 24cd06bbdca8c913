#include "plan/json.hpp"

#include <algorithm>
#include <charconv>

#include "core/text.hpp"

namespace tilefold::json {
namespace {

constexpr int kDeepest = 16;

void append_utf8(uint32_t code, std::string& out) {
  const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>((trailing == 0 ? 0 : 0xff80 >> trailing) | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

}  // namespace

std::optional<std::string> Reader::string() {
  if (take_token('"')) return rest_of_string();
  skip();
  return std::nullopt;
}

std::optional<double> Reader::number() {
  if (is_at('{') || is_at('[') || is_at('"')) {
    skip();
    return std::nullopt;
  }
  if (take("true") || take("false") || take("null")) return std::nullopt;
  const std::string_view digits = text_.substr(at_, text_.find_first_not_of("0123456789+-.eE", at_) - at_);
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  expect(error == std::errc(), "a value");
  at_ += end - digits.data();
  return value;
}

bool Reader::members(const std::function<void(const std::string& key)>& read) {
  return container('{', '}', [&] {
    expect(take_token('"'), "a key in quotes");
    const std::string key = rest_of_string();
    expect(take_token(':'), "a colon");
    read(key);
  });
}

bool Reader::items(const std::function<void()>& read) { return container('[', ']', read); }

void Reader::skip() {
  if (is_at('{')) {
    members([this](const std::string&) { skip(); });
  } else if (is_at('[')) {
    items([this] { skip(); });
  } else if (is_at('"')) {
    string();
  } else {
    number();
  }
}

bool Reader::is_at(char first) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (at_ < text_.size() && is_space(text_[at_])) ++at_;
  return at_ < text_.size() && text_[at_] == first;
}

void Reader::finish() { expect(!is_at('\0') && at_ == text_.size(), "the end of the file"); }

void Reader::expect(bool ok, const char* what) const {
  if (ok) return;
  const std::string_view before = text_.substr(0, at_);
  fail(ErrorCode::invalid_argument, "line ", 1 + std::count(before.begin(), before.end(), '\n'),
       at_ < text_.size() ? " is not valid JSON" : " ends too soon", ": expected ", what);
}

bool Reader::take(std::string_view token) {
  const bool found = text_.substr(at_).starts_with(token);
  if (found) at_ += token.size();
  return found;
}

bool Reader::take_token(char token) {
  const bool found = is_at(token);
  if (found) ++at_;
  return found;
}

bool Reader::container(char open, char close, const std::function<void()>& read) {
  if (!take_token(open)) {
    skip();
    return false;
  }
  if (take_token(close)) return true;
  expect(++depth_ < kDeepest, "less nesting");
  do {
    read();
  } while (take_token(','));
  expect(take_token(close), "a comma or a closing bracket");
  --depth_;
  return true;
}

std::string Reader::rest_of_string() {
  constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
  std::string out;
  for (;;) {
    expect(at_ < text_.size() && static_cast<unsigned char>(text_[at_]) >= ' ', "a closing quote");
    const char next = text_[at_++];
    if (next == '"') return out;
    if (next != '\\') {
      out += next;
    } else if (take("u")) {
      append_utf8(code_point(), out);
    } else {
      expect(at_ < text_.size() && kEscapes.find(text_[at_]) != std::string_view::npos, "an escape");
      out += kMeanings[kEscapes.find(text_[at_++])];
    }
  }
}

uint32_t Reader::code_unit() {
  const std::string_view digits = text_.substr(at_, 4);
  uint32_t unit = 0;
  expect(std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr - digits.data() == 4,
         "four hexadecimal digits");
  at_ += 4;
  return unit;
}

uint32_t Reader::code_point() {
  const uint32_t high = code_unit();
  if (high >> 11 != 0x1b) return high;
  const uint32_t low = take("\\u") ? code_unit() : 0;
  expect(high >> 10 == 0x36 && low >> 10 == 0x37, "a surrogate pair");
  return 0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff);
}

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
