#include "gradcoord/server/directory_store.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <map>
#include <thread>

#include "gradcoord/core/files.h"
#include "gradcoord/server/coordinator.h"
#include "staging.h"

namespace gradcoord::server {
namespace {

namespace fs = std::filesystem;

std::string Contents(const Path& path) { return InputFile(path).Read(SIZE_MAX); }

void Overwrite(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

testing::AssertionResult Says(const absl::Status& status, const std::string& phrase) {
  if (status.ToString().find(phrase) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status;
}

class DirectoryStoreTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  std::unique_ptr<Store> Open() const { return OpenDirectoryStore(root_).value(); }
  Path OnlyJobFile() const { return ListFolder(root_ / "jobs", "*.job").at(0); }

  const Path root_ = Path(testing::TempDir()) / ("gradcoord-store-" + RandomHex());
  const std::unique_ptr<Store> store_ = Open();
};

TEST_F(DirectoryStoreTest, EachWriteNeedsTheLastVersion) {
  EXPECT_EQ(store_->ReadJob("run")->version, "");
  const StoreVersion first = store_->SwapJob({"run", 1, "same"}).value();
  EXPECT_TRUE(absl::IsAborted(Open()->SwapJob({"run", 1, "other"}).status()));
  const StoreVersion second = Open()->SwapJob({"run", 1, "same", first}).value();
  EXPECT_TRUE(absl::IsAborted(store_->SwapJob({"run", 1, "other", first}).status()));
  EXPECT_TRUE(absl::IsAborted(store_->RemoveJob("run", first)));
  EXPECT_EQ(store_->ReadJob("run")->record, "same");

  EXPECT_TRUE(store_->RemoveJob("run", second).ok());
  EXPECT_TRUE(absl::IsAborted(store_->SwapJob({"run", 1, "other", second}).status()));
  EXPECT_TRUE(fs::is_empty(root_ / "jobs"));
  EXPECT_TRUE(fs::is_empty(root_ / "staging"));
}

TEST_F(DirectoryStoreTest, AnyNameAndAnyRecordComeBack) {
  std::map<std::string, std::string> written;
  for (const std::string& name : std::vector<std::string>{
           "../../up", "/", ".", "..", "lease", "Run", "run", "a.b", "a_b", "a\nb", "é",
           std::string("a\0b", 3), std::string(256, 'x'), std::string(255, 'x')}) {
    written[name] = name + std::string("\0\xff\nterm 1\n", 10);
    ASSERT_TRUE(store_->SwapJob({name, 1, written[name]}).ok()) << name;
  }
  for (int i = 0; i < 60; ++i) {  // So that there is a second page.
    written[std::to_string(i)] = "more";
    ASSERT_TRUE(store_->SwapJob({std::to_string(i), 1, "more"}).ok());
  }
  std::map<std::string, std::string> listed;
  std::string position;
  do {
    const JobPage page = Open()->ListJobs(position).value();
    for (const StoredJob& job : page.jobs) EXPECT_TRUE(listed.emplace(job.job, job.record).second);
    position = page.next;
  } while (!position.empty());
  EXPECT_EQ(listed, written);
}

TEST_F(DirectoryStoreTest, EveryCutAndChangedByteIsFoundAndLeftAsItIs) {
  const StoreVersion version = store_->SwapJob({"run", 1, "record"}).value();
  const Path path = OnlyJobFile();
  const std::string good = Contents(path);
  for (size_t i = 0; i < good.size(); ++i) {
    std::string changed = good;
    changed[i] ^= 4;
    for (const std::string& bad : {good.substr(0, i), changed}) {
      Overwrite(path, bad);
      const JobPage page = store_->ListJobs("").value();
      ASSERT_TRUE(page.jobs.empty()) << bad;
      ASSERT_EQ(page.damaged.at(0).key, store_->KeyOf("run"));
      const absl::Status status = store_->ReadJob("run").status();
      ASSERT_TRUE(absl::IsDataLoss(status)) << bad;
      ASSERT_TRUE(Says(status, path));
      ASSERT_TRUE(absl::IsDataLoss(store_->SwapJob({"run", 2, "new", version}).status()));
      ASSERT_TRUE(absl::IsDataLoss(store_->RemoveJob("run", version)));
      ASSERT_EQ(Contents(path), bad);
    }
  }
}

TEST_F(DirectoryStoreTest, LaterFormatIsNotCalledCorrupt) {
  Overwrite(root_ / "lease", "gradcoord-store 2\nanything");
  EXPECT_TRUE(absl::IsDataLoss(store_->ReadLease().status()));
  EXPECT_TRUE(Says(store_->ReadLease().status(), "from a later release: it has format 2"));
}

TEST_F(DirectoryStoreTest, CopyOfARecordIsRefusedAndOtherFilesAreIgnored) {
  ASSERT_TRUE(store_->SwapJob({"run", 1, "record"}).ok());
  const Path path = OnlyJobFile();
  fs::copy(path, path.string() + ".old");
  EXPECT_EQ(store_->ListJobs("")->jobs.size(), 1);
  fs::copy(path, root_ / "jobs" / "copy.job");
  const JobPage page = store_->ListJobs("").value();
  EXPECT_EQ(page.jobs.size(), 1);
  EXPECT_NE(page.damaged.at(0).problem.find("copy.job has the wrong name"), std::string::npos);
}

TEST_F(DirectoryStoreTest, DamagedRecordIsSetAsideButNotOneThatHasReplacedIt) {
  const Path path = root_ / "jobs" / store_->KeyOf("run");
  Overwrite(path, "torn");
  const DamagedRecord damaged = store_->ListJobs("")->damaged.at(0);
  EXPECT_EQ(Contents(store_->SetAside(damaged).value()), "torn");
  EXPECT_TRUE(absl::IsAborted(store_->SetAside(damaged).status()));

  fs::create_directories(path / "folder");
  EXPECT_TRUE(fs::exists(Path(store_->SetAside(damaged).value()) / "folder"));
  fs::create_symlink(path, path);
  EXPECT_TRUE(fs::is_symlink(store_->SetAside(damaged).value()));

  const StoreVersion version = store_->SwapJob({"run", 1, "sound"}).value();
  EXPECT_TRUE(absl::IsAborted(store_->SetAside(damaged).status()));
  EXPECT_TRUE(store_->SetAside({damaged.key, "it makes no sense", version}).ok());
  EXPECT_TRUE(fs::is_empty(root_ / "jobs"));
}

TEST_F(DirectoryStoreTest, OpeningDeletesOldClaimsAndNothingElse) {
  Overwrite(root_ / "staging" / "lease.0123.claim", "half");
  Overwrite(root_ / "staging" / "notes.txt", "mine");
  Open();
  EXPECT_FALSE(fs::exists(root_ / "staging" / "lease.0123.claim"));
  EXPECT_TRUE(fs::exists(root_ / "staging" / "notes.txt"));
}

TEST_F(DirectoryStoreTest, FileInPlaceOfTheDirectoryIsRefused) {
  Overwrite(root_ / "file", "mine");
  EXPECT_TRUE(Says(OpenDirectoryStore(root_ / "file").status(), "cannot keep state in"));
  EXPECT_EQ(Contents(root_ / "file"), "mine");
}

TEST_F(DirectoryStoreTest, WriterThatPausesAfterItsLastCheckLosesToARival) {
  const Staging staging(root_ / "staging");
  const Path target = root_ / "file";
  using Change = std::optional<std::string_view>;
  for (const Change change : {Change("slow"), Change()}) {
    Overwrite(target, "first");
    int checks = 0;
    const absl::Status status = staging.Swap(target, change, [&] {
      if (Contents(target) != "first") return absl::AbortedError("changed");
      return ++checks == 2 ? staging.Swap(target, "quick", absl::OkStatus) : absl::OkStatus();
    });
    EXPECT_TRUE(absl::IsAborted(status)) << status;
    EXPECT_EQ(Contents(target), "quick");
  }
}

TEST_F(DirectoryStoreTest, RacingWritersLoseNoUpdate) {
  constexpr int kWriters = 4;
  constexpr int kEach = 25;
  std::vector<std::jthread> writers(kWriters);
  for (std::jthread& writer : writers) {
    writer = std::jthread([&] {
      const std::unique_ptr<Store> own = Open();
      for (int done = 0; done < kEach;) {
        StoredJob job = own->ReadJob("count").value();
        ++job.term;
        done += own->SwapJob(job).ok() ? 1 : 0;
      }
    });
  }
  writers.clear();
  EXPECT_EQ(store_->ReadJob("count")->term, kWriters * kEach);
}

TEST_F(DirectoryStoreTest, FrozenHolderBlocksNobodyAndIsGoneOnlyWhenDead) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    const std::unique_ptr<Store> own = Open();
    while (getppid() == parent) {
      own->SwapLease({1, 1, "child", "", {}, own->ReadLease()->version}).IgnoreError();
    }
    _exit(0);
  }
  const Lease held = {.holder = "child"};
  for (int i = 0; i < 20; ++i) {
    while (store_->ReadLease()->holder != held.holder) usleep(100);
    kill(child, SIGSTOP);
    waitpid(child, nullptr, WUNTRACED);
    EXPECT_FALSE(store_->HolderIsGone(held));
    EXPECT_TRUE(store_->SwapLease({1, 2, "parent", "", {}, store_->ReadLease()->version}).ok());
    kill(child, SIGCONT);
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  EXPECT_TRUE(store_->HolderIsGone(held));
}

TEST_F(DirectoryStoreTest, Version1OpensUnchanged) {
  fs::copy(GRADCOORD_TEST_DATA "/store-v1", root_, fs::copy_options::recursive);
  const Lease lease = store_->ReadLease().value();
  EXPECT_EQ(lease.store, 10241176085556431470U);
  EXPECT_EQ(lease.term, 1);
  EXPECT_EQ(lease.address, "node-a:7411");
  EXPECT_EQ(lease.duration, std::chrono::seconds(5));
  EXPECT_TRUE(store_->HolderIsGone(lease));
  const std::vector<StoredJob> jobs = store_->ListJobs("")->jobs;
  ASSERT_EQ(jobs.size(), 2);
  EXPECT_EQ(jobs[0].job, "fixed");
  EXPECT_EQ(jobs[1].job, "team/pool");
  EXPECT_EQ(store_->ReadJob("team/pool")->record, jobs[1].record);

  // A coordinator takes its jobs over, and has nothing to write. They have no history.
  Coordinator coordinator({}, v1::Leadership());
  for (const StoredJob& job : jobs) {
    v1::JobRecord record;
    ASSERT_TRUE(record.ParseFromString(job.record));
    EXPECT_EQ(coordinator.Restore(record, {}), std::nullopt);
  }
  coordinator.OnTick(std::chrono::seconds(1));
  EXPECT_TRUE(coordinator.output().writes.empty());
  const v1::StatusReply status = coordinator.Status({}, std::chrono::seconds(1));
  ASSERT_EQ(status.jobs_size(), 2);
  for (const v1::JobStatus& job : status.jobs()) {
    EXPECT_EQ(job.state(), v1::JobStatus::STATE_RECOVERING);
    EXPECT_EQ(job.history().ByteSizeLong(), 0);
  }

  // If nobody comes, each leaves a post-mortem that the next coordinator can read.
  coordinator.OnTick(std::chrono::hours(1));
  ASSERT_EQ(coordinator.output().writes.size(), 2);
  for (const Output::Write& write : coordinator.output().writes) {
    EXPECT_EQ(write.record.value().history().outcome(), v1::JobHistory::OUTCOME_FAILED);
    EXPECT_EQ(Coordinator::Check(write.record.value()), std::nullopt);
  }
}

}  // namespace
}  // namespace gradcoord::server
