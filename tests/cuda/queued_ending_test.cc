// However a queued step ends, its stream is not left waiting.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>

#include "cuda/busy_stream.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

// Rank 0 of two, with a step to queue. Its peer makes no call unless a test has it.
class Pair {
 public:
  explicit Pair(const std::function<void(JobOptions&)>& change = {}) {
    JobOptions options = cluster->NewJob(2);
    const auto join = [](JobOptions own, int rank, std::optional<Job>& joined) {
      own.rank = rank;
      joined.emplace(Must(Connect(own)));
      return Must(joined->Declare({{"w", {4}, rank, 2}}));
    };
    auto other = std::async(join, options, 1, std::ref(peer));
    if (change) change(options);
    layout.emplace(join(options, 0, job));
    peers_layout.emplace(other.get());
  }

  PendingStep Queue() {
    const Gradient gradient{"w", values.view()};
    return Must(layout->ClipAsync({&gradient, 1}, {10}, {stream.scalars()}));
  }

  absl::Status PeerSteps() { return peers_layout->Clip({}, {10}).status(); }

  testing::AssertionResult EndsWithZeros() const {
    if (!stream.RunsDry()) return testing::AssertionFailure() << "the stream is still waiting";
    return testing::AssertionResult(!stream.ReadScalars().ok &&
                                    Download(values.view()) == Floats(2));
  }

  std::optional<Cluster> cluster{std::in_place};
  BusyStream stream;
  GpuFloats values = stream.Put({3, 4});
  std::optional<Job> job;
  std::optional<Job> peer;
  std::optional<Layout> layout;
  std::optional<Layout> peers_layout;
};

void Impatient(JobOptions& options) { options.timeout = std::chrono::seconds(1); }

TEST(QueuedEnding, WhenAPeerLeaves) {
  Pair pair;
  const PendingStep pending = pair.Queue();
  pair.peer->Close();
  EXPECT_TRUE(pair.EndsWithZeros());
  EXPECT_EQ(Blamed(pending.Wait().status()), std::vector{1});
}

TEST(QueuedEnding, WhenTheCoordinatorIsLost) {
  Pair pair(Impatient);
  const PendingStep pending = pair.Queue();
  pair.cluster.reset();
  EXPECT_TRUE(pair.EndsWithZeros());
  EXPECT_TRUE(Fails(pending.Wait().status(), ErrorKind::kUnavailable, {}));
}

TEST(QueuedEnding, WhenItIsCancelledBeforeTheStreamGetsThere) {
  Pair pair;
  pair.stream.Hold();
  const PendingStep pending = pair.Queue();
  pending.Cancel("its sum was aborted");
  EXPECT_TRUE(Fails(pair.PeerSteps(), ErrorKind::kArgument, {"its sum was aborted"}));
  EXPECT_FALSE(pending.Wait().ok());
  EXPECT_TRUE(pair.EndsWithZeros());
}

TEST(QueuedEnding, ClosingTheJobOrDroppingTheLayoutLetsTheStepFinish) {
  for (const bool closes : {false, true}) {
    Pair pair;
    const PendingStep pending = pair.Queue();
    auto peer = std::async([&] { return pair.PeerSteps(); });
    closes ? pair.job->Close() : pair.layout.reset();
    EXPECT_TRUE(pending.ready());
    EXPECT_EQ(Must(pending.Wait()).norm, 5);
    EXPECT_TRUE(IsOk(peer.get()));
    EXPECT_EQ(Download(pair.values.view()), (Floats{3, 4}));
  }
}

TEST(QueuedEnding, ClosingTheJobGivesUpOnAStreamThatIsStuck) {
  Pair pair(Impatient);
  pair.stream.Hold();
  const PendingStep pending = pair.Queue();
  pair.job->Close();
  EXPECT_FALSE(pending.Wait().ok());
  EXPECT_TRUE(pair.EndsWithZeros());
}

