#include "gradcoord/worker/hosting.h"

#include <barrier>
#include <cstdlib>
#include <future>
#include <regex>

#include "absl/strings/str_join.h"
#include "gradcoord/client/fetch_status.h"
#include "gradcoord/client/options.h"
#include "gradcoord/kernels/threads.h"
#include "gradcoord/v1/status.pb.h"
#include "gradcoord/worker/lone_step.h"
#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<double>;

class Hosting : public testing::Test {
 protected:
  void SetUp() override { TearDown(); }
  void TearDown() override {
    for (const char* name :
         {"GRADCOORD_ADDRESS", "GRADCOORD_HOST", "GRADCOORD_TLS_CA", "GRADCOORD_TOKEN",
          "GRADCOORD_TOKEN_FILE", "GRADCOORD_THREADS", "LOCAL_WORLD_SIZE", "MASTER_ADDR"}) {
      unsetenv(name);
    }
  }
};

// Each rank's outcome, with a thread for each and an exchange through memory, whose text goes in
// `heard`.
std::vector<absl::StatusOr<Job>> ConnectAll(int world_size, const std::string& token = "",
                                            std::string* heard = nullptr) {
  std::vector<std::string> questions(world_size);
  std::string answered;
  std::barrier all(world_size);
  std::vector<std::future<absl::StatusOr<Job>>> connecting(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    const auto exchange = [&, rank](const std::string& question, const MakeAnswer& answer) {
      questions[rank] = question;
      all.arrive_and_wait();
      if (rank == 0) answered = answer(questions);
      all.arrive_and_wait();
      return answered;
    };
    connecting[rank] =
        std::async(std::launch::async, ConnectOrHost,
                   JobOptions{.rank = rank, .world_size = world_size, .token = token}, exchange);
  }
  std::vector<absl::StatusOr<Job>> jobs;
  jobs.reserve(world_size);
  for (auto& rank : connecting) jobs.push_back(rank.get());
  if (heard != nullptr) *heard = absl::StrJoin(questions, "\n") + "\n" + answered;
  return jobs;
}

// A caller with no token is refused by a coordinator, and otherwise finds none.
bool IsServing(const std::string& address) {
  const absl::Status status = client::FetchStatus({.address = address, .timeout = 2s}).status();
  return ErrorOf(status).value_or(Error()).kind == ErrorKind::kAuth;
}

TEST_F(Hosting, LoneProcessHostsOnLoopbackBehindARandomTokenUntilItCloses) {
  Job job = Must(ConnectOrHost({}));
  EXPECT_TRUE(job.address().starts_with("127.0.0.1:"));
  EXPECT_EQ(Must(job.AllReduce(Values{2}, Reduction::kSum)), Values{2});
  EXPECT_TRUE(IsServing(job.address()));
  job.Close();
  FinishHosting();
  EXPECT_FALSE(IsServing(job.address()));
}

TEST_F(Hosting, EnvironmentGivesTheTokenButNotTlsOrATokenFile) {
  setenv("GRADCOORD_TOKEN", "\xEF\xBB\xBF chosen\r\n", 1);
  setenv("GRADCOORD_TOKEN_FILE", "/missing", 1);
  setenv("GRADCOORD_TLS_CA", "/missing", 1);
  const Job job = Must(ConnectOrHost(DefaultOptions()));
  EXPECT_TRUE(IsOk(client::FetchStatus({.address = job.address(), .token = "chosen"}).status()));
}

TEST_F(Hosting, AnAddressIsUsedAsItIs) {
  Cluster cluster;
  EXPECT_EQ(Must(ConnectOrHost(cluster.NewJob(1))).address(), cluster.address());
}

TEST_F(Hosting, Rank0ServesTheOthersAfterItHasClosed) {
  std::vector<absl::StatusOr<Job>> jobs = ConnectAll(2);
  for (const auto& job : jobs) ASSERT_TRUE(IsOk(job.status()));
  EXPECT_EQ(jobs[0]->address(), jobs[1]->address());
  EXPECT_TRUE(jobs[0]->address().starts_with("127.0.0.1:"));
  jobs[0]->Close();
  EXPECT_TRUE(IsOk(Must(jobs[1]->OpenGroup("rest", {1})).Barrier()));
  jobs[1]->Close();
  FinishHosting();
  EXPECT_FALSE(IsServing(jobs[0]->address()));
}

