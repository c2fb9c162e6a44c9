#include "rounds/key_store.h"

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {

void KeyStore::Handle(int rank, const v1::KeyRequest& request, const Group& world) {
  if (const Error* failure = world.failure()) {
    return roster_.Send(rank, KeyReply(request.id(), *failure));
  }
  StopWaiting(rank);
  const std::string& key = request.key();
  std::optional<Error> error = AsError(CheckKey(key, request.value()));
  if (!error && request.has_value()) error = Set(rank, key, request.value());
  if (error) error->ranks = {rank};
  if (error || request.has_value()) return roster_.Send(rank, KeyReply(request.id(), error));
  if (const auto found = entries_.find(key); found != entries_.end()) {
    return roster_.Send(rank, found->second.message);
  }
  roster_.Send(rank, KeyReply(request.id(), std::nullopt, /*waiting=*/true));
  if (auto doom = world.NextError(rank)) return roster_.Send(rank, KeyReply(request.id(), doom));
  by_rank_[rank] = waits_.emplace(std::pair(key, rank), request.id()).first;
}

void KeyStore::FailWaits(const Group& world) {
  for (auto next = by_rank_.begin(); next != by_rank_.end();) {
    const auto [rank, wait] = *next++;
    const std::optional<Error> error = world.NextError(rank);
    if (!error) continue;
    roster_.Send(rank, KeyReply(wait->second, error));
    StopWaiting(rank);
  }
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
  for (auto next = waits_.lower_bound({key, 0});
       next != waits_.end() && next->first.first == key;) {
    const int waiter = (next++)->first.second;
    roster_.Send(waiter, message);
    StopWaiting(waiter);
  }
  return std::nullopt;
}

void KeyStore::StopWaiting(int rank) {
  if (const auto wait = by_rank_.extract(rank)) waits_.erase(wait.mapped());
}

Message KeyReply(uint64_t id, const std::optional<Error>& error, bool waiting) {
  auto message = NewMessage();
  message->mutable_key_reply()->set_id(id);
  message->mutable_key_reply()->set_waiting(waiting);
  if (error) proto::Encode(*error, *message->mutable_key_reply()->mutable_error());
  return message;
}

}  // namespace gradcoord::server
