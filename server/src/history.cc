#include "history.h"

#include <utility>

namespace gradcoord::server {

void History::Add(Entry entry) {
  ++rounds_;
  if (!entry.error) ++times_last_[entry.last_rank];
  if (recent_.size() == kRecent) recent_.pop_front();
  recent_.push_back(std::move(entry));
}

void History::Report(v1::GroupStatus& status) const {
  status.set_rounds(rounds_);
  for (const Entry& entry : recent_) {
    v1::GroupStatus::PastRound& round = *status.add_recent_rounds();
    round.set_sequence(entry.sequence);
    round.set_call(entry.call);
    round.set_tag(entry.tag);
    round.set_duration_us(entry.duration.count());
    round.set_last_rank(entry.last_rank);
    if (entry.error) round.set_error(static_cast<v1::ErrorKind>(*entry.error));
  }
  for (const auto& [rank, times] : times_last_) {
    const uint64_t most = status.usually_last_rounds();
    if (times > most || (times == most && rank < status.usually_last_rank())) {
      status.set_usually_last_rank(rank);
      status.set_usually_last_rounds(times);
    }
  }
}

}  // namespace gradcoord::server
