// An address with no host, and one whose coordinator is only slow.

#include "knock.h"

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <chrono>
#include <thread>

#include "gradcoord/core/socket_address.h"

namespace gradcoord::client {
namespace {

// A listener that accepts nothing. Its kernel takes one connection, and then drops every SYN.
class KnockTest : public testing::Test {
 protected:
  void SetUp() override {
    SocketAddress own = *SocketAddress::Parse(ip_.host);
    ASSERT_EQ(bind(listener_.get(), own.get(), own.size), 0);
    ASSERT_EQ(listen(listener_.get(), 0), 0);
    ASSERT_EQ(getsockname(listener_.get(), own.get(), &own.size), 0);
    ip_.port = ntohs(reinterpret_cast<const sockaddr_in*>(own.get())->sin_port);
  }

  Knock::Finding Find() const {
    Knock knock;
    while (true) {
      const Knock::Finding finding = knock.Poll(ip_);
      if (finding != Knock::Finding::kNone) return finding;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  Descriptor listener_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  Address ip_ = {"127.0.0.1", 0};
};

TEST_F(KnockTest, SilentProcessIsWaitedForButASilentKernelIsNot) {
  EXPECT_EQ(Find(), Knock::Finding::kHost);
  EXPECT_EQ(Find(), Knock::Finding::kNoHost);
}

}  // namespace
}  // namespace gradcoord::client
