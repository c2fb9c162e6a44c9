#include "rounds/key_store.h"

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {

void KeyStore::Handle(int rank, const v1::KeyRequest& request) {
  StopWaiting(rank);
  const std::string& key = request.key();
  std::optional<Error> error = AsError(CheckKey(key, request.value()));
  if (!error && request.has_value()) error = Set(rank, key, request.value());
  if (error) {
    error->ranks = {rank};
    return roster_.Send(rank, KeyError(request.id(), *error));
  }
  if (request.has_value()) return Reply(rank, request.id(), /*waiting=*/false);
  if (const auto found = entries_.find(key); found != entries_.end()) {
    return roster_.Send(rank, found->second.message);
  }
  waits_[rank] = {key, request.id()};
  waiters_.emplace(key, rank);
  Reply(rank, request.id(), /*waiting=*/true);
}

std::vector<int> KeyStore::WaitingRanks() const {
  std::vector<int> ranks;
  ranks.reserve(waits_.size());
  for (const auto& [rank, wait] : waits_) ranks.push_back(rank);
  return ranks;
}

void KeyStore::FailWait(int rank, const Error& error) {
  const auto found = waits_.find(rank);
  if (found != waits_.end()) roster_.Send(rank, KeyError(found->second.id, error));
  StopWaiting(rank);
}

std::optional<Error> KeyStore::Set(int rank, const std::string& key, const std::string& value) {
  if (const auto found = entries_.find(key); found != entries_.end()) {
    if (found->second.message->key_value().value() == value) return std::nullopt;
    return ArgumentError("the key " + Quote(key) + " was already set to another value, by " +
                         roster_.Name(found->second.rank) + ". A key is set once in an epoch.");
  }
  if (auto error = memory_.Grow(kEntryBytes + 2 * key.size() + value.size())) {
    return ArgumentError("the key " + Quote(key) + " was not set: " + error->message);
  }
  auto message = NewMessage();
  message->mutable_key_value()->set_epoch(roster_.epoch());
  message->mutable_key_value()->set_key(key);
  message->mutable_key_value()->set_value(value);
  entries_[key] = {message, rank};
  for (auto next = waiters_.lower_bound({key, 0}); next != waiters_.end() && next->first == key;) {
    const int waiter = (next++)->second;
    roster_.Send(waiter, message);
    StopWaiting(waiter);
  }
  return std::nullopt;
}

void KeyStore::Reply(int rank, uint64_t id, bool waiting) {
  auto message = NewMessage();
  message->mutable_key_reply()->set_id(id);
  message->mutable_key_reply()->set_waiting(waiting);
  roster_.Send(rank, std::move(message));
}

void KeyStore::StopWaiting(int rank) {
  const auto found = waits_.find(rank);
  if (found == waits_.end()) return;
  waiters_.erase({found->second.key, rank});
  waits_.erase(found);
}

Message KeyError(uint64_t id, const Error& error) {
  auto message = NewMessage();
  message->mutable_key_reply()->set_id(id);
  proto::Encode(error, *message->mutable_key_reply()->mutable_error());
  return message;
}

}  // namespace gradcoord::server
