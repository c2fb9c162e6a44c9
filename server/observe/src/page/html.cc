#include "page/html.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "absl/strings/str_replace.h"
#include "gradcoord/core/text.h"

namespace gradcoord::observe {

std::string Html::Escaped(std::string_view text) {
  return absl::StrReplaceAll(
      Printable(text, std::numeric_limits<int32_t>::max()),
      {{"&", "&#38;"}, {"<", "&#60;"}, {">", "&#62;"}, {"\"", "&#34;"}, {"'", "&#39;"}});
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
  return fmt::format("{:.4g}", value);
}

std::string Lasting(Time duration) {
  const int64_t s = std::chrono::floor<std::chrono::seconds>(duration).count();
  if (s < 60) return FormatDuration(duration);
  if (s < 3600) return fmt::format("{} min {} s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{} h {} min", s / 3600, s / 60 % 60);
  return fmt::format("{} d {} h", s / 86400, s / 3600 % 24);
}

}  // namespace gradcoord::observe
