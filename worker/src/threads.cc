#include "gradcoord/worker/threads.h"

#include <cstdlib>
#include <string>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"

namespace gradcoord {

absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal) {
  constexpr int kMaxThreads = 1024;
  const char* text = std::getenv("GRADCOORD_THREADS");
  if (text == nullptr || Trim(text).empty()) return std::optional<int>();
  const std::optional<int> threads = ParseInt(text);
  if (threads && *threads >= 1 && *threads <= kMaxThreads) return threads;
  return ToStatus({refusal, "GRADCOORD_THREADS is " + Quote(text) + "; it must be from 1 to " +
                                std::to_string(kMaxThreads)});
}

}  // namespace gradcoord
