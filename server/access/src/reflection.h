#pragma once

#include "gradcoord/access/reflection.pb.h"

// What the server says of its own services. gRPC's reflection plugin checks no token, and leaves
// out the comments. Any thread may call this.
namespace gradcoord::access {

inline constexpr char kCoordinatorService[] = "gradcoord.v1.Coordinator";
inline constexpr char kHealthService[] = "grpc.health.v1.Health";

ReflectionReply Reflect(const ReflectionRequest& request);

}  // namespace gradcoord::access
