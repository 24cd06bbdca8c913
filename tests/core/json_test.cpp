#include "core/json.hpp"

#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

TEST(Json, ReadsEveryKindOfValue) {
  const json::Value value = json::parse("\xef\xbb\xbf {\"a\" : [ -1.5e-3, true, {} ],\r\n\"b\": \"x\"}\n");
  ASSERT_EQ(value.find("a")->items.size(), 3U);
  EXPECT_EQ(value.find("a")->items[0].number, -1.5e-3);
  EXPECT_EQ(value.find("a")->items[1].text, "true");
  EXPECT_EQ(value.find("b")->text, "x");
  EXPECT_EQ(value.find("c"), nullptr);
}

TEST(Json, ReadsEscapesAsUtf8) {
  EXPECT_EQ(json::parse(R"("\"\\\/\n\u0041\u00ae\u2122\ud83d\ude00")").text,
            "\"\\/\nA\xc2\xae\xe2\x84\xa2\xf0\x9f\x98\x80");
}

TEST(Json, QuotedTextComesBackAsItWas) {
  std::string text;
  for (int c = 0; c < 256; ++c) text += static_cast<char>(c);
  EXPECT_EQ(json::parse(json::quote(text)).text, text);
}

TEST(Json, RefusesWhatIsNotJsonAndGivesTheLine) {
  for (const char* text : {"[1,]", "{1:2}", "[1 2]", "{} {}", "nan", "1e999", R"("\x")", R"("\u12")", R"("\ud800")"}) {
    EXPECT_TRUE(refuses([&] { json::parse(std::string("\n") + text); }, "line 2")) << text;
  }
  EXPECT_TRUE(refuses([] { json::parse(std::string(100000, '[')); }, "less nesting"));
  const std::string whole = R"({"a": [1, "b\u0041\n", null]})";
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_TRUE(refuses([&] { json::parse(whole.substr(0, length)); }, "line 1")) << length;
  }
}

}  // namespace
}  // namespace tilefold::testing
