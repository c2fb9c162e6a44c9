#include "host.h"

#include <algorithm>
#include <utility>

#include "gradcoord/proto/convert.h"

namespace gradcoord::sim {

using server::StreamId;

Host::Host(int index, World world)
    : index_(index),
      world_(std::move(world)),
      schedule_(world_.schedule),
      network_(world_.network) {}

v1::StatusReply Host::Status(const std::string& job) const {
  v1::StatusRequest request;
  request.set_job(job);
  return coordinator_->Status(request, now());
}

void Host::Drain(const v1::DrainRequest& request, const DrainListener& listener) {
  if (!coordinator_ || frozen_) return;
  Run([&] {
    const v1::DrainReply reply = coordinator_->Drain(request, now());
    Trace("answers " + request.ShortDebugString() + " with " + reply.ShortDebugString());
    if (reply.has_error()) return schedule_.Count("outcome: drain refused");
    listener(reply, false);
    held_replies_.emplace(request.job(), [=] { listener(reply, true); });
  });
}

void Host::Tick() {
  if (!up_ || frozen_) return;
  Run([this] {
    if (store_client_) store_client_->Tick();
    if (coordinator_) coordinator_->OnTick(now());
  });
}

void Host::Boot() {
  Trace("starts");
  ++boot_;
  up_ = true;
  machine_down_ = false;
  clock_offset_ = schedule_.Millis(0, 1000000);
  if (world_.store != nullptr) {
    store_client_ = std::make_unique<StoreClient>(index_, boot_, static_cast<Owner&>(*this),
                                                  *world_.store, schedule_);
  } else {
    coordinator_ = std::make_unique<server::Coordinator>(world_.config);
    coordinator_->ExpectWorkers(now());
    term_ = boot_;
  }
}

void Host::Crash(bool machine_too) {
  Trace(machine_too ? "loses power" : "dies");
  up_ = false;
  machine_down_ = machine_too;
  term_ = 0;
  store_client_.reset();
  coordinator_.reset();
  held_replies_.clear();
  served_.clear();
  // What it had sent reaches some workers and not others.
  for (const StreamId stream : std::exchange(connected_, {})) {
    const std::optional<Time> noticed =
        machine_too ? std::nullopt : std::optional(schedule_.Millis(0, 100));
    const Time last_gasp = schedule_.OneIn(2) ? Time{} : std::chrono::milliseconds(30);
    schedule_.After(last_gasp, [=, this] { network_.Cut(stream, noticed, std::nullopt); });
  }
}

void Host::Stop() {
  if (store_client_) store_client_->GiveUp();
  Crash(false);
}

void Host::Freeze(Time duration, bool machine_too) {
  Trace("freezes");
  frozen_ = true;
  schedule_.After(duration, [=, this] {
    Trace("wakes");
    frozen_ = false;
    clock_offset_ -= duration;
    if (machine_too) paused_ += duration;
    for (const auto& event : std::exchange(backlog_, {})) Run(event);
  });
}

void Host::Hide(Filter workers) {
  Trace(workers ? "is cut off" : "is back in reach");
  hidden_from_ = std::move(workers);
  if (!hidden_from_) return;
  for (const StreamId stream : connected_) {
    if (hidden_from_(network_.endpoint(stream))) network_.Cut(stream, std::nullopt, std::nullopt);
  }
}

void Host::OnOpen(StreamId stream) {
  if (machine_down_ || (hidden_from_ && hidden_from_(network_.endpoint(stream)))) {
    return network_.Cut(stream, std::nullopt, std::nullopt);
  }
  if (!up_) return network_.Reply(stream, nullptr, 0);
  connected_.insert(stream);
  Run([this, stream] {
    if (!coordinator_) return Redirect(stream);
    served_.insert(stream);
    coordinator_->OnOpen(stream, now());
  });
}

void Host::OnMessage(StreamId stream, const Request& message) {
  if (!connected_.contains(stream)) return;
  Run([this, stream, message] {
    if (!served_.contains(stream)) return;
    Trace(schedule_.tracing() ? "<- " + network_.Name(stream) + ": " + message->ShortDebugString()
                              : "");
    network_.endpoint(stream).OnArrival(*message);
    coordinator_->OnMessage(stream, *message, now());
  });
}

void Host::OnClose(StreamId stream) {
  if (connected_.erase(stream) == 0) return;
  Run([this, stream] {
    if (served_.erase(stream) == 0) return;
    Trace("<- " + network_.Name(stream) + ": end");
    coordinator_->OnClose(stream, now());
  });
}

std::function<void(std::function<void()>)> Host::Runner() {
  return [this, boot = boot_](const std::function<void()>& event) {
    if (up_ && boot == boot_) Run(event);
  };
}

void Host::Lead(uint64_t term) {
  Trace("leads term " + std::to_string(term));
  v1::Leadership leadership;
  leadership.set_store(1);
  leadership.set_term(term_ = term);
  coordinator_ = std::make_unique<server::Coordinator>(world_.config, leadership);
  lease_held_ = true;
  coordinator_->BeginTakeover();
}

void Host::OnTaken(const std::string& job, const std::optional<Store::Entry>& entry) {
  Trace((entry ? "takes over " : "failed to take over ") + job);
  if (!entry) {
    return coordinator_->OnTaken(job, Error{ErrorKind::kUnavailable, "the store failed"}, now());
  }
  if (entry->version != 0) {
    const v1::JobRecord& record = entry->record;
    schedule_.Count(record.has_finished()             ? "outcome: finished job taken over"
                    : record.has_ended_unix_time_us() ? "outcome: post-mortem taken over"
                                                      : "outcome: job taken over");
    const Time ended(std::max(record.finished().unix_time_us(), record.ended_unix_time_us()));
    if (auto error = coordinator_->Restore(record, now(), world_.store->wall_clock() - ended)) {
      schedule_.Violate("the record of " + job + " was refused: " + error->message);
    }
  }
  coordinator_->OnTaken(job, std::nullopt, now());
}

void Host::StandDown() {
  Trace("stands down");
  coordinator_.reset();
  held_replies_.clear();
  term_ = 0;
  for (const StreamId stream : std::exchange(served_, {})) Redirect(stream);
}

void Host::OnStored(const std::string& job, const std::optional<Error>& failure) {
  Trace((failure ? "failed to store " : "has stored ") + job);
  coordinator_->OnStored(job, failure, now());
}

void Host::Run(const std::function<void()>& event) {
  if (frozen_) return backlog_.push_back(event);
  CheckLease();
  event();
  CheckLease();
  Flush();
}

void Host::CheckLease() {
  if (!coordinator_ || !store_client_ || lease_held_ == store_client_->has_lease()) return;
  lease_held_ = !lease_held_;
  Trace(lease_held_ ? "has its lease again" : "is without its lease");
  schedule_.Count(lease_held_ ? "outcome: lease regained" : "outcome: lease lapsed");
  coordinator_->SetLease(lease_held_, now());
}

void Host::Redirect(StreamId stream) {
  auto message = std::make_shared<v1::CoordinatorMessage>();
  v1::Goodbye& goodbye = *message->mutable_goodbye();
  proto::Encode(Error{ErrorKind::kUnavailable, "this is a standby"}, *goodbye.mutable_error());
  if (store_client_->leader() >= 0) {
    schedule_.Count("outcome: redirected");
    goodbye.set_leader(AddressOf(store_client_->leader()));
  }
  network_.Reply(stream, message, 0);
  network_.Reply(stream, nullptr, 0);
}

void Host::Flush() {
  if (!coordinator_) return;
  const server::Output output = std::exchange(coordinator_->output(), {});
  for (const server::Output::Notice& notice : output.notices) Trace("logs: " + notice.text);
  for (const auto& [stream, message] : output.sends) {
    Endpoint& endpoint = network_.endpoint(stream);
    if (!served_.contains(stream)) schedule_.Violate(network_.Name(stream) + " is closed");
    if (message->has_alarm()) endpoint.OnAlarmSent();
    if (message->has_joined()) {
      const v1::Join& who = endpoint.identity();
      endpoint.OnAnnounced(
          world_.rosters.Announce(who.job(), who.incarnation(), message->joined(), term_),
          message->joined().rank(), term_);
    }
    network_.Reply(stream, message, term_);
    if (!message->has_goodbye()) continue;
    served_.erase(stream);
    network_.Reply(stream, nullptr, term_);
  }
  for (server::Output::Write write : output.writes) {
    if (!store_client_) return schedule_.Violate("a coordinator with no store asks for a write");
    const Time wall_clock = world_.store->wall_clock();
    if (write.record && write.record->has_finished()) {
      write.record->mutable_finished()->set_unix_time_us(wall_clock.count());
    }
    if (write.record && write.record->has_ended_unix_time_us()) {
      write.record->set_ended_unix_time_us((wall_clock - write.age).count());
    }
    store_client_->Write(write);
  }
  for (const std::string& job : output.wanted) {
    schedule_.Count("outcome: job taken over on demand");
    store_client_->Take(job);
  }
  for (auto next = held_replies_.begin(); next != held_replies_.end();) {
    const auto held = next++;
    if (coordinator_->IsStored(held->first)) held_replies_.extract(held).mapped()();
  }
  world_.on_output(*this, output);
}

void Host::Trace(const std::string& what) const {
  schedule_.Trace([&] { return "host" + std::to_string(index_) + " " + what; });
}

}  // namespace gradcoord::sim
