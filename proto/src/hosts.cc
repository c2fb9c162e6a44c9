#include "gradcoord/proto/hosts.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::proto {
namespace {

// Every rank is sent them all, so there are few. With four, a rank sees at least three others.
constexpr size_t kSampledHosts = 4;
constexpr size_t kShownBytes = 64;

using Addresses = std::vector<InterfaceAddress>;

std::string HostName(size_t max_bytes) {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0 || name[0] == '\0') return "unknown";
  return Printable(name.data(), max_bytes);
}

// Containers on one machine share it. Empty if it cannot be read.
std::string BootId() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  return boot;
}

// Equal for processes that share a loopback interface. Empty if that cannot be told.
std::string NetworkId() {
  const std::string boot = BootId();
  std::error_code missing;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/net", missing).string();
  return boot.empty() || missing ? "" : boot + space;
}

// Two descriptions are of one host if they share a mark. The id is not enough, since virtual
// machines that were restored from one snapshot have the same.
std::set<std::string> Marks(const v1::Host& host) {
  std::set<std::string> marks, all;
  for (const v1::Host::Address& address : host.addresses()) {
    all.insert(address.ip());
    if (!address.internal()) marks.insert(host.id() + " " + address.ip());
  }
  if (marks.empty()) marks.insert(host.id());
  // A container on its host's network may have a boot id of its own, and all else the same.
  if (const size_t space = host.id().find("net:"); space != std::string::npos) {
    std::string rest = host.id().substr(space) + " " + host.name();
    for (const std::string& ip : all) rest += " " + ip;
    marks.insert(std::move(rest));
  }
  return marks;
}

bool SharesMark(const v1::Host& host, const std::set<std::string>& marks) {
  return std::ranges::any_of(Marks(host), [&](const auto& mark) { return marks.contains(mark); });
}

bool ProvesNone(const v1::Host& host) {
  return std::ranges::none_of(host.addresses(), &v1::Host::Address::proven);
}

// Gloo needs all its ranks in one family. This takes the one in which more hosts have an address
// that leads out. If they are level, it goes by proven addresses, and then by any.
bool PrefersIpv6(const std::vector<v1::Host>& hosts) {
  const auto votes = [&](bool ipv6) {
    std::set<const v1::Host*> outward, proven, any;
    for (const v1::Host& host : hosts) {
      for (const v1::Host::Address& address : host.addresses()) {
        if (IsIpv6(address.ip()) != ipv6) continue;
        if (address.proven() || !address.internal()) outward.insert(&host);
        if (address.proven()) proven.insert(&host);
        any.insert(&host);
      }
    }
    // The coordinator's own host proves no address, but others reach it in the family they use.
    for (const v1::Host* host : any) {
      if (!proven.empty() && ProvesNone(*host)) outward.insert(host);
    }
    return std::tuple(outward.size(), proven.size(), any.size());
  };
  return votes(true) > votes(false);
}

// What the kernel's routes say of one of this host's addresses.
struct Evidence {
  int hosts = 0;       // Other hosts that it leads to,
  int proven = 0;      // those that it leads to at their proven address,
  int neighbours = 0;  // and those that are on its subnet.
};

// An address that two hosts both have, such as Docker's 172.17.0.1, is of no use to either.
std::vector<Evidence> Weigh(const Addresses& own, const std::vector<v1::Host>& others) {
  std::vector<Evidence> evidence(own.size());
  for (const v1::Host& host : others) {
    std::vector<std::pair<const v1::Host::Address*, std::string>> routes;
    std::set<std::string> shared;
    for (const v1::Host::Address& address : host.addresses()) {
      if (std::ranges::count(own, address.ip(), &InterfaceAddress::ip) > 0) {
        shared.insert(address.ip());
      } else {
        routes.emplace_back(&address, SourceOfRoute(address.ip()));
      }
    }
    for (size_t i = 0; i < own.size(); ++i) {
      if (shared.contains(own[i].ip)) continue;
      Evidence seen;
      for (const auto& [address, source] : routes) {
        // Of several interfaces on one subnet, the kernel names only one.
        const bool neighbour = own[i].SubnetHas(address->ip());
        if (source != own[i].ip && !neighbour) continue;
        seen.hosts = 1;
        if (address->proven()) seen.proven = 1;
        if (neighbour) seen.neighbours = 1;
      }
      evidence[i].hosts += seen.hosts;
      evidence[i].proven += seen.proven;
      evidence[i].neighbours += seen.neighbours;
    }
  }
  return evidence;
}

std::string Show(const v1::Host& host) {
  constexpr int kShownAddresses = 3;
  std::string ips;
  for (int i = 0; i < std::min(host.addresses_size(), kShownAddresses); ++i) {
    ips += (i == 0 ? "" : ", ") + Printable(host.addresses(i).ip(), kShownBytes);
  }
  if (host.addresses_size() > kShownAddresses) ips += " and more";
  return Printable(host.name(), kShownBytes) + " (" + (ips.empty() ? "no address" : ips) + ")";
}

InterfaceAddress Loopback() {
  for (const InterfaceAddress& address : InterfaceAddresses()) {
    if (IsLoopback(address.ip)) return address;
  }
  return {"lo", "127.0.0.1"};
}

// In the job's family, if the interface has an address of it.
std::optional<InterfaceAddress> Find(const std::string& preferred, bool ipv6) {
  Addresses found = InterfaceAddresses();
  std::erase_if(found,
                [&](const auto& a) { return a.interface != preferred && a.ip != preferred; });
  const auto best = std::ranges::min_element(found, {}, [&](const InterfaceAddress& address) {
    return std::pair(address.ip.starts_with("fe80:"), IsIpv6(address.ip) != ipv6);
  });
  return best == found.end() ? std::nullopt : std::optional(*best);
}

}  // namespace

