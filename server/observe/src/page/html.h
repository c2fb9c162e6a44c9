#pragma once

#include <spdlog/fmt/fmt.h>

#include <concepts>
#include <string>
#include <string_view>

#include "gradcoord/core/time.h"

namespace gradcoord::observe {

// A piece of a page. Markup can come only from a literal in the source: any other string becomes
// text, so a name from a worker cannot be made markup by an oversight. It is a plain value, with no
// lock.
class Html {
 public:
  // Whatever its type, a value is escaped into a string before it is formatted.
  template <typename Value>
  using Text = std::string;

  Html() = default;

  // Each "{}" takes the next value: text, an integer, or another piece. Attributes are quoted.
  template <typename... Values>
  explicit Html(fmt::format_string<Text<Values>...> markup, const Values&... values) {
    Add(markup, values...);
  }

  template <typename... Values>
  void Add(fmt::format_string<Text<Values>...> markup, const Values&... values) {
    markup_ += fmt::format(markup, Escaped(values)...);
  }

  bool empty() const { return markup_.empty(); }
  const std::string& markup() const { return markup_; }

 private:
  static std::string Escaped(std::string_view text);
  static std::string Escaped(const Html& piece) { return piece.markup_; }
  static std::string Escaped(std::integral auto number) { return std::to_string(number); }

  std::string markup_;
};

// "12,345".
std::string Grouped(int64_t number);

// To four significant digits, or "NaN".
std::string Rounded(double value);

// "42 ms", "1.2 s", "3 min 5 s", "2 d 4 h".
std::string Lasting(Time duration);

}  // namespace gradcoord::observe
