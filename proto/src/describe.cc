#include "gradcoord/proto/describe.h"

#include <array>
#include <vector>

#include "gradcoord/core/text.h"

namespace gradcoord::proto {
namespace {

constexpr size_t kShownHostBytes = 64;

std::string Lasting(int64_t microseconds) {
  constexpr int64_t kFine = 100'000;
  return microseconds < kFine ? FormatDigits(static_cast<double>(microseconds) / 1e3, 3) + " ms"
                              : FormatDuration(Time(microseconds));
}

}  // namespace

std::string PhaseWord(v1::Phase phase) {
  constexpr std::array<const char*, v1::Phase_ARRAYSIZE> kWords = {
      "unknown", "other",     "data",       "forward",     "backward",
      "engine",  "optimizer", "evaluation", "compilation", "checkpoint"};
  return kWords[v1::Phase_IsValid(phase) ? phase : 0];
}

std::string NameRank(int rank, const std::string& host, int64_t pid) {
  return "rank " + std::to_string(rank) + " (" + Printable(host, kShownHostBytes) +
         (pid == 0 ? ")" : ", pid " + std::to_string(pid) + ")");
}

std::string DescribeNonfinite(const v1::JobHistory::Step& step) {
  const v1::Origin& origin = step.origin();
  const std::vector<int> ranks(origin.ranks().begin(), origin.ranks().end());
  const std::string who =
      ranks.size() == 1 ? NameRank(ranks[0], step.origin_host(), 0) : FormatRanks(ranks);
  const std::string gradient = "the gradient of " + Quote(origin.parameter());
  std::string text = "step " + std::to_string(step.number()) + " was not finite: ";
  if (origin.place() == v1::Origin::PLACE_UNSPECIFIED) {
    return text + "NaN or infinity is in " + gradient + " on " + who +
           ", and no rank saw it before the sum";
  }
  const bool in_gradient = origin.place() == v1::Origin::PLACE_GRADIENT;
  text += "NaN or infinity first appeared on " + who + ", in " +
          (in_gradient                                ? gradient
           : origin.place() == v1::Origin::PLACE_LOSS ? "the loss"
                                                      : "a stage's output");
  if (origin.has_microbatch()) text += ", in microbatch " + std::to_string(origin.microbatch());
  return in_gradient || origin.parameter().empty() ? text : text + ", and then in " + gradient;
}

std::string DescribeStraggler(const v1::Straggler& straggler) {
  return NameRank(straggler.rank(), straggler.host(), straggler.pid()) + " is slow: it works " +
         Lasting(straggler.work_us()) + " a step where " + Lasting(straggler.expected_us()) +
         " is usual, most of the difference in phase \"" + PhaseWord(straggler.phase()) +
         "\". The job has lost " + Lasting(straggler.lost_us()) + " to it" +
         (straggler.others() > 0 ? ", and less to " + FormatCount(straggler.others(), "other rank")
                                 : "");
}

}  // namespace gradcoord::proto
