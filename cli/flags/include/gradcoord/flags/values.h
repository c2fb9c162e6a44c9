#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include <CLI/CLI.hpp>

#include "absl/strings/ascii.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/flags/units.h"

// Flags of each kind of value. A flag stores into its `target`, which must outlive the parse, and
// shows what that holds now as its default. They are inline because CLI11 is so slow to compile
// that each program includes it in one file alone.
namespace gradcoord::flags {

inline constexpr Time kLongestTimer = std::chrono::hours(24 * 30);
inline constexpr size_t kSmallestBudget = size_t{1} << 10;

// What parsing throws for a value that a flag does not take. CLI11 reports through exceptions.
struct BadValue : CLI::ValidationError {
  BadValue(const std::string& name, const std::string& text, const std::string& rule)
      : CLI::ValidationError(name + " is " + Quote(text) + "; it must be " + rule),
        flag(name),
        value(text),
        expected(rule) {}

  std::string flag;
  std::string value;
  std::string expected;
};

// `read` stores the value if it is what `expected` describes, and says whether it was.
inline CLI::Option* AddValue(CLI::App& app, const std::string& names, const std::string& type,
                             const std::string& help, const std::string& expected,
                             const std::function<bool(const std::string&)>& read) {
  const auto store = [=](const CLI::results_t& values) {
    if (read(values.back())) return true;
    throw BadValue(names.substr(0, names.find(',')), values.back(), expected);
  };
  return app.add_option(names, CLI::callback_t(store), help)->type_name(type)->take_last();
}

inline CLI::Option* AddDuration(CLI::App& app, const std::string& name, Time& target, Time least,
                                const std::string& help) {
  const std::string expected = "a duration such as 500ms, 10s or 10m, from " +
                               SpellDuration(least) + " to " + SpellDuration(kLongestTimer);
  const auto read = [&target, least](const std::string& text) {
    target = ParseDuration(text).value_or(Time::min());
    return target >= least && target <= kLongestTimer;
  };
  return AddValue(app, name, "TIME", help, expected, read)->default_str(SpellDuration(target));
}

inline CLI::Option* AddSize(CLI::App& app, const std::string& name, size_t& target,
                            const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = ParseSize(text).value_or(0);
    return target >= kSmallestBudget;
  };
  const std::string expected =
      "a size such as 512MiB or 2GiB, and at least " + SpellSize(kSmallestBudget);
  return AddValue(app, name, "SIZE", help, expected, read)->default_str(SpellSize(target));
}

template <typename Count>
CLI::Option* AddCount(CLI::App& app, const std::string& names, Count& target, size_t most,
                      const std::string& help, size_t least = 1) {
  const auto read = [&target, least, most](const std::string& text) {
    const std::optional<size_t> count = ParseCount(text);
    target = static_cast<Count>(count.value_or(0));
    return count && *count >= least && *count <= most;
  };
  const std::string expected =
      "a whole number from " + std::to_string(least) + " to " + std::to_string(most);
  return AddValue(app, names, "N", help, expected, read)
      ->default_str(target == 0 ? "" : std::to_string(target));
}

inline CLI::Option* AddAddress(CLI::App& app, const std::string& name, std::string& target,
                               const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = Trim(text);
    return ParseAddress(text).has_value();
  };
  const std::string expected =
      "HOST:PORT with a port up to 65535, such as 127.0.0.1:7411 or [::1]:7411";
  return AddValue(app, name, "HOST:PORT", help, expected, read)->default_str(target);
}

inline void AddJob(CLI::App& app, std::string& target, const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = text;
    return !CheckName("job name", text, limits::kNameBytes).has_value();
  };
  const std::string expected = "1 to " + std::to_string(limits::kNameBytes) + " bytes of UTF-8";
  AddValue(app, "--job", "NAME", help, expected, read)->default_str(target);
}

// Any text but none, which is what an unset variable in a script gives.
template <typename Text>
CLI::Option* AddText(CLI::App& app, const std::string& name, const std::string& type, Text& target,
                     const std::string& help,
                     const std::string& expected = "a name, and not empty") {
  const auto read = [&target](const std::string& text) {
    target = text;
    return !Trim(text).empty();
  };
  return AddValue(app, name, type, help, expected, read);
}

// `words` are in the order of the enumeration.
template <typename Choice>
CLI::Option* AddChoice(CLI::App& app, const std::string& name, const std::string& type,
                       Choice& target, std::span<const std::string_view> words) {
  std::string listed(words[0]);
  for (size_t i = 1; i < words.size(); ++i) {
    listed += (i + 1 == words.size() ? " or " : ", ") + std::string(words[i]);
  }
  const auto read = [&target, words](const std::string& text) {
    const std::string word = absl::AsciiStrToLower(std::string(Trim(text)));
    const auto found = std::find(words.begin(), words.end(), word == "warning" ? "warn" : word);
    if (found != words.end()) target = static_cast<Choice>(found - words.begin());
    return found != words.end();
  };
  return AddValue(app, name, type, "One of " + listed, listed, read)
      ->default_str(std::string{words[static_cast<size_t>(target)]});
}

}  // namespace gradcoord::flags
