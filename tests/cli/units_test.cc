#include "gradcoord/flags/units.h"

#include <gtest/gtest.h>

namespace gradcoord::flags {
namespace {

using std::chrono::microseconds;

TEST(ParseDuration, EveryUnitAndSpacingGivesItsValue) {
  EXPECT_EQ(ParseDuration("500ms"), microseconds(500'000));
  EXPECT_EQ(ParseDuration(" 1.5 s\r\n"), microseconds(1'500'000));
  EXPECT_EQ(ParseDuration("10m"), microseconds(600'000'000));
  EXPECT_EQ(ParseDuration("1h 30m"), microseconds(5'400'000'000));
  EXPECT_EQ(ParseDuration("0"), microseconds(0));
}

TEST(ParseDuration, TextWithoutAUnitOrANumberIsRefused) {
  for (const char* text : {"", "10", "s", "10 parsecs", "1 5s", "1e3s"}) {
    EXPECT_FALSE(ParseDuration(text).has_value()) << text;
  }
}

TEST(ParseSize, BinaryAndDecimalUnitsGiveTheirValues) {
  EXPECT_EQ(ParseSize("4096"), 4096U);
  EXPECT_EQ(ParseSize("512MiB"), 536'870'912U);
  EXPECT_EQ(ParseSize(" 1.5 gib "), 1'610'612'736U);
  EXPECT_EQ(ParseSize("2GB"), 2'000'000'000U);
}

TEST(ParseSize, NegativeHugeOrUnknownIsRefused) {
  for (const char* text : {"", "MiB", "-1MiB", "5M", "nan", "inf", "1e3", "9999999999TiB"}) {
    EXPECT_FALSE(ParseSize(text).has_value()) << text;
  }
}

TEST(ParseCount, AnythingButDigitsThatFitIsRefused) {
  EXPECT_EQ(ParseCount(" 010 "), 10U);
  for (const char* text : {"", "-1", "1.5", "0x10", "1 0", "18446744073709551616"}) {
    EXPECT_FALSE(ParseCount(text).has_value()) << text;
  }
}

TEST(SpellSize, AnySizeUsesTheLargestExactUnit) {
  EXPECT_EQ(SpellSize(size_t{2048} << 20), "2GiB");
  EXPECT_EQ(SpellSize(size_t{1536} << 20), "1536MiB");
  EXPECT_EQ(SpellSize(1000), "1000B");
}

}  // namespace
}  // namespace gradcoord::flags
