#include "gradcoord/core/text.h"

#include <array>
#include <charconv>
#include <cmath>

namespace gradcoord {
namespace {

constexpr size_t kQuotedBytes = 160;
constexpr int kListedRuns = 8;

// The length of the UTF-8 character that starts `text`, or 0 if none does. No library serves:
// mbrtowc follows the locale, and iconv passes code points that Protobuf refuses in a name.
size_t CharacterLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

bool IsControl(std::string_view character) {
  const auto lead = static_cast<unsigned char>(character[0]);
  return lead < 0x20 || lead == 0x7f ||
         (lead == 0xc2 && static_cast<unsigned char>(character[1]) < 0xa0);
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t begin = text.find_first_not_of(kSpace);
  if (begin == std::string_view::npos) return {};
  return text.substr(begin, text.find_last_not_of(kSpace) + 1 - begin);
}

std::optional<int> ParseInt(std::string_view text) {
  text = Trim(text);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string Printable(std::string_view text, size_t max_bytes) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out;
  size_t cut = 0;  // The last boundary that leaves room for the dots.
  while (!text.empty() && out.size() <= max_bytes) {
    if (out.size() + 3 <= max_bytes) cut = out.size();
    const size_t length = CharacterLength(text);
    if (length != 0 && !IsControl(text)) {
      out += text.substr(0, length);
      text.remove_prefix(length);
      continue;
    }
    const auto byte = static_cast<unsigned char>(text[0]);
    out += byte == '\n' ? "\\n" : std::string{'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    text.remove_prefix(1);
  }
  return out.size() <= max_bytes ? out : (out.substr(0, cut) + "...").substr(0, max_bytes);
}

std::string Quote(std::string_view text) {
  std::string out = "\"";
  for (const char c : Printable(text, kQuotedBytes)) {
    if (c == '"') out += '\\';
    out += c;
  }
  return out + '"';
}

std::string FormatNumber(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string FormatDigits(double value, int digits) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value, std::chars_format::general, digits).ptr};
}

std::string FormatCount(int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

std::string FormatDuration(Time duration) {
  const int64_t ms = std::chrono::duration_cast<std::chrono::milliseconds>(duration).count();
  if (ms < 1000) return std::to_string(ms) + " ms";
  const int64_t tenths = ms % 1000 / 100;
  return std::to_string(ms / 1000) + (tenths == 0 ? "" : "." + std::to_string(tenths)) + " s";
}

std::string FormatShape(std::span<const int64_t> shape) {
  std::string out;
  for (const int64_t extent : shape) out += (out.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + out + "]";
}

std::string FormatRuns(std::span<const int> ascending) {
  std::string out;
  size_t begin = 0;
  for (int runs = 0; begin < ascending.size() && runs < kListedRuns; ++runs) {
    size_t end = begin + 1;
    while (end < ascending.size() && ascending[end] == int64_t{ascending[end - 1]} + 1) ++end;
    if (end - begin == 2) --end;
    out += (begin == 0 ? "" : ", ") + std::to_string(ascending[begin]);
    if (end - begin > 1) out += "-" + std::to_string(ascending[end - 1]);
    begin = end;
  }
  if (begin < ascending.size()) out += " and " + std::to_string(ascending.size() - begin) + " more";
  return out;
}

std::string FormatRanks(std::span<const int> ascending) {
  if (ascending.empty()) return "no rank";
  return (ascending.size() == 1 ? "rank " : "ranks ") + FormatRuns(ascending);
}

std::optional<std::string> CheckName(std::string_view what, std::string_view name,
                                     size_t max_bytes) {
  if (name.empty()) return std::string(what) + " is empty";
  if (name.size() > max_bytes) {
    return std::string(what) + " " + Quote(name) + " has " + std::to_string(name.size()) +
           " bytes; the limit is " + std::to_string(max_bytes);
  }
  if (!IsUtf8(name)) return std::string(what) + " " + Quote(name) + " is not UTF-8";
  return std::nullopt;
}

}  // namespace gradcoord
