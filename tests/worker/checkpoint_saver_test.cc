#include "gradcoord/worker/checkpoint_saver.h"

#include <fstream>
#include <future>
#include <thread>

#include "cluster.h"

namespace gradcoord::test {
namespace {

// A trainer's side of the saver. Its threads write an empty file for each rank.
class Writers {
 public:
  explicit Writers(const Job& job) : job_(job) {}

  std::shared_future<void> disk;  // If it is set, writes wait for it.
  int failures = 0;               // Of the coming writes.
  size_t bytes = 1;

  auto Begin() {
    return [this](const std::shared_ptr<CheckpointDraft>& draft) {
      threads_.emplace_back([this, draft, fails = failures-- > 0, ready = disk] {
        if (ready.valid()) ready.wait();
        fails ? static_cast<void>(draft->Fail("no space")) : Write(*draft);
        draft->End();
      });
      return bytes;
    };
  }

 private:
  void Write(CheckpointDraft& draft) const {
    std::error_code gone;
    std::filesystem::create_directory(draft.path(), gone);
    std::ofstream(draft.path() / ("part" + std::to_string(job_.rank()))).close();
    if (draft.AwaitParts("part*", job_.world_size()).value_or(false)) {
      EXPECT_TRUE(Must(draft.Publish({})));
    }
  }

  const Job& job_;
  std::vector<std::jthread> threads_;
};

using Steps = std::vector<int64_t>;

TEST(CheckpointSaver, SmallStatesQueueBehindABusyDiskAndLargeOnesArePutOff) {
  for (const auto& [bytes, queued] : {std::pair<size_t, int>(1, 8), {33 << 20, 1}}) {
    const TemporaryFolder folder;
    Cluster().Run(2, [&](Job& job) {
      CheckpointSaver saver(folder.path(), {.every = 1, .keep = 100});
      Writers writers(job);
      std::promise<void> ready;
      writers.bytes = bytes;
      if (job.rank() == 1) writers.disk = ready.get_future().share();
      EXPECT_EQ(Must(saver.Open(job)), std::nullopt);
      Steps begun;
      for (int step = 1; step < 12 && Must(saver.HasRoom(job, step)); ++step) {
        EXPECT_TRUE(IsOk(saver.SaveSoon(job, step, writers.Begin())));
        begun.push_back(step);
      }
      ready.set_value();
      EXPECT_EQ(std::ssize(begun), queued);
      EXPECT_FALSE(saver.IsDue(queued, true));
      EXPECT_TRUE(saver.IsDue(queued + 1, false));
      EXPECT_TRUE(Must(saver.Settle(job, queued)));
      EXPECT_EQ(Must(saver.folder().Steps()), begun);
      EXPECT_EQ(Must(saver.Open(job)), queued);
    });
  }
}

TEST(CheckpointSaver, OneRanksFailingDiskIsTriedAgainUntilPatienceEnds) {
  for (const int minutes : {1, 0}) {
    const TemporaryFolder folder;
    Cluster().Run(2, [&](Job& job) {
      CheckpointSaver saver(folder.path(), {.patience = std::chrono::minutes(minutes)});
      Writers writers(job);
      writers.failures = job.rank();
      Must(saver.Open(job));
      const absl::Status status = saver.SaveNow(job, 3, /*insist=*/true, writers.Begin());
      const std::string step = folder / "step-000000003";
      EXPECT_EQ(status, minutes > 0 ? absl::OkStatus()
                                    : absl::InvalidArgumentError("cannot write \"" + step +
                                                                 "\" (no space)"));
      EXPECT_EQ(std::filesystem::exists(step), minutes > 0);
    });
  }
}

TEST(CheckpointSaver, ARankWithAnotherFolderIsAtFault) {
  const TemporaryFolder folders[2];
  Cluster().Run(2, [&](Job& job) {
    CheckpointSaver saver(folders[job.rank()].path(), {});
    const absl::Status status = saver.Open(job).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"is not the one that rank 0 has"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
  });
}

TEST(CheckpointSaver, RanksThatKnowTheCoordinatorByOtherAddressesFindRankZerosClaim) {
  const TemporaryFolder path;
  Cluster().Run(2, [&](Job& job) {
    CheckpointFolder folder(path.path());
    const std::string address = "address" + std::to_string(job.rank());
    const Claimant own = {Claimant::HashJob("job", address), job.run(), 7U + job.rank()};
    const Fence fence = Must(FenceFolder(job, folder, own));
    EXPECT_TRUE(std::filesystem::is_directory(path / CheckpointFolder::ClaimName(fence.first)));
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

}  // namespace
}  // namespace gradcoord::test
