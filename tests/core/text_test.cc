#include "gradcoord/core/text.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include "core/random.h"
#include "gradcoord/core/error.h"

namespace gradcoord::test {
namespace {

TEST(IsUtf8, OfTheFirstAndLastCharacterOfEachLengthIsTrue) {
  for (const char* text :
       {"", "\x7f", "\xc2\x80", "\xdf\xbf", "\xe0\xa0\x80", "\xed\x9f\xbf", "\xee\x80\x80",
        "\xef\xbf\xbf", "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"}) {
    EXPECT_TRUE(IsUtf8(text)) << Quote(text);
  }
}

TEST(IsUtf8, OfOverlongSurrogateCutOrStrayBytesIsFalse) {
  for (const char* text : {"\x80", "\xc1\xbf", "\xe0\x9f\xbf", "\xf0\x8f\xbf\xbf", "\xed\xa0\x80",
                           "\xed\xbf\xbf", "\xf4\x90\x80\x80", "\xff", "a\xe2\x82", "\xc3("}) {
    EXPECT_FALSE(IsUtf8(text)) << Quote(text);
  }
}

TEST(Printable, EscapesControlsAndStrayBytesAndKeepsOtherCharacters) {
  EXPECT_EQ(Printable("a\n\x1b[0m\x7f\xff é", 99), "a\\n\\x1b[0m\\x7f\\xff é");
  EXPECT_EQ(Printable(std::string("\0\xc2\x9b", 3), 99), "\\x00\\xc2\\x9b");
}

TEST(Printable, OfLongTextCutsBetweenCharacters) {
  EXPECT_EQ(Printable("abcdef", 6), "abcdef");
  EXPECT_EQ(Printable("abcdefg", 6), "abc...");
  EXPECT_EQ(Printable("ééééé", 8), "éé...");
  EXPECT_EQ(Printable("a\x01\x02", 7), "a...");
}

TEST(Printable, OfAnyBytesIsOneLineOfUtf8WithinTheLimit) {
  Random random;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes(random.Between(0, 20), 0);
    for (char& byte : bytes) byte = static_cast<char>(random.Bits());
    const size_t limit = random.Between(0, 60);
    const std::string text = Printable(bytes, limit);
    ASSERT_LE(text.size(), limit);
    ASSERT_TRUE(IsUtf8(text));
    ASSERT_TRUE(std::none_of(text.begin(), text.end(), [](unsigned char c) { return c < 0x20; }));
  }
}

TEST(Quote, EscapesQuotesAndBoundsTheLength) {
  EXPECT_EQ(Quote(""), "\"\"");
  EXPECT_EQ(Quote("a \"b\"\n"), R"("a \"b\"\n")");
  EXPECT_EQ(Quote(std::string(1000, 'x')), '"' + std::string(157, 'x') + "...\"");
}

TEST(FormatNumber, GivesShortDigitsThatReadBack) {
  EXPECT_EQ(FormatNumber(0.1), "0.1");
  EXPECT_EQ(FormatNumber(-3), "-3");
  EXPECT_EQ(FormatNumber(-std::nan("")), "nan");
  EXPECT_EQ(FormatNumber(-std::numeric_limits<double>::infinity()), "-inf");
  Random random;
  for (int trial = 0; trial < 1000; ++trial) {
    const double value = random.Double();
    ASSERT_EQ(std::strtod(FormatNumber(value).c_str(), nullptr), value);
  }
}

TEST(FormatShape, ListsTheExtents) {
  EXPECT_EQ(FormatShape({}), "[]");
  EXPECT_EQ(FormatShape(std::vector<int64_t>{10, 3}), "[10, 3]");
}

TEST(FormatRanks, JoinsRunsOfThreeOrMoreAndCountsWhatItLeavesOut) {
  EXPECT_EQ(FormatRanks({}), "no rank");
  EXPECT_EQ(FormatRanks(std::vector{7}), "rank 7");
  EXPECT_EQ(FormatRanks(std::vector{0, 1, 2, 3, 5, 6, 9}), "ranks 0-3, 5, 6, 9");
  EXPECT_EQ(FormatRuns(std::vector{0, 2, 4, 6, 8, 10, 12, 14, 15, 16, 20, 21}),
            "0, 2, 4, 6, 8, 10, 12, 14-16 and 2 more");
}

TEST(CheckName, RefusesOnlyEmptyLongOrMalformedNames) {
  EXPECT_EQ(CheckName("job name", "é 1", 4), std::nullopt);
  EXPECT_EQ(CheckName("job name", "", 4), "job name is empty");
  EXPECT_EQ(CheckName("job name", "run12", 4), "job name \"run12\" has 5 bytes; the limit is 4");
  EXPECT_EQ(CheckName("job name", "\xff", 4), "job name \"\\xff\" is not UTF-8");
}

TEST(ErrorKindName, OfEachWireNumberIsItsPublicName) {
  int number = 0;
  for (const char* name :
       {"ArgumentError", "LayoutError", "ReplicaError", "OrderError", "StallError",
        "MembershipChanged", "JoinError", "AuthError", "Unavailable"}) {
    EXPECT_STREQ(ErrorKindName(static_cast<ErrorKind>(++number)), name);
  }
}

}  // namespace
}  // namespace gradcoord::test
