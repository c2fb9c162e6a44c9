#include "network.h"

#include <algorithm>

namespace gradcoord::sim {

using server::StreamId;

StreamId Network::Open(Endpoint& endpoint, Listener& listener) {
  const StreamId id = streams_.size();
  Stream& stream = streams_.emplace_back(Stream{&endpoint, &listener});
  schedule_.At(Arrival(stream, stream.last_up), [this, id] {
    if (!streams_[id].cut) streams_[id].listener->OnOpen(id);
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
    if (!streams_[id].cut) streams_[id].listener->OnClose(id);
  });
}

void Network::Reply(StreamId id, const server::Message& message, uint64_t term) {
  Down(id, message, term);
  if (message && (message->has_result() || message->has_alarm() || message->has_inquiry() ||
                  message->has_key_reply() || message->has_key_value())) {
    std::vector<server::Message>& replies = streams_[id].replies;
    replies.push_back(message);
    if (!schedule_.OneIn(15)) return;
    schedule_.Count("fault: repeated reply");
    Down(id, replies[schedule_.Bits() % replies.size()], term);
  }
}

void Network::Cut(StreamId id, std::optional<Time> worker, std::optional<Time> coordinator) {
  schedule_.Trace([&] { return Name(id) + " is cut"; });
  streams_[id].cut = true;
  if (worker) schedule_.After(*worker, [this, id] { endpoint(id).Receive(id, nullptr, 0); });
  if (coordinator)
    schedule_.After(*coordinator, [this, id] { streams_[id].listener->OnClose(id); });
}

std::string Network::Name(StreamId id) const {
  return endpoint(id).Name() + " stream " + std::to_string(id);
}

Time Network::Arrival(const Stream& stream, Time& last) {
  const int most = schedule_.OneIn(30) ? 100 : stream.endpoint->latency_ms();
  return last = std::max(last, schedule_.now() + schedule_.Millis(0, most));
}

void Network::Up(StreamId id, const Request& message) {
  schedule_.At(Arrival(streams_[id], streams_[id].last_up), [this, id, message] {
    if (!streams_[id].cut) return streams_[id].listener->OnMessage(id, message);
    if (message->has_contribution()) schedule_.Count("fault: lost request");
  });
}

void Network::Down(StreamId id, const server::Message& message, uint64_t term) {
  schedule_.At(Arrival(streams_[id], streams_[id].last_down), [this, id, message, term] {
    if (!streams_[id].cut) return endpoint(id).Receive(id, message, term);
    if (message && message->has_result()) schedule_.Count("fault: lost result");
    if (message && message->has_inquiry()) schedule_.Count("fault: lost inquiry");
    if (message && message->has_alarm()) schedule_.Count("fault: lost alarm");
  });
}

}  // namespace gradcoord::sim