TEST_F(Hosting, ChosenHostIsTheAddress) {
  setenv("GRADCOORD_HOST", " 127.0.0.2", 1);
  std::vector<absl::StatusOr<Job>> jobs = ConnectAll(2);
  ASSERT_TRUE(IsOk(jobs[1].status()));
  EXPECT_TRUE(jobs[1]->address().starts_with("127.0.0.2:"));
  jobs[1]->Close();
}

TEST_F(Hosting, Rank0sFailureReachesEveryRank) {
  setenv("GRADCOORD_HOST", "two words", 1);
  for (const auto& job : ConnectAll(2)) {
    EXPECT_TRUE(Fails(job.status(), ErrorKind::kUnavailable, {"rank 0", "GRADCOORD_HOST"}));
    EXPECT_EQ(Blamed(job.status()), std::vector{0});
  }
}

TEST_F(Hosting, BrokenExchangeIsReported) {
  const auto error = [](const absl::StatusOr<std::string>& reply) {
    return ConnectOrHost({.rank = 1, .world_size = 2}, [&](auto&...) { return reply; }).status();
  };
  EXPECT_EQ(error(absl::AbortedError("link down")), absl::AbortedError("link down"));
  for (const char* reply : {"", "[]", R"({"address": 1, "certificate": 2})", R"({"error": 3})"}) {
    EXPECT_TRUE(Fails(error(reply), ErrorKind::kUnavailable, {"malformed"}));
  }
}

TEST_F(Hosting, RankOfAnotherReleaseIsNamed) {
  const auto exchange = [&](const std::string& question, const MakeAnswer& answer) {
    return answer({question, std::string(64, 'a')});
  };
  EXPECT_TRUE(Fails(ConnectOrHost({.world_size = 2}, exchange).status(), ErrorKind::kUnavailable,
                    {"question of rank 1", "one release"}));
}

TEST_F(Hosting, NothingThatIsExchangedLetsACallerIn) {
  std::string heard;
  std::vector<absl::StatusOr<Job>> jobs = ConnectAll(2, "chosen", &heard);
  for (const auto& job : jobs) ASSERT_TRUE(IsOk(job.status()));
  EXPECT_EQ(heard.find("chosen"), std::string::npos);

  JobOptions caller = {.address = jobs[0]->address(), .token = "chosen"};
  EXPECT_TRUE(IsOk(client::FetchStatus(caller).status()));
  const std::regex hex("[0-9a-f]{64}");
  const std::vector<std::string> words(std::sregex_token_iterator(heard.begin(), heard.end(), hex),
                                       {});
  EXPECT_EQ(words.size(), 2);
  for (const std::string& word : words) {
    caller.token = word;
    EXPECT_TRUE(Fails(client::FetchStatus(caller).status(), ErrorKind::kAuth, {"token is wrong"}));
  }
  jobs[1]->Close();
}

TEST_F(Hosting, WhatCannotBeHostedIsRefused) {
  const auto error = [](const JobOptions& options) { return ConnectOrHost(options).status(); };
  EXPECT_TRUE(Fails(error({.world_size = 2}), ErrorKind::kJoin, {"no address", "no exchange"}));
  EXPECT_TRUE(Fails(error({.min_workers = 1, .max_workers = 2}), ErrorKind::kJoin, {"outlives"}));
  EXPECT_TRUE(Fails(error({.tls = {.ca_file = "ca.pem"}}), ErrorKind::kJoin, {"TLS needs"}));
  EXPECT_TRUE(Fails(error({.token = "two words"}), ErrorKind::kAuth, {"the token"}));
}

TEST_F(Hosting, LoneWorkSharesTheCoresWithTheLaunchersOtherRanks) {
  EXPECT_EQ(Must(LoneThreads()), kernels::ThreadShare(1, 1));
  setenv("LOCAL_WORLD_SIZE", "2", 1);
  EXPECT_EQ(Must(LoneThreads()), kernels::ThreadShare(2, 2));
  setenv("GRADCOORD_THREADS", "7", 1);
  EXPECT_EQ(Must(LoneThreads()), 7);
}

}  // namespace
}  // namespace gradcoord::test
