// Saved files, layouts and windows.

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "gradcoord/worker/saved_file.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using Path = std::filesystem::path;

constexpr SavedFile::Format kFormat{"test", 2};

std::string Slurp(const Path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void Spit(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

absl::Status Save(const Path& path, const std::string& text, SavedFile::Format format = kFormat) {
  const SavedFile::Section sections[] = {{}, std::as_bytes(std::span(text))};
  return SavedFile::Write(path, format, sections);
}

std::string Load(const Path& path) {
  const SavedFile file = Must(SavedFile::Read(path, kFormat));
  return {reinterpret_cast<const char*>(file.sections()[1].data()), file.sections()[1].size()};
}

testing::AssertionResult Refused(const absl::Status& status, const Path& path,
                                 const std::string& fact) {
  return Fails(status, ErrorKind::kArgument, {path.string(), fact});
}

// Saves in a child whose files cannot grow past `limit` bytes, and returns its wait status.
int SaveWithin(rlim_t limit, sighandler_t on_limit, const Path& path, const std::string& text) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit size{limit, limit};
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_FSIZE, &size);
    setrlimit(RLIMIT_CORE, &no_core);
    signal(SIGXFSZ, on_limit);
    _exit(Refused(Save(path, text), path, "too large") ? 3 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(SavedFile, ACrashAfterAnyByteLeavesTheLastCompleteFile) {
  const TemporaryFolder folder;
  const Path path = folder / "state";
  ASSERT_TRUE(IsOk(Save(path, "old")));
  for (rlim_t limit = 0; limit < std::filesystem::file_size(path); ++limit) {
    const int status = SaveWithin(limit, SIG_DFL, path, "new");
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ) << limit;
    ASSERT_EQ(Load(path), "old");
  }
  ASSERT_TRUE(IsOk(Save(path, "n")));
  EXPECT_EQ(Load(path), "n");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(SavedFile, SectionsComeBackWhereverTheyMeetTheBlocksOfItsWrites) {
  const TemporaryFolder folder;
  const Path path = folder / "state";
  constexpr size_t kBlock = 256 << 10;
  constexpr size_t kBeforeText = 56;
  std::string text(17 * kBlock, '\0');
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i % 251);
  for (const size_t end : {kBlock - 1, kBlock, kBlock + 1, text.size()}) {
    const std::string part = text.substr(0, end - kBeforeText);
    ASSERT_TRUE(IsOk(Save(path, part)));
    EXPECT_TRUE(Load(path) == part) << end;
  }
  EXPECT_EQ(WEXITSTATUS(SaveWithin(kBlock + 1, SIG_IGN, path, text)), 3);
}

TEST(SavedFile, AWriteThatFailsSaysWhyAndLeavesOnlyTheLastCompleteFile) {
  const TemporaryFolder folder;
  const Path path = folder / "state";
  ASSERT_TRUE(IsOk(Save(path, "old")));
  EXPECT_EQ(WEXITSTATUS(SaveWithin(100, SIG_IGN, path, std::string(200, 'x'))), 3);
  EXPECT_EQ(Load(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_TRUE(Refused(Save(folder / "no/state", "x"), folder / "no/state", "No such file"));

  std::filesystem::create_symlink(path, folder / "other.tmp");
  EXPECT_TRUE(Refused(Save(folder / "other", "x"), folder / "other", "symbolic link"));
  EXPECT_EQ(Load(path), "old");
}

TEST(SavedFile, AnythingButAWholeFileOfItsKindIsRefusedByName) {
  const TemporaryFolder folder;
  const Path path = folder / "state";
  const auto read = [&] { return SavedFile::Read(path, kFormat).status(); };
  EXPECT_TRUE(Refused(read(), path, "No such file"));
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(Refused(read(), path, "not a regular file"));
  ASSERT_TRUE(IsOk(Save(path, "x", {"other", 1})));
  EXPECT_TRUE(Refused(read(), path, "\"other\""));
  ASSERT_TRUE(IsOk(Save(path, "x", {"test", 3})));
  EXPECT_TRUE(Refused(read(), path, "version is 3"));
  ASSERT_TRUE(IsOk(Save(path, "x", {"test", 1})));
  EXPECT_EQ(Must(SavedFile::Read(path, kFormat)).version(), 1U);
  Spit(path, Slurp(path) + "\n");
  EXPECT_TRUE(Refused(read(), path, "corrupt"));
  Spit(path, "Call me a text file, and a long enough one to fill a header.\n");
  EXPECT_TRUE(Refused(read(), path, "not a gradcoord file"));
}

// The accumulator of tests/data/window-v1.
Accumulator Scaled(std::vector<TensorSpec> tensors = {{"w", 2}}, double loss_scale = 2,
                   int64_t steps = 3) {
  return Must(Accumulator::Create(
      std::move(tensors),
      {.steps = steps, .settings = {.max_norm = 4, .epsilon = 0, .loss_scale = loss_scale}}));
}

// One clipped window of norm 5, and then two microbatches.
Accumulator HalfFilled() {
  Accumulator accumulator = Scaled();
  Must(Feed(accumulator, {6, 8}));
  Finished(accumulator.Flush());
  Must(Feed(accumulator, {1, 2}, {1e300, 0.5, 1}));
  Must(Feed(accumulator, {3, 4}, {3, 1, (int64_t{1} << 53) + 1}));
  return accumulator;
}

void ExpectHalfFilled(Accumulator& accumulator) {
  const WindowResult result = Finished(Feed(accumulator, {2, 2}, {-1e300, 0.5, 1}));
  EXPECT_EQ(Elements(result), (Floats{1.5, 2}));
  EXPECT_EQ(result.loss, 1.5);
  EXPECT_EQ(result.count, (int64_t{1} << 53) + 3);
  const AccumulatorStats stats = accumulator.stats();
  EXPECT_EQ(
      std::tuple(stats.updates, stats.microbatches, stats.clips, stats.mean_norm, stats.max_norm),
      std::tuple(2, 4, 1, 3.75, 5));
}

TEST(SavedWindow, ContinuesAsIfNeverStopped) {
  const TemporaryFolder folder;
  ASSERT_TRUE(IsOk(HalfFilled().Save(folder / "window")));
  Accumulator accumulator = Scaled();
  Must(Feed(accumulator, {99, 99}));
  ASSERT_TRUE(IsOk(accumulator.Restore(folder / "window")));
  ExpectHalfFilled(accumulator);
}

TEST(SavedWindow, OfVersionOneStillLoads) {
  Accumulator accumulator = Scaled();
  ASSERT_TRUE(IsOk(accumulator.Restore(GRADCOORD_TEST_DATA "/window-v1")));
  ExpectHalfFilled(accumulator);
}

TEST(SavedWindow, CutAtAnyLengthOrChangedInAnyByteIsRefusedAndChangesNothing) {
  const TemporaryFolder folder;
  const Path path = folder / "window";
  Accumulator other = Scaled();
  Must(Feed(other, {99, 99}));
  ASSERT_TRUE(IsOk(other.Save(path)));
  const std::string whole = Slurp(path);
  Accumulator accumulator = HalfFilled();
  for (size_t i = 0; i < whole.size(); ++i) {
    Spit(path, whole.substr(0, i));
    EXPECT_TRUE(Refused(accumulator.Restore(path), path, i == 0 ? "empty" : "truncated"));
    std::string changed = whole;
    changed[i] ^= 0x10;
    Spit(path, changed);
    EXPECT_TRUE(Refused(accumulator.Restore(path), path, "cannot load"));
  }
  ExpectHalfFilled(accumulator);
}

TEST(SavedWindow, OfAnotherAccumulatorIsRefusedWithTheDifference) {
  const Path path = GRADCOORD_TEST_DATA "/window-v1";
  EXPECT_TRUE(Refused(Scaled({{"w", 3}}).Restore(path), path, "\"w\" of 2"));
  EXPECT_TRUE(Refused(Scaled({{"v", 2}}).Restore(path), path, "\"v\" of 2"));
  EXPECT_TRUE(Refused(Scaled({}).Restore(path), path, "tensor count"));
  EXPECT_TRUE(Refused(Scaled({{"w", 2}}, 4).Restore(path), path, "loss_scale is 2"));
  EXPECT_TRUE(Refused(Scaled({{"w", 2}}, 2, 1).Restore(path), path, "2 microbatches"));
  const Path layout = GRADCOORD_TEST_DATA "/layout-v1";
  EXPECT_TRUE(Refused(Scaled().Restore(layout), layout, "\"layout\""));
}

TEST(SavedLayout, OfVersionOneStillLoads) {
  Cluster().Run(1, [](Job& job) {
    const std::vector<Shard> expected = {{.name = "w", .shape = {10, 3}, .elements = 30},
                                         {.name = "scale", .frozen = true}};
    EXPECT_EQ(Must(job.RestoreLayout(GRADCOORD_TEST_DATA "/layout-v1")).shards(), expected);
  });
}

TEST(SavedLayout, AndItsWindowAreRestoredByTheSameRankOfANewJobAndNoOther) {
  const TemporaryFolder folder;
  const auto file = [&](const char* kind, int rank) {
    return folder / (kind + std::to_string(rank));
  };
  Cluster cluster;
  cluster.Run(2, [&](Job& job) {
    const Layout layout = Must(job.Declare({{"w", {2}, job.rank(), 2}}));
    Accumulator accumulator = Must(Accumulator::Create(layout, Unclipped(2)));
    Must(Feed(accumulator, {4.0F * job.rank()}));
    EXPECT_TRUE(IsOk(layout.Save(file("layout", job.rank()))));
    EXPECT_TRUE(IsOk(accumulator.Save(file("window", job.rank()))));
  });
  cluster.Run(2, [&](Job& job) {
    const absl::Status wrong = job.RestoreLayout(file("layout", 0)).status();
    EXPECT_TRUE(Refused(wrong, file("layout", 0), "saved by rank 0 of 2"));
    EXPECT_EQ(Blamed(wrong), std::vector{1});

    Accumulator accumulator = Must(
        Accumulator::Create(Must(job.RestoreLayout(file("layout", job.rank()))), Unclipped(2)));
    EXPECT_TRUE(
        Refused(accumulator.Restore(file("window", 0)), file("window", 0), "saved by rank"));
    EXPECT_EQ(accumulator.microbatches(), 0);  // Also on rank 0, whose file was good.
    EXPECT_TRUE(IsOk(accumulator.Restore(file("window", job.rank()))));
    EXPECT_EQ(Elements(Finished(Feed(accumulator, {4}))), Floats{1.0F + job.rank()});
  });
}

TEST(SavedWindow, OfDifferentMomentsOnDifferentRanksIsRestoredByNone) {
  const TemporaryFolder folder;
  Cluster().Run(2, [&](Job& job) {
    const Path path = folder / std::to_string(job.rank());
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), Unclipped(1)));
    for (int update = 0; update < 3; ++update) {
      if (update == job.rank()) DieUnlessOk(accumulator.Save(path));
      Finished(Feed(accumulator, {1}));
    }
    EXPECT_TRUE(
        Fails(accumulator.Restore(path), ErrorKind::kOrder, {"after update 0", "after update 1"}));
    EXPECT_EQ(accumulator.stats().updates, 3);
  });
}

}  // namespace
}  // namespace gradcoord::test
