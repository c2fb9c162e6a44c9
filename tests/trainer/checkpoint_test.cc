#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_directory.h"
#include "engine/sharding.h"
#include "gradcoord/worker/file_checksum.h"
#include "scratch.h"

namespace gradcoord::trainer {
namespace {

// The first is too small to give every rank an element.
const std::vector<Shard> kParameters = {{"small", {2}}, {"large", {7, 3}}};

class CheckpointTest : public testing::Test {
 protected:
  // Rank 0's view, in an epoch of job 1 that has claimed the directory.
  std::unique_ptr<CheckpointFolder> Owner(uint64_t attempt) {
    auto folder = std::make_unique<CheckpointFolder>(path());
    EXPECT_EQ(Begin(*folder, {1, 1, attempt}), absl::OkStatus());
    EXPECT_EQ(folder->CompleteFence(), absl::OkStatus());
    EXPECT_EQ(EnsureManifest(*folder, attempt), absl::OkStatus());
    return folder;
  }

  static absl::Status Begin(CheckpointFolder& folder, const Claimant& claimant) {
    EXPECT_EQ(folder.Claim(claimant), absl::OkStatus());
    return folder.BeginFence(claimant);
  }

  // Every element of every array and step is different.
  static TrainingState StateAt(Placement placement, int64_t step) {
    const Sharding sharding(kParameters, placement);
    TrainingState state = {step, step - 1};
    for (size_t array = 0; array < state.arrays.size(); ++array) {
      std::vector<float> whole(23);
      for (size_t i = 0; i < whole.size(); ++i) whole[i] = 1000 * step + 100 * array + i;
      state.arrays[array].resize(sharding.slice_size());
      sharding.Take(whole, placement.shard_rank(), state.arrays[array]);
    }
    return state;
  }

  void WriteSlices(int shards, int64_t step, uint64_t attempt) {
    for (int index = 0; index < shards; ++index) {
      ASSERT_EQ(WriteShard(path(), {{step, attempt}, index}, StateAt({index, shards}, step)),
                absl::OkStatus());
    }
  }

  static absl::Status Publish(const CheckpointFolder& folder, int shards, int64_t step,
                              uint64_t attempt) {
    return PublishManifest(
        folder,
        {{{step, attempt}, shards, step - 1}, MakeRecipe({}, 9), DescribeModel(kParameters)});
  }

  void Save(int shards, int64_t step, uint64_t attempt) {
    const auto owner = Owner(attempt);
    WriteSlices(shards, step, attempt);
    ASSERT_EQ(Publish(*owner, shards, step, attempt), absl::OkStatus());
  }

  absl::StatusOr<Checkpoint> Load(const std::vector<Shard>& parameters = kParameters) {
    return LoadCheckpoint(path(), parameters, MakeRecipe({}, 9));
  }

  void ExpectStep(int64_t step) {
    const auto loaded = Load();
    ASSERT_TRUE(loaded.ok()) << loaded.status();
    EXPECT_TRUE(loaded->state == StateAt({}, step)) << step;
  }

