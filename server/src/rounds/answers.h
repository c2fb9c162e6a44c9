#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "budget.h"
#include "gradcoord/server/coordinator.h"

namespace gradcoord::server {

// The answers of a group's ended rounds, for members that are late or ask again. Its Group owns it.
// Not thread-safe.
//
// Those that it keeps are of consecutive rounds, the last of which is next() - 1.
class Answers {
 public:
  // One message for all members, or one for each.
  using Messages = std::vector<Message>;
  static const Message& Of(const Messages& messages, int member) {
    return messages[messages.size() == 1 ? 0 : member];
  }

  explicit Answers(Budget& budget) : budget_(budget) {}

  uint64_t next() const { return next_; }  // The first round that has no answer.
  size_t kept() const { return kept_.size(); }
  // Of a round that is kept.
  const Message& For(int member, uint64_t sequence) const {
    return Of(kept_.at(sequence).messages, member);
  }

  void StartAt(uint64_t sequence) { next_ = sequence; }  // Before the first Add.
  void DropBefore(uint64_t sequence) { kept_.erase(kept_.begin(), kept_.lower_bound(sequence)); }

  void Add(Messages messages) {
    Reservation memory(budget_);
    for (const Message& message : messages) memory.Force(message->ByteSizeLong());
    kept_.emplace(next_++, Answer{std::move(messages), std::move(memory)});
  }

 private:
  struct Answer {
    Messages messages;
    Reservation memory;
  };

  Budget& budget_;
  uint64_t next_ = 1;
  std::map<uint64_t, Answer> kept_;  // By sequence.
};

}  // namespace gradcoord::server
