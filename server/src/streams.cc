#include "streams.h"

#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {

void Streams::Bind(StreamId stream, Binding binding) {
  unbound_.erase(stream);
  bound_[stream] = binding;
}

void Streams::Forget(StreamId stream) {
  unbound_.erase(stream);
  bound_.erase(stream);
}

const Streams::Binding* Streams::Find(StreamId stream) const {
  const auto found = bound_.find(stream);
  return found == bound_.end() ? nullptr : &found->second;
}

void Streams::Send(StreamId stream, Message message) {
  output_.sends.push_back({stream, std::move(message)});
}

void Streams::Dismiss(StreamId stream, const std::optional<Error>& error) {
  auto message = NewMessage();
  v1::Goodbye& goodbye = *message->mutable_goodbye();
  if (error) proto::Encode(*error, *goodbye.mutable_error());
  Send(stream, std::move(message));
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
  output_.notices.back().error = error;
  Report({Event::Kind::kRefusal, job, epoch, error});
}

void Streams::Report(Event event) {
  if (watched_) output_.events.push_back(std::move(event));
}

Message ErrorResult(const v1::RoundId& round, const Error& error) {
  auto message = NewMessage();
  *message->mutable_result()->mutable_round() = round;
  proto::Encode(error, *message->mutable_result()->mutable_error());
  return message;
}

Message AlarmMessage(v1::Alarm::Scope scope, const v1::RoundId& round, const v1::Error& error) {
  auto message = NewMessage();
  v1::Alarm& alarm = *message->mutable_alarm();
  alarm.set_scope(scope);
  *alarm.mutable_round() = round;
  *alarm.mutable_error() = error;
  return message;
}

}  // namespace gradcoord::server
