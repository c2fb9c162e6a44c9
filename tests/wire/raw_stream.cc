#include "raw_stream.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <stdexcept>

namespace gradcoord::wire {

struct RawStream::Call {
  // Waits for the one operation that has been started.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
};

RawStream::RawStream(const std::string& address) : call_(std::make_unique<Call>()) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise gRPC widens its window, and reads much of what the test means to leave unread.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel("ipv4:" + address, grpc::InsecureChannelCredentials(), arguments));
  call_->context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
  call_->stream =
      stub.PrepareCall(&call_->context, "/gradcoord.v1.Coordinator/Attach", &call_->queue);
  call_->stream->StartCall(this);
  call_->Await();
}

RawStream::~RawStream() {
  call_->context.TryCancel();
  call_->queue.Shutdown();
  call_->Await();
}

bool RawStream::SendBytes(const std::string& bytes) {
  const grpc::Slice slice(bytes);
  call_->stream->Write(grpc::ByteBuffer(&slice, 1), this);
  return call_->Await();
}

std::optional<v1::CoordinatorMessage> RawStream::Read() {
  grpc::ByteBuffer buffer;
  call_->stream->Read(&buffer, this);
  if (!call_->Await()) return std::nullopt;
  grpc::Slice slice;
  v1::CoordinatorMessage message;
  if (!buffer.DumpToSingleSlice(&slice).ok() ||
      !message.ParseFromArray(slice.begin(), static_cast<int>(slice.size()))) {
    throw std::runtime_error("the coordinator sent bytes that do not parse");
  }
  return message;
}

absl::StatusCode RawStream::Finish() {
  grpc::Status status;
  call_->stream->Finish(&status, this);
  call_->Await();
  return static_cast<absl::StatusCode>(status.error_code());
}

}  // namespace gradcoord::wire
