// The working memory and time of the chunked cross-entropy head, beside one that holds all logits.

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/worker/cross_entropy.h"

namespace gradcoord {
namespace {

constexpr int64_t kTokens = 8192;
constexpr int64_t kClasses = 50000;
constexpr int kDefaultWidth = 768;

struct Run {
  double working_mb;  // The peak of resident memory, above the inputs and their gradients.
  double seconds;
  double loss;
};

double ResidentMb(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kilobytes;
  }
  return kilobytes * 1024 / 1e6;
}

absl::StatusOr<Run> ForwardAndBackward(int width, int64_t chunk_rows) {
  std::mt19937 random(1);
  const auto filled = [&](int64_t rows) {
    std::vector<float> values(rows * width);
    for (float& value : values) value = std::uniform_real_distribution(-0.3F, 0.3F)(random);
    return values;
  };
  const std::vector<float> hidden = filled(kTokens);
  const std::vector<float> weight = filled(kClasses);
  std::vector<float> hidden_gradient = filled(kTokens);
  std::vector<float> weight_gradient = filled(kClasses);
  std::vector<int64_t> labels(kTokens);
  for (int64_t& label : labels) label = static_cast<int64_t>(random() % kClasses);

  const double before = ResidentMb("VmRSS:");
  const auto start = std::chrono::steady_clock::now();
  CausalCrossEntropy<float> loss(chunk_rows);
  const absl::StatusOr<LossTerms> terms =
      loss.Backward({hidden, weight, {}, width}, {.labels = labels, .shift = false}, 1,
                    {hidden_gradient, weight_gradient});
  const absl::StatusOr<LossTotals> totals = terms.ok() ? ReduceTerms(*terms) : terms.status();
  if (!totals.ok()) return totals.status();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return Run{ResidentMb("VmHWM:") - before, elapsed.count(), totals->sum.ToDouble() / kTokens};
}

// In a process of its own, because a peak of resident memory never goes down.
std::optional<Run> Isolated(int width, int64_t chunk_rows) {
  int ends[2];
  if (pipe(ends) != 0) return std::nullopt;
  const pid_t child = fork();
  if (child == 0) {
    const absl::StatusOr<Run> run = ForwardAndBackward(width, chunk_rows);
    if (!run.ok()) std::fprintf(stderr, "%s\n", Describe(run.status()).c_str());
    _exit(run.ok() && write(ends[1], &*run, sizeof(Run)) > 0 ? 0 : 1);
  }
  close(ends[1]);
  Run run{};
  const bool got = read(ends[0], &run, sizeof run) == sizeof run;
  close(ends[0]);
  if (child > 0) waitpid(child, nullptr, 0);
  return got ? std::optional(run) : std::nullopt;
}

int Main(int width) {
  const std::optional<Run> chunked = Isolated(width, CausalCrossEntropy<float>::kChunkRows);
  const std::optional<Run> full = Isolated(width, kTokens);
  if (!chunked || !full) {
    std::fprintf(stderr, "a run failed; the full logits need about 2 GB of memory\n");
    return 1;
  }
  std::printf("%ld tokens, %ld classes, width %d, float32, forward and backward\n", kTokens,
              kClasses, width);
  for (const auto& [name, run] : {std::pair("chunked", *chunked), std::pair("full", *full)}) {
    std::printf("%-8s %7.1f MB of working memory  %6.2f s  loss %.6f\n", name, run.working_mb,
                run.seconds, run.loss);
  }
  std::printf("chunked / full: memory %.3f, time %.2f\n", chunked->working_mb / full->working_mb,
              chunked->seconds / full->seconds);
  return 0;
}

}  // namespace
}  // namespace gradcoord

int main(int argc, char** argv) {
  const int width = argc == 2 ? gradcoord::ParseInt(argv[1]).value_or(0) : gradcoord::kDefaultWidth;
  if (argc <= 2 && width >= 1 && width <= 16384) return gradcoord::Main(width);
  std::fprintf(stderr, "usage: %s [WIDTH], a width from 1 to 16384 (default 768)\n", argv[0]);
  return 2;
}
