// Names, when the name servers are slow or down.

#include <gtest/gtest.h>
#include <netdb.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "search.h"

namespace gradcoord::client {
namespace {

using Ips = std::vector<std::string>;

class NameServer {
 public:
  // From now on lookups wait for Give.
  void Hang() {
    const std::lock_guard lock(mutex_);
    hangs_ = true;
  }

  void Give(HostLookup answer) {
    const std::lock_guard lock(mutex_);
    answer_ = std::move(answer);
    hangs_ = false;
    changed_.notify_all();
  }

  HostLookup LookUp() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !hangs_; });
    return answer_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool hangs_ = false;
  HostLookup answer_;
};

class ResolverTest : public testing::Test {
 protected:
  void SetUp() override {
    server_->Give({first_});
    ASSERT_TRUE(Gives(first_));
  }

  // The addresses that one try begins with.
  Ips Try() {
    resolver_.Refresh("pods.test");
    Ips ips;
    while ((ips = resolver_.Poll()).empty() && resolver_.pending()) {
      std::this_thread::sleep_for(Search::kPollInterval);
    }
    return ips;
  }

  // Tries until one gets `expected`.
  bool Gives(const Ips& expected) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    while (Try() != expected) {
      if (std::chrono::steady_clock::now() > deadline) return false;
    }
    return true;
  }

  const Ips first_ = {"192.0.2.1"};
  const std::shared_ptr<NameServer> server_ = std::make_shared<NameServer>();
  Resolver resolver_{[server = server_](const std::string&) { return server->LookUp(); }};
};

TEST_F(ResolverTest, LastAddressesServeWhileALookupHangsAndThenTheNewOnesDo) {
  server_->Hang();
  EXPECT_TRUE(Gives(first_));
  const Ips second = {"192.0.2.2"};
  server_->Give({second});
  EXPECT_TRUE(Gives(second));
}

TEST_F(ResolverTest, TryThatIsStuckOnAnOldAddressGetsTheLateAnswer) {
  server_->Hang();
  Search search({.address = {"pods.test", 7411}}, {}, resolver_);
  const auto next = [&] {
    std::optional<Address> address;
    while (search.busy() && !(address = search.Next())) {
      std::this_thread::sleep_for(Search::kPollInterval);
    }
    return address.value_or(Address()).host;
  };
  EXPECT_EQ(next(), "192.0.2.1");
  server_->Give({.ips = {"192.0.2.1", "192.0.2.2"}});
  EXPECT_EQ(next(), "192.0.2.2");
  EXPECT_FALSE(search.busy());
}

TEST_F(ResolverTest, TriesTakeTurnsOverWhichAddressComesFirst) {
  server_->Give({.ips = {"192.0.2.1", "192.0.2.2"}});
  EXPECT_TRUE(Gives({"192.0.2.1", "192.0.2.2"}));
  EXPECT_TRUE(Gives({"192.0.2.2", "192.0.2.1"}));
}

TEST_F(ResolverTest, AddressesOutlastAFailedLookupButNotTheName) {
  server_->Give({.error = EAI_AGAIN});
  EXPECT_TRUE(Gives(first_));
  server_->Give({.error = EAI_NONAME});
  EXPECT_TRUE(Gives({}));
}

}  // namespace
}  // namespace gradcoord::client
