#include <gtest/gtest.h>

#include <string>

#include "gradcoord/access/gate.h"
#include "gradcoord/credentials/token_file.h"

namespace gradcoord {
namespace {

auto Parse(const std::string& text) { return credentials::ParseTokens({"the file", text}); }

TEST(TokenFile, OneTokenWithAnyLineEndsSpacesOrCommentsIsForEveryJob) {
  for (const char* text : {"s3cret", "s3cret\n", "s3cret\r\n", "s3cret\r", "\n\n \ts3cret \t\n\n",
                           "# ours\r#old\rs3cret  # the \"new\" one\r"}) {
    const auto tokens = Parse(text);
    ASSERT_TRUE(tokens.ok()) << text << tokens.status();
    ASSERT_EQ(tokens->size(), 1) << text;
    EXPECT_EQ((*tokens)[0].token, "s3cret");
    EXPECT_TRUE((*tokens)[0].Allows("any job"));
  }
}

TEST(TokenFile, NamesMatchWholeAndPrefixesMatchTheStart) {
  const auto tokens = Parse(R"(t "run 1"  "équipe/"* "a\"#\\b" "x*y" # "not this")");
  ASSERT_TRUE(tokens.ok()) << tokens.status();
  const credentials::ScopedToken& token = (*tokens)[0];
  for (const char* job : {"run 1", "équipe/", "équipe/a b", "a\"#\\b", "x*y"}) {
    EXPECT_TRUE(token.Allows(job)) << job;
  }
  for (const char* job : {"", "run", "run 10", "Run 1", " run 1", "équipe", "xay", "not this"}) {
    EXPECT_FALSE(token.Allows(job)) << job;
  }
}

TEST(TokenFile, BadLineIsNamedByItsNumberAndNeverQuoted) {
  const std::pair<std::string, const char*> cases[] = {
      {"s3cret s3cret2", "double quotes"},
      {"\"s3cret\"", "no quotes"},
      {"s3cret\"job\"", "no quotes"},
      {"s3cret \"s3cret", "no closing quote"},
      {"s3cret \"a\\", "backslash"},
      {"s3cret \"a\\n\"", "backslash"},
      {"s3cret \"a\",\"b\"", "only spaces"},
      {"s3cret \"\"", "1 to 256 bytes"},
      {"s3cret \"\xff\"", "UTF-8"},
      {"s3cret \"" + std::string(257, 'a') + "\"", "1 to 256 bytes"},
      {"s3cret \"team/*\"", "after the closing quote"},
      {"s3creté", "printable ASCII"},
      {"s3cret" + std::string(4096, 'a'), "the limit is 4096"},
      {"first \"job\"", "on line 1 too"},
  };
  for (const auto& [line, fact] : cases) {
    const std::string message{Parse("first\r\n\r\n" + line + "\r\n").status().message()};
    EXPECT_TRUE(message.starts_with("the file is wrong on line 3: ")) << line << message;
    EXPECT_NE(message.find(fact), std::string::npos) << message;
    EXPECT_EQ(message.find("s3cret"), std::string::npos) << message;
  }
}

TEST(TokenFile, NoTokensAndTooManyAreRefused) {
  for (const char* text : {"", " \r\n", "#s3cret\n"}) EXPECT_FALSE(Parse(text).ok()) << text;
  std::string text;
  for (size_t i = 0; i < credentials::kTokensPerFile; ++i) text += std::to_string(i) + "\n";
  EXPECT_TRUE(Parse(text).ok());
  EXPECT_EQ(Parse(text + "more").status().message(), "the file is over the limit of 4096 tokens");
}

TEST(Gate, WantsTheWholeTokenAfterTheBearerScheme) {
  const auto gate = *access::Gate::Open({.token = " s3cret\n"});
  for (const char* header : {"Bearer s3cret", "bearer  s3cret "}) {
    EXPECT_TRUE(gate->Admit(header).ok()) << header;
  }
  for (const char* header : {"", "Bearer", "Bearer ", "s3cret", "Basic s3cret", "Bearer s3cre",
                             "Bearer s3crets3cret", "Bearer S3CRET", "Bearer s3creu"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(gate->Admit(header).status())) << header;
  }
  EXPECT_TRUE(gate->Renew(*gate->Admit("Bearer s3cret")).ok());
  EXPECT_FALSE(gate->Renew({}).ok());
}

}  // namespace
}  // namespace gradcoord
