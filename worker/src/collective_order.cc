#include "gradcoord/worker/collective_order.h"

#include "gradcoord/core/limits.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"

namespace gradcoord {

absl::Status CollectiveOrder::Enter(std::string_view name, int mode) {
  if (TryEnter(name, mode)) return absl::OkStatus();
  absl::Status status = group_.Barrier(Printable(name, limits::kNameBytes));
  if (!status.ok()) return status;
  constexpr size_t kMostKnown = size_t{1} << 16;
  if (after_two_.size() + exceptions_.size() >= kMostKnown) Forget();
  const uint64_t collective = sketch::HashName(name);
  after_two_.try_emplace({last_, mode}, collective);
  exceptions_[{step_, mode}] = collective;
  TryEnter(name, mode);
  return status;
}

bool CollectiveOrder::TryEnter(std::string_view name, int mode) {
  const uint64_t collective = sketch::HashName(name);
  if (const auto exact = exceptions_.find({step_, mode}); exact != exceptions_.end()) {
    if (exact->second != collective) return false;
  } else if (const auto usual = after_two_.find({last_, mode});
             usual == after_two_.end() || usual->second != collective) {
    return false;
  }
  // With its mode: sums follow a window's last backward, and not the earlier ones.
  last_ = {last_[1], collective + mode};
  step_ = sketch::Mix(step_ + collective);
  return true;
}

void CollectiveOrder::EndStep() {
  last_ = {};
  step_ = 0;
}

void CollectiveOrder::Forget() {
  EndStep();
  after_two_.clear();
  exceptions_.clear();
}

}  // namespace gradcoord
