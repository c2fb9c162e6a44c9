#include "rounds/history.h"

#include <string_view>
#include <utility>

namespace gradcoord::server {

void History::Add(Roster& roster, const Round& round, const Message& answer, Time now) {
  const Signature& signature = round.signature();
  const v1::Result& result = answer->result();
  const Time duration = now - round.since();
  const int rank = round.last_rank();
  status_.set_rounds(status_.rounds() + 1);
  if (status_.recent_rounds_size() == kRecent) {
    status_.mutable_recent_rounds()->DeleteSubrange(0, 1);
  }
  v1::GroupStatus::PastRound& past = *status_.add_recent_rounds();
  past.set_sequence(result.round().sequence());
  past.set_call(signature.call);
  past.set_tag(signature.tag);
  past.set_duration_us(duration.count());
  past.set_last_rank(rank);
  past.set_error(result.error().kind());
  if (!result.has_error()) {
    const uint64_t times = ++times_last_[rank];
    const uint64_t most = status_.usually_last_rounds();
    if (times > most || (times == most && rank < status_.usually_last_rank())) {
      status_.set_usually_last_rank(rank);
      status_.set_usually_last_rounds(times);
    }
  }

  Event event{.kind = Event::Kind::kRoundEnded,
              .job = roster.job(),
              .epoch = roster.epoch(),
              .call = signature.call,
              .whole_job = result.round().group().empty(),
              .duration = duration,
              .wait = round.last_entry() - round.since()};
  if (result.has_error()) event.error = Error{static_cast<ErrorKind>(result.error().kind())};
  if (result.has_step()) {
    event.step = {answer, &result.step()};
    event.step_number = signature.settings.step;
    event.has_loss = signature.call == std::string_view("finish_step");
  }
  roster.streams().Report(std::move(event));
}

}  // namespace gradcoord::server
