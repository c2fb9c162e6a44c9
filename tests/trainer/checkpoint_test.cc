#include <gtest/gtest.h>

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_directory.h"
#include "scratch.h"

namespace gradcoord::trainer {
namespace {

// The first is too small to give every rank an element.
const std::vector<Parameter> kParameters = {{"small", {2}, 0, 2}, {"large", {7, 3}, 2, 21}};

class CheckpointTest : public testing::Test {
 protected:
  CheckpointDirectory At(Placement placement, std::vector<Parameter> parameters = kParameters) {
    return {scratch_.Path(""), std::move(parameters), placement, MakeRecipe({}, 9)};
  }

  // Rank 0's view, in an epoch of job 1 that has claimed the directory.
  CheckpointDirectory Owner(uint64_t attempt, Placement placement = {}) {
    CheckpointDirectory directory = At(placement);
    EXPECT_EQ(directory.BeginClaim({1, 1, attempt}), absl::OkStatus());
    EXPECT_EQ(directory.CompleteClaim(attempt), absl::OkStatus());
    return directory;
  }

  // Every element of every array and step is different.
  static TrainingState StateAt(Placement placement, int64_t step) {
    const auto slice = [&](int array) {
      std::vector<float> whole(23);
      for (size_t i = 0; i < whole.size(); ++i) whole[i] = 1000 * step + 100 * array + i;
      return Sharding(kParameters, placement).OwnSlice(whole);
    };
    return {step, slice(0), {step - 1, slice(1), slice(2)}};
  }

  void WriteSlices(int world_size, int replicas, int64_t step, uint64_t attempt) {
    for (Placement at = {0, world_size, replicas}; at.rank < world_size; ++at.rank) {
      ASSERT_EQ(At(at).WriteSlice(attempt, StateAt(at, step)), absl::OkStatus());
    }
  }

  void Save(int world_size, int replicas, int64_t step, uint64_t attempt) {
    const Placement first = {0, world_size, replicas};
    const CheckpointDirectory owner = Owner(attempt, first);
    WriteSlices(world_size, replicas, step, attempt);
    ASSERT_EQ(owner.Publish(attempt, StateAt(first, step)), absl::OkStatus());
  }

  void ExpectStep(int64_t step, Placement at = {}) {
    const auto loaded = At(at).Load();
    ASSERT_TRUE(loaded.ok()) << loaded.status();
    EXPECT_TRUE(loaded->state == StateAt(at, step)) << at.rank << " of " << at.world_size;
  }

  static void ExpectError(const absl::Status& status, const char* words) {
    EXPECT_NE(status.message().find(words), std::string::npos) << status;
  }

  std::set<std::string> Names() const {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(scratch_.Path(""))) {
      names.insert(entry.path().filename());
    }
    return names;
  }

  const Scratch& scratch() const { return scratch_; }

