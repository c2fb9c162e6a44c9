// One rank that takes steps through the worker library, and checks every answer.
//
//     gradcoord-bench-rank ADDRESS JOB RANK WORLD_SIZE
//
// It answers once when it has joined and declared, and then once for each command:
//   rounds N   One round to line the ranks up, then N more. Gives the seconds of those.
//   watch N    Answers at once. Then takes a round after each pause of N ms until the next
//              command, and gives the seconds of the worst.

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "gradcoord/proto/grpc_locks.h"
#include "gradcoord/worker/job.h"
#include "work.h"

namespace gradcoord::bench {
namespace {

constexpr int kPartitions = 2;

template <typename T>
T Unwrap(absl::StatusOr<T> value) {
  if (!value.ok()) Fail(Describe(value.status()));
  return *std::move(value);
}

class Rank {
 public:
  explicit Rank(const JobOptions& options)
      : job_(Unwrap(Connect(options))),
        layout_(Unwrap(job_.Declare(ShardsOf(job_.rank(), job_.world_size(), kPartitions)))) {
    for (int i = 0; i < kPartitions; ++i) {
      gradients_.push_back({layout_.shards()[i].name, {&values_[i], 1, DType::kFloat32}});
    }
  }

  double Rounds(int count) {
    Step();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < count; ++i) Step();
    return SecondsSince(start);
  }

  double Watch(int pause_ms) {
    double worst = 0;
    pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    Answer(0);  // The next command may be sent, and will not hide in the input's buffer.
    do {
      const Clock::time_point start = Clock::now();
      Step();
      worst = std::max(worst, SecondsSince(start));
    } while (poll(&input, 1, pause_ms) == 0);
    return worst;
  }

 private:
  void Step() {
    std::fill(values_.begin(), values_.end(), GradientOf(++round_));
    const LocalLoss loss = {.loss_sum = LossOf(job_.rank(), round_), .weight = 1, .count = 1};
    const StepResult result = Unwrap(layout_.FinishStep(gradients_, loss));
    CheckLossSum(job_.world_size(), round_, result.loss_sum);
    CheckNorm(job_.world_size(), kPartitions, round_, result.norm);
  }

  Job job_;
  Layout layout_;
  std::vector<float> values_ = std::vector<float>(kPartitions);
  std::vector<Gradient> gradients_;
  int64_t round_ = 0;
};

void Run(int argc, char** argv) {
  if (argc != 5) Fail("usage: gradcoord-bench-rank ADDRESS JOB RANK WORLD_SIZE");
  proto::SkipLockOrderChecks();
  Rank rank({.address = argv[1],
             .job = argv[2],
             .rank = ParseCount(argv[3]),
             .world_size = ParseCount(argv[4])});
  Answer(0);
  std::string command;
  for (int count = 0; std::cin >> command >> count;) {
    if (command != "rounds" && command != "watch") Fail("there is no command " + command);
    Answer(command == "rounds" ? rank.Rounds(count) : rank.Watch(count));
  }
}

}  // namespace
}  // namespace gradcoord::bench

int main(int argc, char** argv) { gradcoord::bench::Run(argc, argv); }
