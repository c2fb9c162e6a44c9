#pragma once

#include <string>
#include <vector>

// What the kernel says of this host's network. An `ip` is numeric. Nothing here sends a packet or
// looks up a name.
namespace gradcoord {

struct InterfaceAddress {
  std::string interface;
  std::string ip;
  int prefix_bits = 0;
  // It probably leads nowhere but to this host's own containers or virtual machines.
  bool internal = false;

  bool SubnetHas(const std::string& other_ip) const;
};

// The addresses of the interfaces that are up, in the kernel's order.
std::vector<InterfaceAddress> InterfaceAddresses();

// Those that another host might reach, the likeliest first: `known`, those of the default route,
// the rest, and the internal ones.
std::vector<InterfaceAddress> OutwardAddresses(const std::string& known = "");

// The address that packets to `ip` come from. Empty if there is no route.
std::string SourceOfRoute(const std::string& ip);

bool IsLoopback(const std::string& ip);
inline bool IsIpv6(const std::string& ip) { return ip.find(':') != std::string::npos; }

// Where a tensor engine should listen, for the other ranks of one epoch to reach it.
struct Endpoint {
  std::string ip;
  std::string interface;
  // The interfaces that lead to the other hosts, or would if there were any. This is for an engine
  // that uses several, or that chooses once for all epochs. Empty if the host has only loopback.
  std::vector<std::string> outward;
};

}  // namespace gradcoord
