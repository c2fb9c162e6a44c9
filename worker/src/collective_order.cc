#include "gradcoord/worker/collective_order.h"

#include "gradcoord/core/limits.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"

namespace gradcoord {

absl::Status CollectiveOrder::Enter(std::string_view name, int mode) {
  constexpr size_t kMostKnown = size_t{1} << 16;
  if (next_.size() >= kMostKnown) next_.clear();
  const uint64_t collective = sketch::HashName(name);
  uint64_t& expected = next_[{last_, mode}];
  if (expected != collective) {
    if (absl::Status status = group_.Barrier(Printable(name, limits::kNameBytes)); !status.ok()) {
      return status;
    }
    expected = collective;
  }
  // With its mode: sums follow a window's last backward, and not the earlier ones.
  last_ = {last_[1], collective + mode};
  return absl::OkStatus();
}

void CollectiveOrder::Forget() {
  last_ = {};
  next_.clear();
}

}  // namespace gradcoord
