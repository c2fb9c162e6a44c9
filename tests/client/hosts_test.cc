#include "gradcoord/proto/hosts.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace gradcoord::proto {
namespace {

// An address that ends in "!" is proven, and one that ends in "?" is internal.
std::string Host(const std::string& id, std::vector<std::string> ips) {
  v1::Host host;
  host.set_id(id);
  for (std::string& ip : ips) {
    v1::Host::Address& address = *host.add_addresses();
    address.set_proven(ip.ends_with('!'));
    address.set_internal(ip.ends_with('?'));
    if (address.proven() || address.internal()) ip.pop_back();
    address.set_ip(ip);
  }
  return host.SerializeAsString();
}

v1::Hosts Sample(const std::vector<std::string>& ranks) { return SampleHosts(ranks); }

TEST(SampleHosts, HostWhoseAddressesChangedBetweenTwoJoinsIsStillOne) {
  EXPECT_EQ(Sample({Host("a", {"10.0.0.1"}), Host("a", {"10.1.0.1", "10.0.0.1"})}).hosts_size(), 1);
  EXPECT_EQ(Sample({Host("a", {}), Host("a", {"172.17.0.1?"})}).hosts_size(), 1);
}

TEST(SampleHosts, ClonesOfOneSnapshotAreTwoHosts) {
  const v1::Hosts sample =
      Sample({Host("a", {"10.0.0.1", "172.17.0.1?"}), Host("a", {"10.0.0.2", "172.17.0.1?"})});
  EXPECT_EQ(sample.hosts_size(), 2);
}

TEST(SampleHosts, ContainerWithItsOwnBootIdOnItsHostsNetworkIsThatHost) {
  const std::string host = Host("anet:[7]", {"10.0.0.1", "172.17.0.1?"});
  EXPECT_EQ(Sample({host, Host("bnet:[7]", {"172.17.0.1?", "10.0.0.1!"})}).hosts_size(), 1);
  EXPECT_EQ(Sample({host, Host("bnet:[7]", {"10.0.0.2", "172.17.0.1?"})}).hosts_size(), 2);
}

TEST(SampleHosts, CoordinatorsHostIsReachedInTheFamilyThatTheOthersUse) {
  const std::string beside_it = Host("a", {"10.0.0.1?", "fd00::1"});
  EXPECT_FALSE(Sample({beside_it, Host("b", {"10.0.0.2!", "fd01::1"})}).ipv6());
}

TEST(SampleHosts, HasNoneIfARankSaidNothingOrNonsense) {
  for (const char* bytes : {"", "\xff\xff\xff"}) {
    EXPECT_EQ(Sample({Host("a", {"10.0.0.1"}), bytes}).hosts_size(), 0);
  }
}

TEST(SampleHosts, LargeJobGivesAFewWithTheProvenFirst) {
  std::vector<std::string> ranks = {Host("empty", {})};
  for (int host = 0; host < 1000; ++host) ranks.push_back(Host(std::to_string(host), {"10.0.0.1"}));
  ranks.push_back(Host("proven", {"10.0.0.2!"}));
  const v1::Hosts sample = Sample(ranks);
  ASSERT_EQ(sample.hosts_size(), 4);
  EXPECT_EQ(sample.hosts(0).id(), "proven");
  EXPECT_EQ(sample.hosts(1).id(), "0");
}

TEST(SampleHosts, FamilyIsOneThatAllHaveAndThenTheProvenOne) {
  const std::string both = Host("a", {"10.0.0.1", "fd00::1"});
  EXPECT_FALSE(Sample({both, Host("b", {"fd00::2", "10.0.0.2"})}).ipv6());
  EXPECT_TRUE(Sample({both, Host("b", {"fd00::2!", "10.0.0.2"})}).ipv6());
  EXPECT_TRUE(Sample({both, Host("b", {"fd00::2", "172.17.0.1?"})}).ipv6());
  EXPECT_TRUE(Sample({Host("a", {"fd00::1?"}), Host("b", {"fd00::2?"})}).ipv6());
  EXPECT_FALSE(Sample({both, Host("b", {"fd00::2!", "10.0.0.2"}), Host("c", {"10.0.0.3"})}).ipv6());
}

TEST(InterfaceAddress, SubnetEndsAtItsPrefixsLastBit) {
  const InterfaceAddress four = {"eth0", "10.0.16.1", 20};
  EXPECT_TRUE(four.SubnetHas("10.0.31.255"));
  for (const char* ip : {"10.0.32.0", "10.0.15.255", "fd00::1", "node0", ""}) {
    EXPECT_FALSE(four.SubnetHas(ip)) << ip;
  }
  const InterfaceAddress six = {"eth0", "fd00::1", 64};
  EXPECT_TRUE(six.SubnetHas("fd00::8000:0:0:1"));
  EXPECT_FALSE(six.SubnetHas("fd00:0:0:1::1"));
}

}  // namespace
}  // namespace gradcoord::proto
