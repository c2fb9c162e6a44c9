#include "page/html.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/text.h"

namespace gradcoord::observe {

std::string Html::Escaped(std::string_view text) {
  std::string out;
  for (const char c : Printable(text, std::numeric_limits<int32_t>::max())) {
    if (c == '&' || c == '<' || c == '>' || c == '"' || c == '\'') {
      out += "&#" + std::to_string(c) + ";";
    } else {
      out += c;
    }
  }
  return out;
}

void Html::Fill(std::string_view markup, std::initializer_list<std::string> values) {
  for (const std::string& value : values) {
    const size_t hole = markup.find("{}");
    GRADCOORD_CHECK(hole != std::string_view::npos);
    markup_.append(markup.substr(0, hole)).append(value);
    markup.remove_prefix(hole + 2);
  }
  markup_ += markup;
}

std::string Link(std::initializer_list<std::pair<std::string_view, std::string_view>> query) {
  std::string link = "?";
  for (const auto& [name, value] : query) {
    if (value.empty()) continue;
    if (link.size() > 1) link += '&';
    link.append(name).append("=");
    for (const char c : value) {
      if (absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.') {
        link += c;
      } else {
        absl::StrAppendFormat(&link, "%%%02X", static_cast<unsigned char>(c));
      }
    }
  }
  return link;
}

std::string Grouped(int64_t number) {
  std::string digits = std::to_string(number);
  const size_t sign = number < 0 ? 1 : 0;
  for (size_t end = digits.size(); end > sign + 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string Rounded(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "∞" : "-∞";
  if (std::abs(value) >= 1000 && std::abs(value) < 1e9) return Grouped(std::llround(value));
  return absl::StrFormat("%.4g", value);
}

std::string Lasting(Time duration) {
  const int64_t s = std::chrono::floor<std::chrono::seconds>(duration).count();
  if (s < 60) return FormatDuration(duration);
  if (s < 3600) return absl::StrFormat("%d min %d s", s / 60, s % 60);
  if (s < 86400) return absl::StrFormat("%d h %d min", s / 3600, s / 60 % 60);
  return absl::StrFormat("%d d %d h", s / 86400, s / 3600 % 24);
}

}  // namespace gradcoord::observe
