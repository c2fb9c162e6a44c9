#pragma once

#include <optional>
#include <string>

// The messages of gRPC's health and reflection protocols, as bytes. Generated code for them would
// clash with that of a program which embeds the server and links gRPC's own, and gRPC's
// reflection plugin checks no token and leaves out the comments. Any thread may call these.
namespace gradcoord::access {

enum class Health { kServing = 1, kNotServing = 2, kUnknownService = 3 };

// The service that a HealthCheckRequest asks about; nothing if it does not parse.
std::optional<std::string> ServiceAskedAbout(const std::string& request);

Health HealthOf(const std::string& service, bool leading);

std::string HealthReply(Health health);

// Answers a ServerReflectionRequest, of v1 or v1alpha; nothing if it does not parse.
std::optional<std::string> Reflect(const std::string& request);

}  // namespace gradcoord::access
