#include "crowd.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <deque>
#include <utility>

namespace gradcoord::bench {
namespace {

struct Stream {
  struct Event {
    int stream = 0;
    bool is_read = false;
  };

  void WriteNext() {
    if (writing || outgoing.empty()) return;
    writing = true;
    call->Write(outgoing.front(), &written);
    outgoing.pop_front();
  }

  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  Event read, written;
  grpc::ByteBuffer incoming;
  std::deque<grpc::ByteBuffer> outgoing;
  bool writing = true;  // Starting the call counts as a write.
};

// With the worker library's settings.
std::shared_ptr<grpc::Channel> Dial(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel("ipv4:" + address, grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

struct Crowd::State {
  grpc::CompletionQueue queue;
  std::deque<Stream> streams;
  std::string address;
  std::string bytes;
  Stream* unread = nullptr;  // As in the worker library, its next read starts late.
};

Crowd::Crowd(const std::string& address, int streams) : state_(std::make_unique<State>()) {
  state_->address = address;
  for (int i = 0; i < streams; ++i) state_->streams.emplace_back();
}

Crowd::~Crowd() {
  for (Stream& stream : state_->streams) stream.context.TryCancel();
  state_->queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (state_->queue.Next(&tag, &ok)) {
  }
}

void Crowd::Send(int index, const std::string& bytes) {
  Stream& stream = state_->streams[index];
  if (stream.call == nullptr) {
    stream.read = {index, true};
    stream.written = {index, false};
    stream.call =
        grpc::GenericStub(Dial(state_->address))
            .PrepareCall(&stream.context, "/gradcoord.v1.Coordinator/Attach", &state_->queue);
    stream.call->StartCall(&stream.written);
    stream.call->Read(&stream.incoming, &stream.read);
  }
  const grpc::Slice slice(bytes);
  stream.outgoing.emplace_back(&slice, 1);
  stream.WriteNext();
}

bool Crowd::Poll(const OnMessage& on_message, Clock::time_point deadline) {
  if (Stream* stream = std::exchange(state_->unread, nullptr)) {
    stream->call->Read(&stream->incoming, &stream->read);
  }
  gpr_timespec until = gpr_inf_future(GPR_CLOCK_MONOTONIC);
  if (deadline != Clock::time_point::max()) {
    const std::chrono::nanoseconds left = deadline - Clock::now();
    until =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(left.count(), GPR_TIMESPAN));
  }
  void* tag = nullptr;
  bool ok = false;
  if (state_->queue.AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) return false;
  const Stream::Event event = *static_cast<Stream::Event*>(tag);
  if (!ok) Fail("stream " + std::to_string(event.stream) + " broke, or could not connect");
  Stream& stream = state_->streams[event.stream];
  if (!event.is_read) {
    stream.writing = false;
    stream.WriteNext();
    return true;
  }
  grpc::Slice slice;
  if (!stream.incoming.DumpToSingleSlice(&slice).ok()) Fail("a reply could not be read");
  state_->bytes.assign(reinterpret_cast<const char*>(slice.begin()), slice.size());
  state_->unread = &stream;
  on_message(event.stream, state_->bytes);
  return true;
}

}  // namespace gradcoord::bench