TEST(QueuedEnding, WhenTheWaitIsInterruptedWhoseHookRunsOnlyOnTheCallersThread) {
  for (const bool is_stuck : {false, true}) {
    std::atomic<bool> interrupts = false;
    Pair pair([&, caller = std::this_thread::get_id()](JobOptions& options) {
      options.interrupted = [&, caller] {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        return interrupts.load();
      };
    });
    if (is_stuck) pair.stream.Hold();
    const PendingStep pending = pair.Queue();
    interrupts = true;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "interrupted", pending.Wait().status().ToString());
    EXPECT_TRUE(pair.EndsWithZeros());
  }
}

TEST(QueuedEnding, WhenTheDeviceFailsBeforeItGetsThere) {
  Pair pair;
  pair.stream.Hold();
  const PendingStep pending = pair.Queue();
  auto peer = std::async([&] { return pair.PeerSteps(); });
  emulation::FailAfter(0, cudaErrorLaunchFailure);
  EXPECT_TRUE(Fails(pending.Wait().status(), ErrorKind::kArgument, {"failed on cuda:0"}));
  EXPECT_EQ(Blamed(peer.get()), std::vector{0});
  EXPECT_TRUE(pair.EndsWithZeros());
}

TEST(QueuedEnding, WhenAnyCallOfTheRuntimeFails) {
  Cluster().Run(1, [](Job& job) {
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    const BusyStream stream;
    Layout layout = Must(job.Declare({{"w", {2}}}));
    const std::shared_ptr<Balance> balance = Must(layout.CheckBalance({.period = 1}));
    const auto step = [&](int passing, int* calls = nullptr) -> absl::StatusOr<StepResult> {
      const GpuFloats values = stream.Put({3, 4});
      const Gradient gradient{"w", values.view()};
      EXPECT_TRUE(IsOk(balance->Add("w", values.view())));
      emulation::TakeCounts();
      emulation::FailAfter(passing, cudaErrorLaunchFailure);
      const auto pending = layout.FinishStepAsync({&gradient, 1}, {.microbatches = {{1.0, 1.0}}});
      emulation::FailAfter(-1, cudaSuccess);
      if (calls != nullptr) *calls = emulation::TakeCounts().calls;
      EXPECT_TRUE(stream.RunsDry()) << passing;
      return pending.ok() ? pending->Wait() : pending.status();
    };
    int calls = 0;
    for (int i = 0; i < 2; ++i) ASSERT_TRUE(IsOk(step(-1, &calls).status()));
    int failures = 0;
    for (int passing = 0; passing < calls; ++passing) {
      const absl::Status status = step(passing).status();
      if (status.ok()) continue;  // The table was on the device already.
      ++failures;
      ASSERT_TRUE(Fails(status, ErrorKind::kArgument, {" failed on cuda:"})) << passing;
      // If it failed after the round, the next step tells the other ranks.
      absl::StatusOr<StepResult> next = step(-1);
      if (!next.ok()) {
        ASSERT_TRUE(Fails(next.status(), ErrorKind::kArgument, {"could not write"})) << passing;
        next = step(-1);
      }
      ASSERT_EQ(Must(next).norm, 5) << passing;
    }
    EXPECT_GE(failures, calls - 1);
  });
}

TEST(QueuedEnding, ForkedChildDoesNotWaitAndTheParentsStepGoesOn) {
  Pair pair;
  pair.stream.Hold();
  const PendingStep pending = pair.Queue();
  const pid_t child = fork();
  if (child == 0) {
    pair.job->Close();
    _exit(Fails(pending.Wait().status(), ErrorKind::kUnavailable, {"forked"}) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  pair.stream.Release();
  EXPECT_TRUE(IsOk(pair.PeerSteps()));
  EXPECT_EQ(Must(pending.Wait()).norm, 5);
}

TEST(QueuedEndingDeathTest, WhenTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_a_step_queued = [] {
    static auto* const pair = new Pair;
    // As CUDA's own exit, which waits for its streams.
    std::ignore = std::atexit([] { _exit(pair->stream.RunsDry() ? 7 : 1); });
    pair->Queue();
    std::exit(0);
  };
  EXPECT_EXIT(exit_with_a_step_queued(), testing::ExitedWithCode(7), "");
}

}  // namespace
}  // namespace gradcoord::test
