#include "gradcoord/worker/threads.h"

#include <algorithm>
#include <string>

#include "gradcoord/client/environment.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/kernels/threads.h"

namespace gradcoord {

absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal) {
  constexpr int kMaxThreads = 1024;
  const std::string text = Variable("GRADCOORD_THREADS");
  if (text.empty()) return std::optional<int>();
  const std::optional<int> threads = ParseInt(text);
  if (threads && *threads >= 1 && *threads <= kMaxThreads) return threads;
  return ToStatus({refusal, "GRADCOORD_THREADS is " + Quote(text) + "; it must be from 1 to " +
                                std::to_string(kMaxThreads)});
}

absl::StatusOr<int> LoneThreads() {
  const absl::StatusOr<std::optional<int>> chosen = ThreadsOverride(ErrorKind::kArgument);
  if (!chosen.ok()) return chosen.status();
  const int ranks = std::max(ParseInt(Variable("LOCAL_WORLD_SIZE")).value_or(1), 1);
  return chosen->value_or(kernels::ThreadShare(ranks, ranks));
}

}  // namespace gradcoord
