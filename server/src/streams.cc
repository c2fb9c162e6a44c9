#include "streams.h"

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {

void Streams::Open(StreamId stream, Time now) {
  unbound_[stream] = now;
  open_[stream] = {};
}

void Streams::Bind(StreamId stream, Binding binding) {
  unbound_.erase(stream);
  open_[stream] = binding;
}

void Streams::Forget(StreamId stream) {
  unbound_.erase(stream);
  open_.erase(stream);
}

const Streams::Binding* Streams::Find(StreamId stream) const {
  const auto found = open_.find(stream);
  return found == open_.end() ? nullptr : &found->second;
}

v1::CoordinatorMessage& Streams::SendNew(StreamId stream) {
  const auto message = NewMessage();
  Send(stream, message);
  return *message;
}

void Streams::Dismiss(StreamId stream, const std::optional<Error>& error) {
  v1::Goodbye& goodbye = *SendNew(stream).mutable_goodbye();
  if (error) proto::Encode(*error, *goodbye.mutable_error());
  Forget(stream);
}

void Streams::Info(const std::string& text) {
  output_.notices.push_back({false, Printable(text, limits::kErrorBytes)});
}

void Streams::Warn(const std::string& text) {
  output_.notices.push_back({true, Printable(text, limits::kErrorBytes)});
}

void Streams::Warn(const std::string& job, uint64_t epoch, const Error& error) {
  Warn(std::string(ErrorKindName(error.kind)) + ": " + error.message);
  Report({Event::Kind::kRefusal, job, epoch, error});
}

Message ErrorResult(const v1::RoundId& round, const Error& error) {
  auto message = NewMessage();
  *message->mutable_result()->mutable_round() = round;
  proto::Encode(error, *message->mutable_result()->mutable_error());
  return message;
}

}  // namespace gradcoord::server
