#include "process.h"

#include <utility>

namespace gradcoord::sim {
namespace {

v1::Join Identity(const Plan& plan, int rank, int world_size, Schedule& schedule) {
  v1::Join join;
  join.set_job(plan.name);
  join.set_rank(rank);
  join.set_world_size(world_size);
  join.set_incarnation(schedule.Bits() | 1);
  join.set_host("node" + std::to_string(rank));
  join.set_pid(schedule.Between(100, 999));
  return join;
}

}  // namespace

Process::Process(Model& model, int rank, int world_size, Network& network, Schedule& schedule)
    : model_(model),
      rank_(rank),
      network_(network),
      schedule_(schedule),
      session_(Identity(model.plan(), rank, world_size, schedule), "sim:1", kTimeout),
      clock_offset_(schedule.Millis(0, 1000000)) {}

void Process::Tick() {
  if (running() && !frozen_) Pump();
}

void Process::Cut(std::optional<Time> worker, std::optional<Time> coordinator) {
  if (stream_) network_.Cut(*stream_, worker, coordinator);
}

void Process::CutOff(Time duration) {
  cut_off_until_ = schedule_.now() + duration;
  const Time worker = schedule_.Millis(0, 2000);
  Cut(worker, schedule_.Millis(0, 300));
}

void Process::Freeze(Time duration) {
  if (std::exchange(frozen_, true)) return;
  schedule_.Trace(
      [&] { return model_.plan().name + " rank " + std::to_string(rank_) + " freezes"; });
  schedule_.After(duration, [this, duration] {
    frozen_ = false;
    clock_offset_ -= duration;
    for (const auto& event : std::exchange(backlog_, {})) Run(event);
  });
}

void Process::Kill(bool closes_stream) {
  schedule_.Trace([&] { return model_.plan().name + " rank " + std::to_string(rank_) + " dies"; });
  killed_ = true;
  if (!closes_stream) return Cut(std::nullopt, std::nullopt);
  if (stream_) network_.Close(*stream_);
}

void Process::After(Time delay, std::function<void()> event) {
  schedule_.After(delay, [this, event = std::move(event)] { Run(event); });
}

void Process::Run(const std::function<void()>& event) {
  if (!running()) return;
  if (frozen_) return backlog_.push_back(event);
  event();
  Pump();
  in_result_ = false;
}

// As client::Connection does after each event.
void Process::Pump() {
  session_.OnTick(now());
  client::Session::Output& output = session_.output();
  for (const client::Session::Action& action : output.actions) Perform(action);
  output.actions.clear();
  for (const Error& error : std::exchange(output.failures, {})) OnFailure(error);
  if (!std::exchange(output.warnings, {}).empty()) schedule_.Count("outcome: stall warning");
  if (const std::optional<client::Answer> answer = session_.TakeAnswer()) OnAnswer(*answer);
}

void Process::Receive(server::StreamId stream, const server::Message& message, int formation) {
  Run([this, stream, message, formation] {
    if (stream_ != stream) return;
    if (message == nullptr) {
      stream_.reset();
      return session_.OnStreamClosed("the stream ended", now());
    }
    in_result_ = message->has_result();
    heard_formation_ = formation;
    session_.OnMessage(*message, now());
  });
}

void Process::Perform(const client::Session::Action& action) {
  using Kind = client::Session::Action::Kind;
  if (stream_.has_value() == (action.kind == Kind::kOpen)) {
    return model_.Violate(rank_, "opened a second stream, or used a closed one");
  }
  if (action.kind == Kind::kSend) return network_.Send(*stream_, action.message);
  if (action.kind == Kind::kClose) return network_.Close(*std::exchange(stream_, std::nullopt));
  stream_ = network_.Open({&model_, rank_, [this](auto stream, const auto& message, int formation) {
                             Receive(stream, message, formation);
                           }});
  if (schedule_.now() < cut_off_until_) Cut(schedule_.Millis(1, 200), std::nullopt);
}

}  // namespace gradcoord::sim