v1::Join DescribeProcess() {
  v1::Join join;
  join.set_host(HostName(limits::kNameBytes));
  join.set_pid(getpid());
  // Ranks that are pinned to different cores do not compete, so they count as on different
  // machines.
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const size_t mask =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores});
  const std::string boot = BootId();
  join.set_machine(Printable(boot.empty() ? join.host() : boot, 128) + "/" + std::to_string(mask));
  return join;
}

v1::Host DescribeHost(const std::string& coordinator_ip) {
  const std::string source = SourceOfRoute(coordinator_ip);
  v1::Host host;
  host.set_id(NetworkId());
  host.set_name(HostName(kShownBytes));
  for (const InterfaceAddress& own : OutwardAddresses(source)) {
    v1::Host::Address& address = *host.add_addresses();
    address.set_ip(own.ip);
    address.set_internal(own.internal);
    // A route to one of the host's own addresses shows nothing.
    address.set_proven(own.ip == source && source != coordinator_ip);
    if (host.ByteSizeLong() <= kHostBytes) continue;
    host.mutable_addresses()->RemoveLast();
    break;
  }
  return host;
}

v1::Hosts SampleHosts(std::span<const std::string> ranks) {
  std::vector<v1::Host> hosts;
  std::set<std::string> marks;
  for (const std::string& bytes : ranks) {
    v1::Host host;
    if (!host.ParseFromString(bytes) || host.id().empty()) return {};
    const bool known = SharesMark(host, marks);
    marks.merge(Marks(host));
    if (!known) hosts.push_back(std::move(host));
  }

  v1::Hosts sample;
  sample.set_ipv6(hosts.size() > 1 && PrefersIpv6(hosts));
  if (hosts.size() == 1) hosts.front().clear_addresses();  // Its ranks have no use for them.
  // Those that say the most come first.
  std::ranges::stable_sort(hosts, {}, [](const v1::Host& host) {
    return std::pair(host.addresses().empty(), ProvesNone(host));
  });
  hosts.resize(std::min(hosts.size(), kSampledHosts));
  for (v1::Host& host : hosts) *sample.add_hosts() = std::move(host);
  return sample;
}

EndpointChoice ChooseEndpoint(const v1::Hosts& hosts, const std::string& coordinator_ip,
                              const std::string& preferred) {
  const std::string source = SourceOfRoute(coordinator_ip);
  Addresses own = OutwardAddresses(source);
  const v1::Host self = DescribeHost(coordinator_ip);
  const bool one_host = hosts.hosts_size() == 1;
  std::vector<v1::Host> others;
  for (const v1::Host& host : hosts.hosts()) {
    if (!one_host && !SharesMark(host, Marks(self))) others.push_back(host);
  }
  if (!others.empty()) std::erase_if(own, [&](auto& a) { return IsIpv6(a.ip) != hosts.ipv6(); });

  const std::vector<Evidence> evidence = Weigh(own, others);
  const auto merit = [&](size_t i) {
    // A coordinator in a container on this host proves nothing about hosts that are yet to come.
    const bool proven =
        own[i].ip == source && source != coordinator_ip && !(own[i].internal && others.empty());
    return std::tuple(evidence[i].hosts, proven, evidence[i].proven, !own[i].internal,
                      evidence[i].neighbours);
  };
  size_t best = 0;
  for (size_t i = 1; i < own.size(); ++i) {
    if (merit(i) > merit(best)) best = i;
  }
  InterfaceAddress outward = own.empty() ? Loopback() : own[best];
  InterfaceAddress chosen = one_host ? Loopback() : outward;

  EndpointChoice choice;
  const std::optional<InterfaceAddress> users = Find(preferred, hosts.ipv6());
  if (users && !IsLoopback(users->ip)) {
    chosen = outward = *users;
  } else if (users && others.empty() && IsLoopback(source)) {
    chosen = *users;
  } else if (!others.empty() && (own.empty() || evidence[best].hosts == 0)) {
    choice.problem = "the ranks on other hosts cannot reach this one, " + Show(self) +
                     ": no address of its own has a route to " + Show(others.front()) +
                     (others.size() > 1 ? " or the rest" : "") +
                     ". Put the hosts on one network, with one IP version and different addresses; "
                     "a container may need its host's network";
  }
  choice.endpoint = {chosen.ip, chosen.interface};
  std::vector<std::string>& names = choice.endpoint.outward;
  if (!IsLoopback(outward.ip)) names.push_back(outward.interface);
  for (size_t i = 0; i < own.size() && !others.empty(); ++i) {
    const bool shared = std::cmp_equal(evidence[i].neighbours, others.size()) && !own[i].internal;
    if (shared && std::ranges::count(names, own[i].interface) == 0) {
      names.push_back(own[i].interface);
    }
  }
  return choice;
}

EndpointChoice ChooseHostingEndpoint(std::span<const std::string> ranks,
                                     const std::string& master_ip) {
  const v1::Hosts hosts = SampleHosts(ranks);
  if (hosts.hosts_size() == 1) return ChooseEndpoint(hosts, "", "");
  const std::string source = SourceOfRoute(master_ip);
  // A zone's name would mean nothing to the others.
  const bool usable = !source.empty() && !IsLoopback(source) && !source.starts_with("fe80:");
  return usable ? ChooseEndpoint(hosts, master_ip, source)
                : ChooseEndpoint(hosts, "", UsersInterface());
}

std::string UsersInterface() {
  const char* const variable = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string_view names = variable == nullptr ? "" : variable;
  return std::string(Trim(names.substr(0, names.find(','))));
}

}  // namespace gradcoord::proto
