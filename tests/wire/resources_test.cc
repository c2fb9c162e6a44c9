// What a peer can make the server hold on to, and that the server lets go of it.

#include <filesystem>
#include <future>
#include <iterator>
#include <thread>

#include "gradcoord/core/limits.h"
#include "wire_test.h"

namespace gradcoord::wire {
namespace {

using std::chrono::seconds;

// Of both ends, since they share this process.
ptrdiff_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// gRPC closes descriptors a little after their last use, and keeps a few for polling.
bool DescriptorsFallTo(ptrdiff_t count) {
  const auto deadline = std::chrono::steady_clock::now() + seconds(30);
  while (OpenDescriptors() > count) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

v1::WorkerMessage GetKey(uint64_t id) {
  v1::WorkerMessage message;
  message.mutable_key_request()->set_epoch(1);
  message.mutable_key_request()->set_id(id);
  message.mutable_key_request()->set_key("large");
  return message;
}

TEST_F(WireTest, StreamThatNeverJoinsIsDismissed) {
  server::Config config = Patient();
  config.silence_timeout = seconds(2);
  Start(config);
  RawStream& mute = Open();
  ExpectBystanderWorks();

  EXPECT_TRUE(Is(AwaitGoodbye(mute), ErrorKind::kUnavailable, {}, "no Join"));
}

TEST_F(WireTest, ReaderThatNeverReadsIsOwedLittleAndEvictedWhileOtherJobsRun) {
  constexpr int kRequests = 500;
  server::Config config = Patient();
  config.silence_timeout = seconds(2);
  Start(config);
  RawStream& deaf = Open(Join(1, 2));
  Job peer = Connect({.address = address(), .job = "raw", .rank = 0, .world_size = 2}).value();
  ASSERT_TRUE(peer.SetKey("large", std::string(limits::kKeyValueBytes, 'x')).ok());

  for (int id = 1; id <= kRequests; ++id) ASSERT_TRUE(deaf.Send(GetKey(id)));
  std::future<absl::Status> barrier = std::async([&] { return peer.Barrier(); });
  // Asking on does not count as being alive.
  for (int i = 0; i < 300; ++i) {
    if (barrier.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready) break;
    ExpectBystanderWorks();
    deaf.Send(GetKey(kRequests));
  }
  peer.Close();  // Ends the barrier if the eviction has not.
  ASSERT_TRUE(Is(ErrorOf(barrier.get()).value(), ErrorKind::kMembershipChanged, {1}, "nothing"));

  // All that the server had queued for it comes before the Goodbye.
  int megabytes = 0;
  v1::CoordinatorMessage last;
  while (std::optional<v1::CoordinatorMessage> message = deaf.Read()) {
    last = *std::move(message);
    megabytes += last.has_key_value() ? 1 : 0;
  }
  EXPECT_TRUE(last.has_goodbye());
  EXPECT_GE(megabytes, 1);
  EXPECT_LE(megabytes, 8);
}

TEST_F(WireTest, DestroyingTheServerEndsStreamsInEveryState) {
  Start();
  auto [waiting, working] = FormPair();
  waiting.Send(Sum(1, 1));
  RawStream& mute = Open();
  RawStream& deaf = Open(Join(0, 1, "deaf"));
  v1::WorkerMessage set = GetKey(1);
  set.mutable_key_request()->set_value(std::string(limits::kKeyValueBytes, 'x'));
  deaf.Send(set);
  for (int id = 2; id < 20; ++id) deaf.Send(GetKey(id));
  ExpectBystanderWorks();
  bystander_.reset();

  server_.reset();

  for (RawStream* stream : {&waiting, &working, &mute, &deaf}) {
    while (const auto message = stream->Read()) EXPECT_FALSE(message->has_result());
    EXPECT_NE(stream->Finish(), absl::StatusCode::kDeadlineExceeded);
  }
}

TEST_F(WireTest, HundredsOfStreamsThatEndInEveryWayLeaveNothingBehind) {
  constexpr int kStreams = 300;
  constexpr int kPollers = 16;
  server::Config config = Patient();
  config.grace = Time::zero();
  config.max_ranks = kStreams / 5;  // Streams or jobs that were kept would use these up.
  Start(config);
  const ptrdiff_t before = OpenDescriptors();

  for (int i = 0; i < kStreams; ++i) {
    if (i % 3 == 0) {
      const absl::Status status = Connect({.address = address(), .job = "real"}).status();
      ASSERT_TRUE(status.ok()) << Describe(status);
      continue;
    }
    RawStream stream(address());
    if (i % 3 == 1) continue;
    stream.Send(Sum(1, 1));
    ASSERT_TRUE(Is(AwaitGoodbye(stream), ErrorKind::kArgument, {}, "begin with Join"));
  }

  EXPECT_TRUE(DescriptorsFallTo(before + kPollers)) << before << " became " << OpenDescriptors();
}

}  // namespace
}  // namespace gradcoord::wire
