#include <gtest/gtest.h>

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/substitute.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/credentials/digest.h"
#include "gradcoord/credentials/token_file.h"

namespace gradcoord {
namespace {

constexpr char kHex[] = "9f2c61d07be84a35";

auto Parse(const std::string& text) { return credentials::ParseTokens({"the file", text}); }

TEST(TokenFile, OneTokenWithAnyLineEndsSpacesOrCommentsIsForEveryJob) {
  for (const char* form : {"$0", "$0\n", "$0\r\n", "$0\r", "\n\n \t$0 \t\n\n",
                           "# ours\r#old\r$0  # the \"new\" one\r"}) {
    const std::string text = absl::Substitute(form, kHex);
    const auto tokens = Parse(text);
    ASSERT_TRUE(tokens.ok()) << text << tokens.status();
    ASSERT_EQ(tokens->size(), 1) << text;
    EXPECT_EQ((*tokens)[0].token, kHex);
    EXPECT_TRUE((*tokens)[0].Allows("any job"));
  }
}

TEST(TokenFile, NamesMatchWholeAndPrefixesMatchTheStart) {
  const auto tokens = Parse(R"(9f2c61d07be84a35 "run 1"  "équipe/"* "a\"#\\b" "x*y" # "not this")");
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

std::string Refusal(const std::string& text) { return std::string{Parse(text).status().message()}; }

// Base 64 that looks random, and is the same in every run.
std::string Base64(size_t length, int seed = 0) {
  const auto bytes = [&](const char* part) {
    return absl::HexStringToBytes(credentials::Sha256Hex(part + std::to_string(seed)));
  };
  return absl::Base64Escape(bytes("first") + bytes("second")).substr(0, length);
}

TEST(TokenFile, HeadingIsNoToken) {
  for (const char* heading :
       {"token", "---", "alice:", "null", "authentication_token", "GRADCOORD_TOKEN_LIST",
        "ProductionAccessTokens", "token,owner,expires", "exported-2027-01-31",
        "[k8s-production-tokens]",
        "==h100-cluster-tokens==", "Tokens-for-2025Q3:", "ml-team-gpu01-tokens",
        "<YOUR_TOKEN_HERE_V2>", "${GRADCOORD_TOKEN_B64}", "=================="}) {
    EXPECT_TRUE(Refusal(absl::Substitute("$0\n$1\n", heading, kHex))
                    .starts_with("the file is wrong on line 1"))
        << heading;
    EXPECT_TRUE(Refusal(absl::Substitute("$1 \"job\"\n\n$0", heading, kHex))
                    .starts_with("the file is wrong on line 3"))
        << heading;
  }
  for (const char* alone : {"null", "undefined", "${GRADCOORD_TOKEN}", "<your-token-goes-here>",
                            "[production-tokens]", "GRADCOORD_TOKEN=", "production_tokens:"}) {
    const std::string message = Refusal(alone);
    EXPECT_TRUE(message.starts_with("the file is wrong on line 1")) << alone;
    EXPECT_EQ(message.find(alone), std::string::npos) << message;
  }
}

TEST(TokenFile, RestOfAWrappedLineIsNoToken) {
  const std::string token = Base64(84) + "AbCdEfGhIjKlMnO=";
  for (const size_t column : {60, 64, 72, 76, 80}) {
    const std::string first = token.substr(0, column) + "\r\n";
    for (const char* end : {"", " \"job\""}) {
      EXPECT_NE(Refusal(first + token.substr(column) + end).find("line 2: it looks like the rest"),
                std::string::npos)
          << column;
    }
    EXPECT_TRUE(Parse(first + "\n" + token.substr(column)).ok()) << column;
  }
}

TEST(TokenFile, RandomTokensAndPassPhrasesAreTaken) {
  std::string text = credentials::Sha256Hex("") + "\n" + kHex + "\n";
  text += "550e8400-e29b-41d4-a716-446655440000\ncorrect-horse-battery-staple # Alice\n";
  for (int seed = 0; seed < 4000; ++seed) text += Base64(seed < 3000 ? 22 : 64, seed) + "\n";
  EXPECT_EQ(Refusal(text), "");
  EXPECT_EQ(Refusal("correct-horse-battery-staple\ntoken-of-worker-12\n"), "");
}

TEST(TokenFile, NoTokensAndTooManyAreRefused) {
  for (const char* text : {"", " \r\n", "#s3cret\n"}) EXPECT_FALSE(Parse(text).ok()) << text;
  std::string text;
  for (size_t i = 0; i < credentials::kTokensPerFile; ++i) text += kHex + std::to_string(i) + "\n";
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
