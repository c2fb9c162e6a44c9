#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "gradcoord/core/time.h"

namespace gradcoord::observe {

// A piece of a page. Markup can come only from a literal in the source: any other string becomes
// text, so a name from a worker cannot be made markup by an oversight. It is a plain value, with no
// lock.
class Html {
 public:
  class Literal {
   public:
    consteval Literal(const char* markup) : markup_(markup) {}  // NOLINT(google-explicit-*)
    std::string_view get() const { return markup_; }

   private:
    std::string_view markup_;
  };

  Html() = default;

  // Each "{}" takes the next value: text, an integer, or another piece. Attributes are quoted.
  template <typename... Values>
  explicit Html(Literal markup, const Values&... values) {
    Add(markup, values...);
  }

  template <typename... Values>
  void Add(Literal markup, const Values&... values) {
    Fill(markup.get(), {Escaped(values)...});
  }

  bool empty() const { return markup_.empty(); }
  const std::string& markup() const { return markup_; }

 private:
  static std::string Escaped(std::string_view text);
  static std::string Escaped(const Html& piece) { return piece.markup_; }
  static std::string Escaped(std::integral auto number) { return std::to_string(number); }

  void Fill(std::string_view markup, std::initializer_list<std::string> values);

  std::string markup_;
};

// "?job=a%20b&from=50". Empty values are left out.
std::string Link(std::initializer_list<std::pair<std::string_view, std::string_view>> query);

// "12,345".
std::string Grouped(int64_t number);

// To four significant digits, or "NaN".
std::string Rounded(double value);

// "42 ms", "1.2 s", "3 min 5 s", "2 d 4 h".
std::string Lasting(Time duration);

}  // namespace gradcoord::observe
