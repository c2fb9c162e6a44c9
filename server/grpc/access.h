#pragma once

#include <grpcpp/server_context.h>

#include <string_view>

#include "gradcoord/core/token.h"

namespace gradcoord::server {

// OK, or UNAUTHENTICATED with the reason. An empty `token` admits everyone.
inline grpc::Status Admit(const grpc::ServerContext& context, std::string_view token) {
  if (token.empty()) return grpc::Status::OK;
  constexpr std::string_view kScheme = "Bearer ";
  const auto& metadata = context.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return {grpc::StatusCode::UNAUTHENTICATED, "it has no token"};
  const std::string_view value(header->second.data(), header->second.size());
  if (value.starts_with(kScheme) && TokensEqual(value.substr(kScheme.size()), token)) {
    return grpc::Status::OK;
  }
  return {grpc::StatusCode::UNAUTHENTICATED, "its token is wrong"};
}

}  // namespace gradcoord::server