 private:
  Scratch scratch_;
};

TEST_F(CheckpointTest, LoadGivesEachRankItsSliceWhateverTheShardingThatSaved) {
  const std::vector<std::pair<int, int>> jobs = {{1, 1}, {2, 1}, {3, 1}, {3, 3}, {10, 2}};
  int64_t step = 0;
  for (const auto& [saved_size, saved_replicas] : jobs) {
    Save(saved_size, saved_replicas, ++step, 1);
    for (const auto& [world_size, replicas] : jobs) {
      for (int rank = 0; rank < world_size; ++rank) ExpectStep(step, {rank, world_size, replicas});
    }
  }
}

TEST_F(CheckpointTest, LoadAfterEachStageOfASaveGivesAWholeCheckpoint) {
  Save(3, 1, 5, 1);
  WriteSlices(3, 1, 6, 1);  // This attempt then crashes.
  ExpectStep(5);
  WriteSlices(2, 1, 6, 2);
  ExpectStep(5);
  ASSERT_TRUE(Owner(2, {0, 2}).Publish(2, StateAt({0, 2}, 6)).ok());
  ExpectStep(6);
  Owner(3).Sweep();
  ExpectStep(6);
  EXPECT_EQ(Names(), (std::set<std::string>{"manifest.gcd", "shard-6-0000000000000002-0.gcd",
                                            "shard-6-0000000000000002-1.gcd"}));
}

TEST_F(CheckpointTest, LoadAfterACrashInTheFirstSaveStartsAgain) {
  Owner(1);
  WriteSlices(2, 1, 1, 1);
  Owner(2);
  EXPECT_EQ(At({}).Load().value().id.step, 0);
  Owner(3).Sweep();
  EXPECT_EQ(Names(), std::set<std::string>{"manifest.gcd"});
}

TEST_F(CheckpointTest, SweepRemovesDraftsButNothingThatOnlyLooksLikeAShard) {
  Save(1, 1, 5, 1);
  const std::string shard = scratch().Read("shard-5-0000000000000001-0.gcd");
  for (const char* name : {"notes.tmp", "shard-5-0000000000000001-0.gcd.bak", "shard-5-1-0.gcd",
                           "shard-05-0000000000000001-0.gcd", "shard-4-0000000000000001-0.gcd"}) {
    scratch().Write(name, shard);
  }
  scratch().Write("shard-3-0000000000000001-0.gcd", "mine");
  std::filesystem::create_symlink("notes.tmp",
                                  scratch().Path("shard-2-0000000000000001-0.gcd.tmp"));
  const std::set<std::string> kept = Names();
  scratch().Write("shard-6-0000000000000001-0.gcd.tmp", shard.substr(0, 10));
  Owner(3).Sweep();
  EXPECT_EQ(Names(), kept);
}

TEST_F(CheckpointTest, PublishWithoutEveryShardKeepsTheLastCheckpoint) {
  Save(1, 1, 5, 1);
  ASSERT_TRUE(At({0, 2}).WriteSlice(1, StateAt({0, 2}, 6)).ok());
  ExpectError(Owner(1, {0, 2}).Publish(1, StateAt({0, 2}, 6)), "which rank 1 has written");
  ExpectStep(5);
}

TEST_F(CheckpointTest, OwnerThatWasReplacedNeitherPublishesNorSweeps) {
  const CheckpointDirectory frozen = Owner(1);
  WriteSlices(1, 1, 5, 1);
  Save(2, 1, 9, 2);
  WriteSlices(2, 1, 10, 2);  // Not published yet.
  const std::set<std::string> names = Names();
  ExpectError(frozen.Publish(1, StateAt({}, 5)), "another run has taken it over");
  frozen.Sweep();
  EXPECT_EQ(Names(), names);
  ExpectStep(9);
}

TEST_F(CheckpointTest, OwnerThatFrozeWhileClaimingDoesNotRevokeItsSuccessor) {
  CheckpointDirectory frozen = At({});
  ASSERT_TRUE(frozen.BeginClaim({1, 1, 1}).ok());
  const CheckpointDirectory successor = Owner(2);
  frozen.CompleteClaim(1).IgnoreError();
  WriteSlices(1, 1, 5, 2);
  EXPECT_EQ(successor.Publish(2, StateAt({}, 5)), absl::OkStatus());
  EXPECT_FALSE(frozen.Publish(2, StateAt({}, 5)).ok());
}

TEST_F(CheckpointTest, BeginClaimBesideALiveClaimNeedsTheSameNameOrRun) {
  const CheckpointDirectory owner = Owner(1);
  const std::set<std::string> names = Names();
  EXPECT_EQ(At({}).BeginClaim({.job = 1, .run = 2, .attempt = 2}), absl::OkStatus());
  EXPECT_EQ(At({}).BeginClaim({.job = 2, .run = 1, .attempt = 2}), absl::OkStatus());
  ExpectError(At({}).BeginClaim({.job = 2, .run = 2, .attempt = 2}), "is in use by another run");
  EXPECT_EQ(Names(), names);
}

TEST_F(CheckpointTest, ClaimRemovesADeadJobsAndNoOtherFolder) {
  const std::string dead = "claim-0000000000000007-0000000000000007-0000000000000007.tmp";
  std::filesystem::create_directory(scratch().Path(dead));
  std::filesystem::create_directory(scratch().Path("claim-7-7-7.tmp"));
  const CheckpointDirectory owner = Owner(1);
  EXPECT_FALSE(Names().contains(dead));
  EXPECT_TRUE(Names().contains("claim-7-7-7.tmp"));
}

TEST_F(CheckpointTest, LoadForAnotherModelOfTheSameSizeIsRefused) {
  Save(1, 1, 5, 1);
  ExpectError(At({}, {kParameters[0], {"large", {3, 7}, 2, 21}}).Load().status(),
              R"(holds the model "small [2]; large [7, 3]", not "small [2]; large [3, 7]")");
}

TEST_F(CheckpointTest, LoadOfWholeFilesWithImpossibleContentIsRefused) {
  Save(2, 1, 5, 1);
  ASSERT_TRUE(At({1, 2}).WriteSlice(1, StateAt({1, 3}, 5)).ok());
  ExpectError(At({}).Load().status(), "an array has 32 bytes; expected 48");
  for (const Manifest& manifest : {Manifest{{5}, 0}, Manifest{{5}, -1}, Manifest{{5}, 1 << 20},
                                   Manifest{{5}, 2, 6}, Manifest{{-5}, 2}}) {
    ASSERT_TRUE(WriteManifest(scratch().Path("manifest.gcd"), manifest).ok());
    ExpectError(At({}).Load().status(), "it is corrupt: it counts");
  }
}

}  // namespace
}  // namespace gradcoord::trainer
