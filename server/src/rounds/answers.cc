#include "rounds/answers.h"

#include <utility>

#include "gradcoord/core/check.h"

namespace gradcoord::server {

const Message& Answers::For(int member, uint64_t sequence) const {
  GRADCOORD_CHECK(sequence < next_ && next_ - sequence <= kept_.size());
  return Of(kept_[kept_.size() - (next_ - sequence)].messages, member);
}

void Answers::Add(Messages messages) {
  Reservation memory(budget_);
  for (const Message& message : messages) memory.Force(message->ByteSizeLong());
  kept_.push_back({std::move(messages), std::move(memory)});
  ++next_;
}

void Answers::DropBefore(uint64_t sequence) {
  while (kept_.size() > next_ - sequence) kept_.pop_front();
}

}  // namespace gradcoord::server
