#include "plan/json.hpp"

#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

void pass_over(const std::string& text) {
  json::Reader reader(text);
  reader.skip();
  reader.finish();
}

TEST(Json, ReadsEveryKindOfValue) {
  json::Reader reader("\xef\xbb\xbf {\"a\" : [ -1.5e-3, true, {\"c\": [2]}, \"3\" ],\r\n\"b\": \"x\"}\n");
  std::vector<std::optional<double>> numbers;
  std::optional<std::string> text;
  EXPECT_TRUE(reader.members([&](const std::string& key) {
    if (key == "a") {
      EXPECT_TRUE(reader.items([&] { numbers.push_back(reader.number()); }));
    } else {
      text = reader.string();
    }
  }));
  reader.finish();
  EXPECT_EQ(numbers, (std::vector<std::optional<double>>{-1.5e-3, {}, {}, {}}));
  EXPECT_EQ(text, "x");
}

TEST(Json, ReadsEscapesAsUtf8) {
  EXPECT_EQ(json::Reader(R"("\"\\\/\n\u0041\u00ae\u2122\ud83d\ude00")").string(),
            "\"\\/\nA\xc2\xae\xe2\x84\xa2\xf0\x9f\x98\x80");
}

TEST(Json, QuotedTextComesBackAsItWas) {
  std::string text;
  for (int c = 0; c < 256; ++c) text += static_cast<char>(c);
  EXPECT_EQ(json::Reader(json::quote(text)).string(), text);
}

TEST(Json, RefusesWhatIsNotJsonAndGivesTheLine) {
  for (const char* text : {"[1,]", "{1:2}", "[1 2]", "{} {}", "nan", "1e999", R"("\x")", R"("\u12")", R"("\ud800")"}) {
    EXPECT_TRUE(refuses([&] { pass_over(std::string("\n") + text); }, "line 2")) << text;
  }
  EXPECT_TRUE(refuses([] { pass_over(std::string(100000, '[')); }, "less nesting"));
  const std::string whole = R"({"a": [1, "b\u0041\n", null]})";
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_TRUE(refuses([&] { pass_over(whole.substr(0, length)); }, "line 1")) << length;
  }
}

}  // namespace
}  // namespace tilefold::testing
