#include "network.h"

#include <algorithm>
#include <utility>

namespace gradcoord::sim {

using server::StreamId;

StreamId Network::Open(Endpoint endpoint) {
  const StreamId id = streams_.size();
  Stream& stream = streams_.emplace_back(Stream{std::move(endpoint)});
  schedule_.At(Arrival(stream, stream.last_up), [this, id] {
    if (streams_[id].cut) return;
    streams_[id].served = true;
    coordinator_.OnOpen(id, schedule_.now());
    Flush();
  });
  return id;
}

void Network::Send(StreamId id, const Request& message) {
  Up(id, message);
  if (schedule_.OneIn(25)) {
    schedule_.Count("fault: repeated request");
    Up(id, message);
  }
  if (!message->has_contribution()) return;
  std::vector<Request>& earlier = streams_[id].contributions;
  if (!earlier.empty() && schedule_.OneIn(12)) {
    const Request& old = earlier[schedule_.Bits() % earlier.size()];
    const bool stale =
        old->contribution().round().epoch() < message->contribution().round().epoch();
    schedule_.Count(stale ? "fault: request of an old epoch" : "fault: request of an old round");
    Up(id, old);
  }
  earlier.push_back(message);
}

void Network::Close(StreamId id) {
  schedule_.At(Arrival(streams_[id], streams_[id].last_up), [this, id] {
    if (!streams_[id].cut) CloseAtCoordinator(id);
  });
}

void Network::Cut(StreamId id, std::optional<Time> worker, std::optional<Time> coordinator) {
  schedule_.Trace([&] { return Name(id) + " is cut"; });
  streams_[id].cut = true;
  if (worker) schedule_.After(*worker, [this, id] { streams_[id].endpoint.receive(id, {}, 0); });
  if (coordinator) schedule_.After(*coordinator, [this, id] { CloseAtCoordinator(id); });
}

void Network::Tick() {
  coordinator_.OnTick(schedule_.now());
  Flush();
}

Time Network::Arrival(const Stream& stream, Time& last) {
  const int most = schedule_.OneIn(30) ? 100 : stream.endpoint.model->plan().latency_ms;
  return last = std::max(last, schedule_.now() + schedule_.Millis(0, most));
}

void Network::Up(StreamId id, const Request& message) {
  schedule_.At(Arrival(streams_[id], streams_[id].last_up), [this, id, message] {
    const Stream& stream = streams_[id];
    if (stream.cut && message->has_contribution()) schedule_.Count("fault: lost request");
    if (stream.cut || !stream.served) return;
    schedule_.Trace([&] { return Name(id) + " -> " + message->ShortDebugString(); });
    if (message->has_contribution()) {
      stream.endpoint.model->OnArrival(stream.endpoint.rank, message->contribution().round());
    }
    coordinator_.OnMessage(id, *message, schedule_.now());
    Flush();
  });
}

void Network::Down(StreamId id, const server::Message& message) {
  const int formation = streams_[id].endpoint.model->formation();
  schedule_.At(Arrival(streams_[id], streams_[id].last_down), [this, id, message, formation] {
    if (streams_[id].cut) {
      if (message && message->has_result()) schedule_.Count("fault: lost result");
      if (message && message->has_inquiry()) schedule_.Count("fault: lost inquiry");
      if (message && message->has_alarm()) schedule_.Count("fault: lost alarm");
      return;
    }
    schedule_.Trace(
        [&] { return Name(id) + " <- " + (message ? message->ShortDebugString() : "end"); });
    streams_[id].endpoint.receive(id, message, formation);
  });
}

void Network::CloseAtCoordinator(StreamId id) {
  if (!std::exchange(streams_[id].served, false)) return;
  schedule_.Trace([&] { return Name(id) + " -> end"; });
  coordinator_.OnClose(id, schedule_.now());
  Flush();
}

void Network::Flush() {
  server::Output& output = coordinator_.output();
  // A reconnecting rank is sent Joined alone; a new epoch's ranks all get it at once.
  int joined = 0;
  for (const auto& [id, message] : output.sends) {
    if (message->has_joined() && ++joined == 2) streams_[id].endpoint.model->OnFormed();
  }
  for (const auto& [id, message] : output.sends) {
    Stream& stream = streams_[id];
    Model& model = *stream.endpoint.model;
    if (!stream.served) model.Violate(stream.endpoint.rank, "was sent to on a closed stream");
    if (message->has_alarm()) model.OnAlarmSent();
    Down(id, message);
    if (message->has_goodbye()) {
      stream.served = false;
      Down(id, nullptr);
    } else if (message->has_result() || message->has_alarm() || message->has_inquiry() ||
               message->has_key_reply() || message->has_key_value()) {
      stream.replies.push_back(message);
      if (!schedule_.OneIn(15)) continue;
      schedule_.Count("fault: repeated reply");
      Down(id, stream.replies[schedule_.Bits() % stream.replies.size()]);
    }
  }
  output.sends.clear();
  output.notices.clear();
}

std::string Network::Name(StreamId id) const {
  const Endpoint& endpoint = streams_[id].endpoint;
  return endpoint.model->plan().name + " rank " + std::to_string(endpoint.rank) + " stream " +
         std::to_string(id);
}

}  // namespace gradcoord::sim
