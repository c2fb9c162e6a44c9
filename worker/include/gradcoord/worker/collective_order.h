#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <utility>

#include "gradcoord/worker/group.h"

namespace gradcoord {

// Keeps a group's ranks out of different collectives of their engine, which would end a process,
// hang, or mix unrelated tensors. The caller owns it. One call at a time, from any thread.
//
// All ranks have seen the same collectives, so all expect the same one next: that which came at
// this point of a step with the same beginning, or else that which first followed the last two. A
// rank that is to enter it just goes on. Any other waits in a round, which passes if every rank is
// to enter that one. So a step that repeats the last makes no round.
class CollectiveOrder {
 public:
  explicit CollectiveOrder(Group group) : group_(std::move(group)) {}

  // Before each collective that all the group's ranks run. `mode` is anything else that decides
  // which comes next, and is the same on all. OrderError if they differ.
  absl::Status Enter(std::string_view name, int mode = 0);

  // Enters it if that takes no round, and says whether it did.
  bool TryEnter(std::string_view name, int mode = 0);

  // Between steps, on every rank. The next then begins as the last did.
  void EndStep();

  // After a failure, which may have stopped ranks at different places. Every rank calls it.
  void Forget();

 private:
  Group group_;
  std::array<uint64_t, 2> last_{};
  uint64_t step_ = 0;  // A hash of all that this step has entered.
  std::map<std::pair<std::array<uint64_t, 2>, int>, uint64_t> after_two_;
  std::map<std::pair<uint64_t, int>, uint64_t> exceptions_;  // By that hash.
};

}  // namespace gradcoord
