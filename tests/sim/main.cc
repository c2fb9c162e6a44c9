// The program behind scripts/simulate.

#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <optional>
#include <string_view>

#include "gradcoord/core/text.h"
#include "simulate.h"

namespace {

char replay_hint[80];

// A broken invariant inside the product aborts, and its seed must not be lost.
void ReportCrash(int signal) {
  [[maybe_unused]] const ssize_t written = write(2, replay_hint, std::strlen(replay_hint));
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

std::optional<uint64_t> Parse(std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size()) return value;
  std::cerr << gradcoord::Quote(text) << " is not a whole number from 0 to 2^64 - 1\n";
  return std::nullopt;
}

}  // namespace

int main(int argc, char** argv) {
  const bool replay = argc == 3 && argv[1] == std::string_view("--seed");
  if (argc > 3) {
    std::cerr << "expected [RUNS [FIRST_SEED]] or --seed SEED\n";
    return 2;
  }
  const std::optional<uint64_t> runs = replay ? 1 : argc > 1 ? Parse(argv[1]) : 100000;
  const std::optional<uint64_t> first = argc > 2 ? Parse(argv[2]) : 1;
  if (!runs || !first) return 2;

  std::signal(SIGABRT, ReportCrash);
  std::signal(SIGSEGV, ReportCrash);
  if (replay) std::cout << std::unitbuf;
  gradcoord::sim::Tally tally;
  for (uint64_t run = 0; run < *runs; ++run) {
    const uint64_t seed = *first + run;
    std::snprintf(replay_hint, sizeof replay_hint, "Replay it with: scripts/simulate --seed %s\n",
                  std::to_string(seed).c_str());
    const std::string violation =
        gradcoord::sim::Simulate(seed, tally, replay ? &std::cout : nullptr);
    if (violation.empty()) continue;
    std::cerr << "Seed " << seed << " failed: " << violation << '\n' << replay_hint;
    return 1;
  }
  for (const auto& [what, count] : tally) std::cout << count << '\t' << what << '\n';
  std::cout << *runs << " of " << *runs << " runs passed\n";
  return 0;
}
