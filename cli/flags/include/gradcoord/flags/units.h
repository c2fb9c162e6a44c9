#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

// Quantities as people write them. Spaces around a value, or before its unit, are ignored.
namespace gradcoord::flags {

// A decimal number. CLI11's own conversion reads "010" as octal, and wraps "-1".
std::optional<size_t> ParseCount(std::string_view text);

// "500ms", "1.5s", "10m", "1h30m" or "0". Any other number needs a unit.
std::optional<std::chrono::microseconds> ParseDuration(std::string_view text);

// "4096", "512MiB" or "1.5GB": powers of 1024 with the "i", and of 1000 without.
// CLI::AsSizeValue takes no fraction, and reads "010" as octal and a bare "MiB" as one.
std::optional<size_t> ParseSize(std::string_view text);

// Both are exact, and read back as the same value.
std::string SpellDuration(std::chrono::microseconds duration);
std::string SpellSize(size_t bytes);

}  // namespace gradcoord::flags
