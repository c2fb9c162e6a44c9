#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "gradcoord/core/time.h"

// Pieces of error messages. Whatever the input, the output is one line of valid UTF-8.
namespace gradcoord {

bool IsUtf8(std::string_view text);

// Without the white space around it.
std::string_view Trim(std::string_view text);

// A decimal integer, ignoring white space around it.
std::optional<int> ParseInt(std::string_view text);

// `text` with control characters and stray bytes escaped, cut with "..." to at most `max_bytes`.
std::string Printable(std::string_view text, size_t max_bytes);

// A user's name for something, printable and in double quotes.
std::string Quote(std::string_view text);

// The shortest digits that read back as `value`.
std::string FormatNumber(double value);

// Rounded to so many significant digits.
std::string FormatDigits(double value, int digits);

// "1 element", "3 elements".
std::string FormatCount(int64_t count, std::string_view noun);

// "250 ms", "10.2 s".
std::string FormatDuration(Time duration);

// "[10, 3]".
std::string FormatShape(std::span<const int64_t> shape);

// "0-3, 7", from ascending numbers. A long list ends in "and N more".
std::string FormatRuns(std::span<const int> ascending);

// "rank 7" or "ranks 0-3, 7".
std::string FormatRanks(std::span<const int> ascending);

// Why `name` cannot be a `what` ("job name"), or nothing.
std::optional<std::string> CheckName(std::string_view what, std::string_view name,
                                     size_t max_bytes);

}  // namespace gradcoord
