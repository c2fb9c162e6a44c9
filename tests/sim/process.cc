#include "process.h"

#include <utility>

namespace gradcoord::sim {
namespace {

v1::Join Complete(v1::Join join, int number, Schedule& schedule) {
  join.set_incarnation(schedule.Bits() | 1);
  join.set_host("node" + std::to_string(number));
  join.set_pid(schedule.Between(100, 999));
  return join;
}

}  // namespace

Process::Process(v1::Join identity, int number, int latency_ms, bool patient, Site& site,
                 Schedule& schedule, bool watched)
    : identity_(Complete(std::move(identity), number, schedule)),
      latency_ms_(latency_ms),
      site_(site),
      schedule_(schedule),
      clock_offset_(schedule.Millis(0, 1000000)),
      reporter_(watched, [this] { return now(); }),
      session_(identity_, site.Addresses(), kTimeout, std::nullopt, patient, &reporter_) {}

std::string Process::Name() const { return identity_.job() + " " + identity_.host(); }

void Process::Receive(server::StreamId stream, const server::Message& message, uint64_t term) {
  Run([this, stream, message, term] {
    if (stream_ != stream) return;
    schedule_.Trace([&] {
      return site_.network().Name(stream) + " <- " +
             (message ? message->ShortDebugString() : "end");
    });
    if (message == nullptr) {
      stream_.reset();
      return session_.OnStreamClosed("the stream ended", now());
    }
    if (message->has_pulse()) answered_ = has_had_pulse_ = true;
    if (term != 0) term_ = term;
    handling_ = message;
    session_.OnMessage(*message, now());
  });
}

void Process::OnAnnounced(const Roster& roster, int /*rank*/, uint64_t /*term*/) {
  rosters_[roster.joined.epoch()] = &roster;
}

void Process::Tick() {
  if (running() && !frozen_) Pump();
}

void Process::Disturb(int& pauses_left) {
  if (!schedule_.OneIn(6)) return;
  schedule_.After(schedule_.Millis(0, 3 * latency_ms_), [this, &pauses_left] {
    if (!running() || schedule_.now() < calm_at_) return;
    // These would add to a coordinator's fault, or to a detour, and then nothing is promised.
    const bool steady = site_.climate().hosts == 1 && site_.climate().faults == 0;
    if (!steady && (site_.climate().partitions || !answered_ || site_.IsOver(term_))) return;
    if (steady && waiting_ && schedule_.OneIn(25) && pauses_left-- > 0) {
      calm_at_ = schedule_.now() + std::chrono::seconds(10);
      const bool freeze = schedule_.OneIn(2);
      schedule_.Count(freeze ? "fault: short freeze" : "fault: cut that neither end notices");
      return freeze ? Freeze(schedule_.Millis(100, 8000)) : Cut({}, {});
    }
    calm_at_ = schedule_.now() + std::chrono::milliseconds(600);
    const auto cut = [this](int notice_ms) {
      const Time noticed = schedule_.Millis(0, notice_ms);
      Cut(noticed, schedule_.Millis(0, 600));
    };
    const bool twice = steady && schedule_.OneIn(4);
    schedule_.Count(twice ? "fault: cut while reconnecting" : "fault: cut");
    cut(twice ? 30 : 300);
    if (twice) schedule_.After(schedule_.Millis(30, 100), [cut] { cut(30); });
  });
}

void Process::CutOff(Time duration) {
  cut_off_until_ = schedule_.now() + duration;
  const Time worker = schedule_.Millis(0, 2000);
  Cut(worker, schedule_.Millis(0, 300));
}

void Process::Freeze(Time duration) {
  if (std::exchange(frozen_, true)) return;
  schedule_.Trace([&] { return Name() + " freezes"; });
  schedule_.After(duration, [this, duration] {
    frozen_ = false;
    clock_offset_ -= duration;
    for (const auto& event : std::exchange(backlog_, {})) Run(event);
  });
}

void Process::Kill(bool closes_stream) {
  schedule_.Trace([&] { return Name() + " dies"; });
  killed_ = true;
  if (!closes_stream) return Cut(std::nullopt, std::nullopt);
  if (stream_) site_.network().Close(*stream_);
}

void Process::After(Time delay, std::function<void()> event) {
  schedule_.After(delay, [this, event = std::move(event)] { Run(event); });
}

client::Session& Process::StartCall() {
  waiting_ = true;
  return session_;
}

void Process::Cut(std::optional<Time> worker, std::optional<Time> coordinator) {
  if (stream_) site_.network().Cut(*stream_, worker, coordinator);
}

void Process::Run(const std::function<void()>& event) {
  if (!running()) return;
  if (frozen_) return backlog_.push_back(event);
  event();
  Pump();
  handling_ = nullptr;
}

// As client::Connection does after each event.
void Process::Pump() {
  session_.OnTick(now());
  client::Session::Output& output = session_.output();
  for (const client::Session::Action& action : output.actions) Perform(action);
  output.actions.clear();
  for (const Error& error : std::exchange(output.failures, {})) OnFailure(error);
  for (const StallWarning& warning : std::exchange(output.warnings, {})) {
    schedule_.Count("outcome: stall warning");
    OnWarning(warning);
  }
  for (const bool overdue : std::exchange(output.looks, {})) OnLook(overdue);
  if (!std::exchange(output.waits, {}).empty()) schedule_.Count("outcome: told why it waits");
  if (const std::optional<client::Answer> answer = session_.TakeAnswer()) {
    if (!std::exchange(waiting_, false)) return schedule_.Violate(Name() + " was answered twice");
    OnAnswer(test::Answer(*answer));
  }
  if (!session_.closed()) return;
  OnClosed(dismissed() && handling_->goodbye().error().kind() != v1::ERROR_KIND_UNAVAILABLE);
}

void Process::Perform(const client::Session::Action& action) {
  using Kind = client::Session::Action::Kind;
  if (stream_.has_value() == (action.kind == Kind::kOpen)) {
    return schedule_.Violate(Name() + " opened a second stream, or used a closed one");
  }
  Network& network = site_.network();
  if (action.kind == Kind::kSend) return network.Send(*stream_, action.message);
  answered_ = false;
  if (action.kind == Kind::kClose) return network.Close(*std::exchange(stream_, std::nullopt));
  stream_ = network.Open(*this, site_.Find(session_.target().address.ToString()));
  if (schedule_.now() < cut_off_until_) Cut(schedule_.Millis(1, 200), std::nullopt);
}

}  // namespace gradcoord::sim
