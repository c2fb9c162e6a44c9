#include "rounds/history.h"

#include <string_view>
#include <utility>

namespace gradcoord::server {

void History::Add(uint64_t sequence, const Round& round, const Message& answer,
                  std::optional<ErrorKind> error, Time now) {
  const Signature& signature = round.signature();
  const Time duration = now - round.since();
  ++rounds_;
  if (!error) ++times_last_[round.last_rank()];
  if (recent_.size() == kRecent) recent_.pop_front();
  recent_.push_back({sequence, signature.call, signature.tag, duration, round.last_rank(), error});

  if (!roster_.streams().watched()) return;
  Event event{.kind = Event::Kind::kRoundEnded,
              .job = roster_.job(),
              .epoch = roster_.epoch(),
              .call = signature.call,
              .whole_job = whole_job_,
              .duration = duration,
              .wait = round.last_entry() - round.since(),
              .last_rank = round.last_rank()};
  if (error) event.error = Error{*error};
  if (answer->result().has_step()) {
    event.step = {answer, &answer->result().step()};
    event.step_number = signature.settings.step;
    event.has_loss = signature.call == std::string_view("finish_step");
  }
  roster_.streams().Report(std::move(event));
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
