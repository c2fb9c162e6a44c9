#include "stream_calls.h"

#include <algorithm>
#include <cstddef>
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
constexpr Time kSweepInterval = std::chrono::seconds(1);
constexpr size_t kArenaBytes = 2048;  // A step's message fits.

// A larger message is postponed, until so many bytes wait.
constexpr size_t kSmallMessageBytes = size_t{8} << 10;
constexpr size_t kPostponedBytes = size_t{64} << 20;

// In gRPC 1.51, starting a read sends a window update at once. That wakes a rank which only
// waits for its result, and costs a third of its contribution. After the result it costs nothing.
// So the next read waits for any reply, or else about as long as it takes to serve each worker
// once.
constexpr Time kRestPerWorker = std::chrono::microseconds(40);
constexpr int kRestsInSilence = 10;

size_t CostOf(const grpc::Slice& bytes) { return bytes.size() + kMessageOverheadBytes; }

}  // namespace

struct StreamCalls::Stream {
  StreamId id = 0;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> call{&context};
  Tag accepted, read, written;
  grpc::ByteBuffer incoming;
  std::deque<grpc::Slice> outgoing;
  size_t backlog_bytes = 0;
  bool due = false;      // It is listed, or one thread is starting its operations.
  bool reading = false;  // Or its message is postponed.
  bool writing = false;  // Or finishing.
  bool finished = false;
  std::optional<access::Pass> pass;  // If it was admitted.
  std::optional<std::string> job;    // That it has asked to join.
  Time postponed_at{};
  std::optional<Time> rests_until;  // It has contributed, and is not read meanwhile.
  std::optional<Time> closing_since;
  grpc::Status status;  // What it finishes with.

  bool is_open() const { return pass && !closing_since; }
};

StreamCalls::StreamCalls(const Serving& serving, Time silence_timeout)
    : serving_(serving),
      longest_rest_(silence_timeout / kRestsInSilence),
      generation_(serving.gate.generation()) {
  for (int i = 0; i < kAcceptsPosted; ++i) Accept();
}

StreamCalls::~StreamCalls() = default;

void StreamCalls::Tick() {
  if (const uint64_t now = serving_.gate.generation(); std::exchange(generation_, now) != now) {
    RenewPasses();
  }
  for (; !rests_.empty() && rests_.front().first <= serving_.now; rests_.pop_front()) {
    const auto found = streams_.find(rests_.front().second);
    if (found == streams_.end() || found->second->rests_until != rests_.front().first) continue;
    found->second->rests_until.reset();
    MarkDue(*found->second);
  }
  if (serving_.now < next_sweep_) return;
  next_sweep_ = serving_.now + kSweepInterval;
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
  const size_t bytes = ok ? stream.incoming.Length() : 0;
  if (bytes <= kSmallMessageBytes) return HandleRead(stream, ok);
  stream.postponed_at = serving_.now;
  postponed_.push_back(&stream);
  postponed_bytes_ += bytes;
  while (postponed_bytes_ > kPostponedBytes) HandlePostponed();
}

Time StreamCalls::postponed_since() const { return postponed_.front()->postponed_at; }

void StreamCalls::HandlePostponed() {
  Stream& stream = *postponed_.front();
  postponed_.pop_front();
  postponed_bytes_ -= stream.incoming.Length();
  HandleRead(stream, true);
}

void StreamCalls::HandleRead(Stream& stream, bool ok) {
  stream.reading = false;
  if (stream.closing_since) {
    // It has had its Goodbye.
  } else if (!ok) {
    serving_.host.coordinator().OnClose(stream.id, serving_.now);
    stream.closing_since = serving_.now;
  } else {
    Deliver(stream);
  }
  Settle(stream);
}

void StreamCalls::Deliver(Stream& stream) {
  alignas(std::max_align_t) char first_block[kArenaBytes];
  google::protobuf::Arena arena(first_block, sizeof first_block);
  v1::WorkerMessage* message = v1::WorkerMessage::default_instance().New(&arena);
  if (!grpc::SerializationTraits<v1::WorkerMessage>::Deserialize(&stream.incoming, message).ok()) {
    const Error error = {ErrorKind::kArgument, "a message is not a valid WorkerMessage"};
    return serving_.host.coordinator().Dismiss(stream.id, error, serving_.now);
  }
  if (message->has_join()) {
    const absl::Status status = stream.pass->Check(message->join().job());
    if (!status.ok()) return Refuse(stream, status);
    stream.job = message->join().job();
  }
  if (message->has_contribution()) {
    stream.rests_until = serving_.now + std::min(workers() * kRestPerWorker, longest_rest_);
    rests_.emplace_back(*stream.rests_until, stream.id);
  }
  serving_.host.OnMessage(stream.id, *message, serving_.now);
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

// After an event of `stream`.
void StreamCalls::Settle(Stream& stream) {
  Flush();
  MarkDue(stream);
}

void StreamCalls::Queue(Stream& stream, const grpc::Slice& bytes, bool last) {
  stream.rests_until.reset();
  stream.outgoing.push_back(bytes);
  stream.backlog_bytes += CostOf(bytes);
  if (last) stream.closing_since = serving_.now;
  MarkDue(stream);
}

void StreamCalls::MarkDue(Stream& stream) {
  if (!std::exchange(stream.due, true)) due_.push_back(&stream);
}

void StreamCalls::StartDue(ServerLock& lock) {
  while (!due_.empty()) {
    Stream& stream = *due_.front();
    due_.pop_front();
    while (StartNext(stream, lock)) {
    }
    stream.due = false;
    if (!stream.finished || stream.reading || stream.writing) continue;
    if (stream.pass) --workers_;
    streams_.erase(StreamId{stream.id});
  }
}

// Returns whether it started anything.
bool StreamCalls::StartNext(Stream& stream, ServerLock& lock) {
  const bool writable = !stream.writing && !stream.finished;
  if (writable && !stream.outgoing.empty()) {
    stream.writing = true;
    const grpc::Slice bytes = stream.outgoing.front();
    lock.unlock();
    stream.call.Write(grpc::ByteBuffer(&bytes, 1), &stream.written);
  } else if (writable && stream.closing_since) {
    stream.writing = stream.finished = true;
    lock.unlock();
    stream.call.Finish(stream.status, &stream.written);
  } else if (!stream.reading && !stream.closing_since && !stream.rests_until &&
             stream.backlog_bytes < kBacklogBytes) {
    stream.reading = true;
    lock.unlock();
    stream.call.Read(&stream.incoming, &stream.read);
  } else {
    return false;
  }
  lock.lock();
  return true;
}

void StreamCalls::Flush() {
  std::vector<Output::Send>& sends = serving_.host.coordinator().output().sends;
  const v1::CoordinatorMessage* serialised = nullptr;
  grpc::Slice bytes;
  for (const Output::Send& send : sends) {
    if (send.message.get() != serialised) {
      serialised = send.message.get();
      bytes = grpc::Slice(serialised->SerializeAsString());
    }
    Queue(*streams_.at(send.stream), bytes, send.message->has_goodbye());
  }
  sends.clear();
  serving_.host.Drain();
}

void StreamCalls::DismissAll(const Message& goodbye) {
  const grpc::Slice bytes(goodbye->SerializeAsString());
  for (const auto& [id, stream] : streams_) {
    if (stream->is_open()) Queue(*stream, bytes, /*last=*/true);
  }
}

}  // namespace gradcoord::server
