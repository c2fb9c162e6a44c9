#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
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
  const Message& For(int member, uint64_t sequence) const;  // Of a round that is kept.

  void StartAt(uint64_t sequence) { next_ = sequence; }  // Before the first Add.
  void Add(Messages messages);
  void DropBefore(uint64_t sequence);

 private:
  struct Answer {
    Messages messages;
    Reservation memory;
  };

  Budget& budget_;
  uint64_t next_ = 1;
  std::deque<Answer> kept_;
};

}  // namespace gradcoord::server
