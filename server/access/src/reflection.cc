#include "reflection.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>
#include <grpc/status.h>

#include "gradcoord/core/check.h"

namespace gradcoord::access {
namespace {

constexpr unsigned char kDescriptors[] = {
#include "descriptors.inc"
};

struct Schema {
  Schema() {
    GRADCOORD_CHECK(files.ParseFromArray(kDescriptors, sizeof kDescriptors));
    for (const auto& file : files.file()) pool.BuildFile(file);
  }

  google::protobuf::FileDescriptorSet files;
  google::protobuf::DescriptorPool pool;
};

}  // namespace

ReflectionReply Reflect(const ReflectionRequest& request) {
  static const Schema& schema = *new Schema;  // Never freed: a server may outlive main.
  ReflectionReply reply;
  *reply.mutable_request() = request;
  const google::protobuf::FileDescriptor* const found =
      request.has_file_by_name() ? schema.pool.FindFileByName(request.file_by_name())
                                 : schema.pool.FindFileContainingSymbol(request.file_by_symbol());
  if (found != nullptr) {
    // The one that was asked for comes first. The few others hold all that it imports.
    auto& descriptors = *reply.mutable_files()->mutable_descriptors();
    for (const auto& file : schema.files.file()) {
      descriptors.Add(file.SerializeAsString());
      if (file.name() == found->name()) descriptors.SwapElements(0, descriptors.size() - 1);
    }
  } else if (schema.pool.FindMessageTypeByName(request.extensions_of_type()) != nullptr) {
    reply.mutable_extended_type()->set_name(request.extensions_of_type());  // It has none.
  } else if (request.has_list_services()) {
    reply.mutable_services()->add_services()->set_name(kCoordinatorService);
    reply.mutable_services()->add_services()->set_name(kHealthService);
  } else {
    const bool asks = request.question_case() != ReflectionRequest::QUESTION_NOT_SET;
    reply.mutable_failure()->set_code(asks ? GRPC_STATUS_NOT_FOUND : GRPC_STATUS_INVALID_ARGUMENT);
    reply.mutable_failure()->set_message(asks ? "there is no such file or symbol"
                                              : "the request asks nothing");
  }
  return reply;
}

}  // namespace gradcoord::access
