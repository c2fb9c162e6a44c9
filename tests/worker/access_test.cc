// Tokens, interrupted calls, and the calls that exist for language bindings.

#include <future>

#include "gradcoord/client/fetch_status.h"
#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using namespace std::chrono_literals;

std::unique_ptr<server::Server> Guarded() {
  return Must(server::Server::Start("127.0.0.1:0", {}, {.token = "s3cret\n"}));
}

TEST(Token, RightOneWithSpaceAroundItJoinsAndReadsTheStatus) {
  const auto server = Guarded();
  Job job = Must(Connect({.address = server->address(), .token = " s3cret\r\n"}));
  EXPECT_TRUE(IsOk(job.Barrier()));
  EXPECT_EQ(server->workers(), 1);
  const auto reply = client::FetchStatus({.address = server->address(), .token = "s3cret"});
  EXPECT_EQ(Must(reply).jobs_size(), 1);
}

TEST(Token, MissingOrWrongOneIsRefusedOnEveryCallAndNeverQuoted) {
  const auto server = Guarded();
  Job member = Must(Connect({.address = server->address(), .token = "s3cret"}));
  for (const auto& [token, fact] : {std::pair{"", "no token"}, {"s3cre", "token is wrong"}}) {
    for (const absl::Status& status :
         {Connect({.address = server->address(), .timeout = 1h, .token = token}).status(),
          client::FetchStatus({.address = server->address(), .timeout = 1h, .token = token})
              .status()}) {
      EXPECT_TRUE(Fails(status, ErrorKind::kAuth, {fact, "GRADCOORD_TOKEN"}));
      EXPECT_EQ(Describe(status).find("s3cre"), std::string::npos);
    }
  }
  EXPECT_TRUE(IsOk(member.Barrier()));
  EXPECT_EQ(server->workers(), 1);
}

TEST(Token, OneThatCannotBeAHeaderIsRefusedBeforeAnyCall) {
  const auto server = Guarded();
  for (const std::string& token : {std::string{"a\nb"}, std::string{"é"}, std::string(4097, 'a')}) {
    EXPECT_TRUE(Fails(Connect({.address = server->address(), .token = token}).status(),
                      ErrorKind::kAuth, {"the token"}));
    EXPECT_FALSE(server::Server::Start("127.0.0.1:0", {}, {.token = token}).ok());
  }
}

TEST(Token, CoordinatorWithoutOneIgnoresIt) {
  const Cluster cluster;
  EXPECT_TRUE(IsOk(Connect({.address = cluster.address(), .token = "any"}).status()));
}

TEST(Message, HoldsNoControlCharacter) {
  EXPECT_EQ(ToStatus({ErrorKind::kArgument, "a\x1b[2J\nb"}).message(), R"(a\x1b[2J\nb)");
}

TEST(Interrupt, WhileJoiningEndsTheWait) {
  Cluster cluster;
  JobOptions options = cluster.NewJob(2);
  options.timeout = 1h;
  options.interrupted = [] { return true; };
  EXPECT_TRUE(Fails(Connect(options).status(), ErrorKind::kUnavailable, {"interrupted"}));
}

TEST(Interrupt, InARoundDropsTheRankOutUntilAllRejoin) {
  Cluster cluster;
  JobOptions options = cluster.NewJob(2);
  static thread_local bool interrupt = false;
  std::promise<void> told;
  options.interrupted = [] { return interrupt; };
  options.on_failure = [&](const Error&) { told.set_value(); };  // Throws if both ranks are told.
  Cluster::Run(options, [&, failure = told.get_future().share()](Job& job) {
    if (job.rank() == 0) {
      interrupt = true;
      EXPECT_TRUE(Fails(job.Barrier(), ErrorKind::kUnavailable, {"interrupted", "Rejoin"}));
      interrupt = false;
      EXPECT_TRUE(Fails(job.Barrier(), ErrorKind::kUnavailable, {"interrupted"}));
    }
    failure.wait();
    if (job.rank() == 1) {
      EXPECT_TRUE(Fails(job.Barrier(), ErrorKind::kMembershipChanged, {"rank 0"}));
    }
    EXPECT_TRUE(IsOk(job.Rejoin()));
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(Interrupt, HookThatCallsTheJobIsRefusedAndTheCallGoesOn) {
  Cluster cluster;
  JobOptions options = cluster.NewJob(2);
  static thread_local Job* waiting = nullptr;
  std::promise<void> asked;
  options.interrupted = [&] {
    if (Job* job = std::exchange(waiting, nullptr)) {
      EXPECT_TRUE(Fails(job->Barrier(), ErrorKind::kArgument, {"in progress on this thread"}));
      asked.set_value();
    }
    return false;
  };
  Cluster::Run(options, [&, hook = asked.get_future().share()](Job& job) {
    if (job.rank() == 0) waiting = &job;
    if (job.rank() == 1) hook.wait();
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(RefuseLayout, FailsTheOthersDeclarationAndTheNextWorks) {
  Cluster().Run(2, [](Job& job) {
    const absl::Status status =
        job.rank() == 1 ? job.RefuseLayout("w is strange") : job.Declare({}).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kLayout, {"w is strange"}));
    EXPECT_EQ(Blamed(status), std::vector<int>{1});
    EXPECT_TRUE(IsOk(job.Declare({}).status()));
  });
}

}  // namespace
}  // namespace gradcoord::test
