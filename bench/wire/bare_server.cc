// A round over gRPC and nothing more: one thread and one completion queue, with the
// coordinator's settings, and no protobuf, checks or timers. A message starts with a float64. When
// every stream has sent one, all get the sum, in a message of the same length.
//
//     gradcoord-bench-bare-server WORLD_SIZE [late]
//
// It reads a stream again at once, as gRPC's own examples do. With `late` it does so only after its
// reply, as the coordinator does, which saves gRPC 1.51 a window update.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <cstring>
#include <deque>
#include <functional>

#include "gradcoord/proto/grpc_locks.h"
#include "work.h"

namespace gradcoord::bench {
namespace {

using Tag = std::function<void()>;

class BareServer {
 public:
  BareServer(int world_size, bool late) : world_size_(world_size), late_(late) {
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.RegisterAsyncGenericService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) Fail("cannot listen on loopback");
    std::printf("listening on 127.0.0.1:%d\n", port);
    std::fflush(stdout);
  }

  // Until it is killed. A stream that has closed is forgotten.
  void Run() {
    Accept();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
      if (ok) (*static_cast<Tag*>(tag))();
    }
  }

 private:
  struct Stream {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter call{&context};
    grpc::ByteBuffer incoming;
    Tag accepted, read;
  };

  void Accept() {
    if (std::ssize(streams_) == world_size_) return;
    Stream& stream = streams_.emplace_back();
    stream.accepted = [this, &stream] {
      Accept();
      stream.call.Read(&stream.incoming, &stream.read);
    };
    stream.read = [this, &stream] { OnRead(stream); };
    service_.RequestCall(&stream.context, &stream.call, queue_.get(), queue_.get(),
                         &stream.accepted);
  }

  void OnRead(Stream& stream) {
    grpc::Slice slice;
    double value = 0;
    if (!stream.incoming.DumpToSingleSlice(&slice).ok() || slice.size() < sizeof value) {
      Fail("a message has no float64");
    }
    std::memcpy(&value, slice.begin(), sizeof value);
    sum_ += value;
    reply_.resize(slice.size());
    ++arrived_;
    ReplyIfDue();  // First, because starting a read sends a window update.
    if (!late_) stream.call.Read(&stream.incoming, &stream.read);
  }

  void ReplyIfDue() {
    if (arrived_ < world_size_ || writing_ > 0) return;
    std::memcpy(reply_.data(), &sum_, sizeof sum_);
    const grpc::Slice slice(reply_);
    const grpc::ByteBuffer bytes(&slice, 1);
    sum_ = 0;
    arrived_ = 0;
    writing_ = world_size_;
    for (Stream& stream : streams_) {
      stream.call.Write(bytes, &written_);
      if (late_) stream.call.Read(&stream.incoming, &stream.read);
    }
  }

  const int world_size_;
  const bool late_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::deque<Stream> streams_;
  Tag written_ = [this] {
    --writing_;
    ReplyIfDue();
  };
  std::string reply_;
  double sum_ = 0;
  int arrived_ = 0;
  int writing_ = 0;
};

}  // namespace
}  // namespace gradcoord::bench

int main(int argc, char** argv) {
  const bool late = argc == 3 && std::string_view(argv[2]) == "late";
  if (argc != 2 && !late)
    gradcoord::bench::Fail("usage: gradcoord-bench-bare-server WORLD_SIZE [late]");
  gradcoord::proto::SkipLockOrderChecks();
  gradcoord::bench::BareServer(gradcoord::bench::ParseCount(argv[1]), late).Run();
}
