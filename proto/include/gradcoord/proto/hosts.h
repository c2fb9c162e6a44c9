#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "gradcoord/core/network.h"
#include "gradcoord/v1/stream.pb.h"

// How a rank finds the address at which the other ranks can reach it.
//
// Neither a host's name nor its route to the coordinator will do alone: both may lead to loopback
// while the other ranks are elsewhere. So each rank describes its host, the coordinator shows all
// ranks the same few hosts, and each asks its own kernel which of its addresses leads to them.
namespace gradcoord::proto {

inline constexpr size_t kHostBytes = 1024;  // Of a serialised Host.

// A Join that has only this process's `host`, `pid` and `machine`.
v1::Join DescribeProcess();

// This process's host. It reaches the coordinator at `coordinator_ip`, which may be empty.
v1::Host DescribeHost(const std::string& coordinator_ip);

// From the serialised Host of every rank, which need not be trusted. It has no hosts if a rank did
// not describe its own.
v1::Hosts SampleHosts(std::span<const std::string> ranks);

struct EndpointChoice {
  Endpoint endpoint;  // With a `problem`, it is only the likeliest.
  std::optional<std::string> problem;
};

// Loopback if the ranks share one host, and otherwise an address that leads to the others.
// `preferred` is the user's choice, as an interface's name or an address. It wins if this host has
// it, unless it is loopback and there are other hosts.
EndpointChoice ChooseEndpoint(const v1::Hosts& hosts, const std::string& coordinator_ip,
                              const std::string& preferred);

// For a coordinator that one of `ranks` hosts. They have all met at `master_ip`, so the address on
// the route to it counts as the user's choice.
EndpointChoice ChooseHostingEndpoint(std::span<const std::string> ranks,
                                     const std::string& master_ip);

// The first interface of GLOO_SOCKET_IFNAME, or an empty name.
std::string UsersInterface();

}  // namespace gradcoord::proto