  std::string path() const { return scratch_.Path(""); }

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

TEST_F(CheckpointTest, LoadGivesTheWholeStateWhateverTheShardingThatSaved) {
  int64_t step = 0;
  for (const int shards : {1, 2, 3, 5, 30}) {
    Save(shards, ++step, 1);
    ExpectStep(step);
  }
}

TEST_F(CheckpointTest, LoadAfterEachStageOfASaveGivesAWholeCheckpoint) {
  Save(3, 5, 1);
  WriteSlices(3, 6, 1);  // This attempt then crashes.
  ExpectStep(5);
  WriteSlices(2, 6, 2);
  ExpectStep(5);
  ASSERT_TRUE(Publish(*Owner(2), 2, 6, 2).ok());
  ExpectStep(6);
  SweepShards(*Owner(3));
  ExpectStep(6);
  EXPECT_EQ(Names(), (std::set<std::string>{"manifest.gcd", "shard-6-0000000000000002-0.gcd",
                                            "shard-6-0000000000000002-1.gcd"}));
}

TEST_F(CheckpointTest, LoadAfterACrashInTheFirstSaveStartsAgain) {
  Owner(1);
  WriteSlices(2, 1, 1);
  Owner(2);
  EXPECT_EQ(Load().value().id.step, 0);
  SweepShards(*Owner(3));
  EXPECT_EQ(Names(), std::set<std::string>{"manifest.gcd"});
}

TEST_F(CheckpointTest, SweepRemovesDraftsButNothingThatOnlyLooksLikeAShard) {
  Save(1, 5, 1);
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
  SweepShards(*Owner(3));
  EXPECT_EQ(Names(), kept);
}

TEST_F(CheckpointTest, PublishWithoutEveryShardKeepsTheLastCheckpoint) {
  Save(1, 5, 1);
  ASSERT_TRUE(WriteShard(path(), {{6, 1}, 0}, StateAt({0, 2}, 6)).ok());
  ExpectError(Publish(*Owner(1), 2, 6, 1), "which rank 1 has written");
  ExpectStep(5);
}

TEST_F(CheckpointTest, OwnerThatWasReplacedNeitherPublishesNorSweeps) {
  const auto frozen = Owner(1);
  WriteSlices(1, 5, 1);
  Save(2, 9, 2);
  WriteSlices(2, 10, 2);  // Not published yet.
  const std::set<std::string> names = Names();
  ExpectError(Publish(*frozen, 1, 5, 1), "another run has taken it over");
  SweepShards(*frozen);
  EXPECT_EQ(Names(), names);
  ExpectStep(9);
}

TEST_F(CheckpointTest, OwnerThatFrozeWhileClaimingDoesNotRevokeItsSuccessor) {
  CheckpointFolder frozen(path());
  ASSERT_TRUE(Begin(frozen, {1, 1, 1}).ok());
  const auto successor = Owner(2);
  frozen.CompleteFence().IgnoreError();
  WriteSlices(1, 5, 2);
  EXPECT_EQ(Publish(*successor, 1, 5, 2), absl::OkStatus());
  EXPECT_FALSE(Publish(frozen, 1, 5, 2).ok());
}

TEST_F(CheckpointTest, BeginFenceBesideALiveClaimNeedsTheSameNameOrRun) {
  const auto owner = Owner(1);
  const std::set<std::string> names = Names();
  const auto begin = [&](const Claimant& claimant) {
    CheckpointFolder folder(path());
    return Begin(folder, claimant);
  };
  EXPECT_EQ(begin({.job = 1, .run = 2, .attempt = 2}), absl::OkStatus());
  EXPECT_EQ(begin({.job = 2, .run = 1, .attempt = 2}), absl::OkStatus());
  ExpectError(begin({.job = 2, .run = 2, .attempt = 2}), "is in use by another run");
  EXPECT_EQ(Names(), names);
}

TEST_F(CheckpointTest, ClaimRemovesADeadJobsAndNoOtherFolder) {
  const std::string dead = "claim-0000000000000007-0000000000000007-0000000000000007.tmp";
  std::filesystem::create_directory(scratch().Path(dead));
  std::filesystem::create_directory(scratch().Path("claim-7-7-7.tmp"));
  const auto owner = Owner(1);
  EXPECT_FALSE(Names().contains(dead));
  EXPECT_TRUE(Names().contains("claim-7-7-7.tmp"));
}

TEST_F(CheckpointTest, FenceFailsIfAJobsClaimCannotBeEmptied) {
  namespace fs = std::filesystem;
  const std::filesystem::path claim = scratch().Path(CheckpointFolder::ClaimName({1, 1, 1}));
  std::filesystem::create_directories(claim / "kept");
  std::filesystem::permissions(claim, std::filesystem::perms::owner_write,
                               std::filesystem::perm_options::remove);
  std::filesystem::permissions(path(), std::filesystem::perms::all);
  const uid_t user = geteuid();
  if (user == 0 && seteuid(65534) != 0) GTEST_SKIP() << "root can remove anything";
  CheckpointFolder folder(path());
  EXPECT_EQ(folder.BeginFence({1, 1, 2}), absl::OkStatus());
  ExpectError(folder.CompleteFence(), "which cannot be removed: Permission denied");
  ASSERT_EQ(seteuid(user), 0);
  for (const std::string& name : Names())
    std::filesystem::permissions(scratch().Path(name), std::filesystem::perms::all);
}

TEST_F(CheckpointTest, LoadForAnotherModelOfTheSameSizeIsRefused) {
  Save(1, 5, 1);
  ExpectError(Load({kParameters[0], {"large", {3, 7}}}).status(),
              R"(holds the model "small [2]; large [7, 3]", not "small [2]; large [3, 7]")");
}

TEST_F(CheckpointTest, LoadOfWholeFilesWithImpossibleContentIsRefused) {
  Save(2, 5, 1);
  ASSERT_TRUE(WriteShard(path(), {{5, 1}, 1}, StateAt({1, 3}, 5)).ok());
  ExpectError(Load().status(), "an array has 32 bytes; expected 48");
  for (const Counters& counters : {Counters{{5}, 0}, Counters{{5}, -1}, Counters{{5}, 1 << 20},
                                   Counters{{5}, 2, 6}, Counters{{-5}, 2}}) {
    ASSERT_TRUE(WriteManifest(path(), {counters}).ok());
    ExpectError(Load().status(), "it is corrupt: it counts");
  }
}

class StepFolderTest : public CheckpointTest {
 protected:
  // Makes a claim that names no job, and in it a draft with one file.
  static std::filesystem::path Write(CheckpointFolder& folder) {
    EXPECT_EQ(folder.Claim({.attempt = CheckpointFolder::NewAttempt()}), absl::OkStatus());
    std::filesystem::path draft = folder.claim() / "draft";
    std::filesystem::create_directory(draft);
    std::ofstream(draft / "part") << "bytes";
    return draft;
  }
};

TEST_F(StepFolderTest, PublishKeepsTheNewestAndWhatIsNotAStep) {
  for (const char* name : {"step-7", "step-000000001.bak"}) scratch().Write(name, "mine");
  CheckpointFolder folder(path());
  for (const int64_t step : {5, 999'999'999, 1'000'000'000, 1'000'000'000, 6}) {
    ASSERT_TRUE(folder.PublishStep(Write(folder), step, 2, {}).value());
  }
  folder.Release();
  EXPECT_EQ(folder.Steps().value(), (std::vector<int64_t>{999'999'999, 1'000'000'000}));
  EXPECT_EQ(scratch().Read("step-1000000000/part"), "bytes");
  EXPECT_EQ(Names(), (std::set<std::string>{"step-000000001.bak", "step-1000000000", "step-7",
                                            "step-999999999"}));
}

TEST_F(StepFolderTest, SignsOfDivergenceDisplaceNoSoundCheckpoint) {
  CheckpointFolder folder(path());
  const auto publish = [&](int64_t step, StateHealth health) {
    return folder.PublishStep(Write(folder), step, 1, health).value();
  };
  EXPECT_TRUE(publish(1, {false, std::nullopt}));  // There is no better one.
  EXPECT_TRUE(publish(2, {true, true}));
  EXPECT_FALSE(publish(3, {false, std::nullopt}));
  EXPECT_FALSE(publish(4, {false, false}));
  EXPECT_TRUE(publish(5, {true, false}));
  EXPECT_TRUE(publish(6, {false, true}));
  EXPECT_EQ(folder.Steps().value(), (std::vector<int64_t>{2, 6}));
  EXPECT_TRUE(publish(7, {true, std::nullopt}));
  EXPECT_EQ(folder.Steps().value(), std::vector<int64_t>{7});
}

TEST_F(StepFolderTest, SealedFileMustStayAsItWas) {
  const std::string text(600'000, 'x');
  scratch().Write("data", text);
  const std::filesystem::path file = scratch().Path("data");
  EXPECT_FALSE(VerifyFile(file).ok());
  ASSERT_EQ(SealFile(file), absl::OkStatus());
  EXPECT_EQ(VerifyFile(file), absl::OkStatus());
  for (const std::string& other :
       {text + "x", text.substr(1), text.substr(1) + "y", std::string()}) {
    scratch().Write("data", other);
    ExpectError(VerifyFile(file), "\"data\" is damaged");
  }
}

TEST_F(StepFolderTest, WriterThatWasFencedOutPublishesNothing) {
  CheckpointFolder frozen(path());
  const std::filesystem::path draft = Write(frozen);
  CheckpointFolder successor(path());
  ASSERT_EQ(successor.BeginFence({}), absl::OkStatus());
  ASSERT_EQ(successor.CompleteFence(), absl::OkStatus());
  EXPECT_FALSE(frozen.PublishStep(draft, 5, 2, {}).ok());
  EXPECT_EQ(Names(), std::set<std::string>{});
}

}  // namespace
}  // namespace gradcoord::trainer
