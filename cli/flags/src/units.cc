#include "gradcoord/flags/units.h"

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"

namespace gradcoord::flags {
namespace {

// The powers of 1024, and of 1000.
constexpr std::array kBinaryUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
constexpr std::array kDecimalUnits = {"", "kB", "MB", "GB", "TB"};

// Drops every space but one between two digits, so that "1 5s" is not read as "15s".
std::string Compact(std::string_view text) {
  std::string out;
  for (const auto word :
       absl::StrSplit(std::string{text}, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())) {
    const bool apart =
        !out.empty() && absl::ascii_isdigit(out.back()) && absl::ascii_isdigit(word[0]);
    absl::StrAppend(&out, apart ? " " : "", word);
  }
  return out;
}

}  // namespace

std::optional<size_t> ParseCount(std::string_view text) {
  size_t count = 0;
  return absl::SimpleAtoi(std::string{text}, &count) ? std::optional(count) : std::nullopt;
}

std::optional<std::chrono::microseconds> ParseDuration(std::string_view text) {
  absl::Duration duration;
  if (!absl::ParseDuration(Compact(text), &duration)) return std::nullopt;
  return absl::ToChronoMicroseconds(duration);
}

std::optional<size_t> ParseSize(std::string_view text) {
  const std::string size = Compact(text);
  double number = 0;
  const auto [unit, error] =
      std::from_chars(size.data(), size.data() + size.size(), number, std::chars_format::fixed);
  double bytes = -1;
  for (size_t power = 0; power < kBinaryUnits.size() && error == std::errc(); ++power) {
    if (absl::EqualsIgnoreCase(unit, kBinaryUnits[power])) bytes = number * std::pow(1024, power);
    if (absl::EqualsIgnoreCase(unit, kDecimalUnits[power])) bytes = number * std::pow(1000, power);
  }
  return bytes >= 0 && bytes < 0x1p63 ? std::optional(static_cast<size_t>(bytes)) : std::nullopt;
}

std::string SpellDuration(std::chrono::microseconds duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

std::string SpellSize(size_t bytes) {
  size_t power = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && power + 1 < kBinaryUnits.size(); ++power) bytes /= 1024;
  return std::to_string(bytes) + kBinaryUnits[power];
}

}  // namespace gradcoord::flags
