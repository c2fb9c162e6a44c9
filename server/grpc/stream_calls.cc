#include "stream_calls.h"

#include <deque>
#include <optional>
#include <utility>

#include "gradcoord/access/grpc.h"

namespace gradcoord::server {
namespace {

// A stream is not read while this much waits to be written to it, so a slow reader costs only so
// much memory, and is in the end evicted as silent.
constexpr size_t kBacklogBytes = size_t{1} << 20;
constexpr size_t kMessageOverheadBytes = 1024;
constexpr int kAcceptsPosted = 32;

size_t CostOf(const grpc::ByteBuffer& bytes) { return bytes.Length() + kMessageOverheadBytes; }

grpc::ByteBuffer Serialise(const v1::CoordinatorMessage& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

}  // namespace

struct StreamCalls::Stream {
  StreamId id = 0;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> call{&context};
  Tag accepted, read, written;
  grpc::ByteBuffer incoming;
  std::deque<grpc::ByteBuffer> outgoing;
  size_t backlog_bytes = 0;
  bool reading = false;
  bool writing = false;  // Or finishing.
  bool finished = false;
  std::optional<access::Pass> pass;  // If it was admitted.
  std::optional<std::string> job;    // That it has asked to join.
  std::optional<Time> closing_since;
  grpc::Status status;  // What it finishes with.

  bool is_open() const { return pass && !closing_since; }
};

StreamCalls::StreamCalls(const Serving& serving)
    : serving_(serving), generation_(serving.gate.generation()) {}

StreamCalls::~StreamCalls() = default;

void StreamCalls::Start() {
  for (int i = 0; i < kAcceptsPosted; ++i) Accept();
}

void StreamCalls::Tick() {
  if (const uint64_t now = serving_.gate.generation(); std::exchange(generation_, now) != now) {
    RenewPasses();
  }
  for (const auto& [id, stream] : streams_) {
    if (stream->closing_since && serving_.now - *stream->closing_since > kLinger) {
      stream->context.TryCancel();
    }
  }
}

void StreamCalls::RenewPasses() {
  for (const auto& [id, stream] : streams_) {
    if (!stream->is_open()) continue;
    const absl::StatusOr<access::Pass> pass = serving_.gate.Renew(*stream->pass);
    const absl::Status status =
        pass.ok() && stream->job ? pass->Check(*stream->job) : pass.status();
    if (status.ok()) {
      stream->pass = *pass;
    } else {
      Refuse(*stream, status);
      Flush();
    }
  }
}

void StreamCalls::Accept() {
  const StreamId id = ++last_stream_;
  Stream* stream = (streams_[id] = std::make_unique<Stream>()).get();
  stream->id = id;
  stream->accepted = [this, stream](bool ok) { OnAccepted(*stream, ok); };
  stream->read = [this, stream](bool ok) { OnRead(*stream, ok); };
  stream->written = [this, stream](bool ok) { OnWritten(*stream, ok); };
  serving_.service.RequestAttach(&stream->context, &stream->call, &serving_.queue, &serving_.queue,
                                 &stream->accepted);
}

void StreamCalls::OnAccepted(Stream& stream, bool ok) {
  Accept();
  if (!ok) {
    stream.finished = true;
  } else if (auto pass = access::Admit(serving_.gate, stream.context); pass.ok()) {
    stream.pass = *std::move(pass);
    ++workers_;
    serving_.host.coordinator().OnOpen(stream.id, serving_.now);
  } else {
    stream.status = access::ToGrpc(pass.status());
    serving_.host.OnRefused(stream.context.peer(), pass.status(), serving_.now);
  }
  if (!stream.pass) stream.closing_since = serving_.now;
  Settle(stream);
}

void StreamCalls::OnRead(Stream& stream, bool ok) {
  using Traits = grpc::SerializationTraits<v1::WorkerMessage>;
  stream.reading = false;
  if (stream.closing_since) {
    // It has had its Goodbye.
  } else if (!ok) {
    serving_.host.coordinator().OnClose(stream.id, serving_.now);
    stream.closing_since = serving_.now;
  } else if (v1::WorkerMessage message; Traits::Deserialize(&stream.incoming, &message).ok()) {
    OnMessage(stream, message);
  } else {
    serving_.host.coordinator().OnUnparsable(stream.id, serving_.now);
  }
  Settle(stream);
}

void StreamCalls::OnMessage(Stream& stream, const v1::WorkerMessage& message) {
  if (message.has_join()) {
    const absl::Status status = stream.pass->Check(message.join().job());
    if (!status.ok()) return Refuse(stream, status);
    stream.job = message.join().job();
  }
  serving_.host.OnMessage(stream.id, message, serving_.now);
}

void StreamCalls::Refuse(Stream& stream, const absl::Status& reason) {
  serving_.host.OnRefused(stream.context.peer(), reason, serving_.now);
  const Error error = {ErrorKind::kAuth,
                       "the coordinator refused this call: " + std::string{reason.message()}};
  serving_.host.coordinator().Dismiss(stream.id, error, serving_.now);
}

void StreamCalls::OnWritten(Stream& stream, bool ok) {
  stream.writing = false;
  if (!stream.finished) {
    stream.backlog_bytes -= CostOf(stream.outgoing.front());
    stream.outgoing.pop_front();
  }
  if (!ok) {
    // Reading goes on, so that a Leave sent just before the peer went away still counts.
    stream.outgoing.clear();
    stream.backlog_bytes = 0;
  }
  Settle(stream);
}

// After an event of `stream`: starts what can start, and frees the stream when it is done.
void StreamCalls::Settle(Stream& stream) {
  Flush();
  Write(stream);
  if (!stream.reading && !stream.closing_since && stream.backlog_bytes < kBacklogBytes) {
    stream.reading = true;
    stream.call.Read(&stream.incoming, &stream.read);
  }
  if (!stream.finished || stream.reading || stream.writing) return;
  if (stream.pass) --workers_;
  streams_.erase(StreamId{stream.id});
}

void StreamCalls::Queue(Stream& stream, const grpc::ByteBuffer& bytes, bool last) {
  stream.outgoing.push_back(bytes);
  stream.backlog_bytes += CostOf(bytes);
  if (last) stream.closing_since = serving_.now;
  Write(stream);
}

void StreamCalls::Write(Stream& stream) {
  if (stream.writing || stream.finished) return;
  if (!stream.outgoing.empty()) {
    stream.writing = true;
    stream.call.Write(stream.outgoing.front(), &stream.written);
  } else if (stream.closing_since) {
    stream.writing = stream.finished = true;
    stream.call.Finish(stream.status, &stream.written);
  }
}

void StreamCalls::Flush() {
  std::vector<Output::Send>& sends = serving_.host.coordinator().output().sends;
  const v1::CoordinatorMessage* serialised = nullptr;
  grpc::ByteBuffer bytes;
  for (const Output::Send& send : sends) {
    if (send.message.get() != serialised) {
      serialised = send.message.get();
      bytes = Serialise(*serialised);
    }
    Queue(*streams_.at(send.stream), bytes, send.message->has_goodbye());
  }
  sends.clear();
  serving_.host.Drain();
}

void StreamCalls::DismissAll(const Message& goodbye) {
  const grpc::ByteBuffer bytes = Serialise(*goodbye);
  for (const auto& [id, stream] : streams_) {
    if (stream->is_open()) Queue(*stream, bytes, /*last=*/true);
  }
}

}  // namespace gradcoord::server
