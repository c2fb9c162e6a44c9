#include "gradcoord/flags/units.h"

#include <array>
#include <charconv>
#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/time/time.h"

namespace gradcoord::flags {
namespace {

struct SizeUnit {
  const char* name;
  uint64_t bytes;
};

// In the order that SpellSize prefers them.
constexpr std::array<SizeUnit, 10> kSizeUnits = {{{"TiB", uint64_t{1} << 40},
                                                  {"GiB", 1 << 30},
                                                  {"MiB", 1 << 20},
                                                  {"KiB", 1 << 10},
                                                  {"B", 1},
                                                  {"TB", 1'000'000'000'000},
                                                  {"GB", 1'000'000'000},
                                                  {"MB", 1'000'000},
                                                  {"kB", 1'000},
                                                  {"", 1}}};

// Drops every space but one between two digits, so that "1 5s" is not read as "15s".
std::string Compact(std::string_view text) {
  std::string out;
  bool after_space = false;
  for (const char c : text) {
    if (absl::ascii_isspace(c)) {
      after_space = true;
      continue;
    }
    if (after_space && !out.empty() && absl::ascii_isdigit(out.back()) && absl::ascii_isdigit(c)) {
      out += ' ';
    }
    out += c;
    after_space = false;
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
  const auto [unit_name, error] =
      std::from_chars(size.data(), size.data() + size.size(), number, std::chars_format::fixed);
  if (error != std::errc()) return std::nullopt;
  for (const SizeUnit& unit : kSizeUnits) {
    const double bytes = number * static_cast<double>(unit.bytes);
    if (absl::EqualsIgnoreCase(unit_name, unit.name) && bytes >= 0 && bytes < 0x1p63) {
      return static_cast<size_t>(bytes);
    }
  }
  return std::nullopt;
}

std::string SpellDuration(std::chrono::microseconds duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

std::string SpellSize(size_t bytes) {
  for (const SizeUnit& unit : kSizeUnits) {
    if (bytes != 0 && bytes % unit.bytes == 0) {
      return std::to_string(bytes / unit.bytes) + unit.name;
    }
  }
  return "0B";
}

}  // namespace gradcoord::flags
