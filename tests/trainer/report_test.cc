#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include "report/progress.h"
#include "report/step_log.h"
#include "scratch.h"
#include "settings.h"

namespace gradcoord::trainer {
namespace {

const StepRecord kRecord = {3, 4, 2, {.norm = 1e-7, .clipped = true, .loss = 2.5, .weight = 257}};
const std::string kLine = R"({"step":3,"loss":2.5,"grad_norm":1e-07,"weight":257,"world_size":4,)"
                          R"("epoch":2,"clipped":true,"skipped":false})"
                          "\n";

TEST(StepLog, AppendsWholeLinesAfterAnUnfinishedOne) {
  const Scratch scratch;
  absl::StatusOr<StepLog> log = StepLog::Open(scratch.Write("log", "{}"));
  ASSERT_TRUE(log.ok()) << log.status();
  ASSERT_TRUE(log->Append(kRecord).ok());
  ASSERT_TRUE(log->Append(kRecord).ok());
  EXPECT_EQ(scratch.Read("log"), "{}\n" + kLine + kLine);
}

TEST(StepLog, TwoWritersSeeEachOthersLinesAndKeepThemWhole) {
  const Scratch scratch;
  StepLog first = StepLog::Open(scratch.Path("log")).value();
  StepLog second = StepLog::Open(scratch.Path("log")).value();
  EXPECT_FALSE(second.Has(kRecord));
  ASSERT_TRUE(first.Append(kRecord).ok());
  EXPECT_FALSE(first.HasOtherWriter());
  EXPECT_TRUE(second.HasOtherWriter());
  EXPECT_TRUE(second.Has(kRecord));
  EXPECT_FALSE(second.Has({3, 4, 3, kRecord.result}));

  scratch.Write("log", kLine + R"({"step":4,)");
  ASSERT_TRUE(second.Append(kRecord).ok());
  EXPECT_FALSE(second.HasOtherWriter());
  EXPECT_TRUE(first.HasOtherWriter());
  ASSERT_TRUE(first.Append(kRecord).ok());
  EXPECT_EQ(scratch.Read("log"), kLine + "{\"step\":4,\n" + kLine + kLine);
}

TEST(StepLog, OpenTakesJsonLinesOfAnyOrigin) {
  const Scratch scratch;
  for (const char* text :
       {"", "\n", "{\"a\": [1]}\r\nmore", "\xEF\xBB\xBF {} \n", "{\"step\":1,\"lo"}) {
    EXPECT_TRUE(StepLog::Open(scratch.Write("log", text)).ok()) << text;
  }
}

TEST(StepLog, OpenRefusesAFileThatHoldsSomethingElse) {
  const Scratch scratch;
  for (const char* text : {"notes\n{}\n", "[1]\n", "{\n  \"a\": 1\n}\n", "{a, b}\n", "\xFF\x01"}) {
    const absl::Status status = StepLog::Open(scratch.Write("log", text)).status();
    EXPECT_NE(status.message().find("not a JSON object"), std::string::npos) << text;
    EXPECT_EQ(scratch.Read("log"), text);
  }
}

TEST(StepLog, WritesNullForWhatIsNotFinite) {
  const Scratch scratch;
  using Limits = std::numeric_limits<double>;
  const StepResult result = {
      .norm = Limits::infinity(), .finite = false, .loss = Limits::quiet_NaN()};
  ASSERT_TRUE(StepLog::Open(scratch.Path("log"))->Append({1, 1, 1, result}).ok());
  EXPECT_EQ(scratch.Read("log"), R"({"step":1,"loss":null,"grad_norm":null,"weight":0,)"
                                 R"("world_size":1,"epoch":1,"clipped":false,"skipped":true})"
                                 "\n");
}

TEST(StepLog, AppendThatRunsOutOfRoomLeavesNoPartOfItsLine) {
  const Scratch scratch;
  absl::StatusOr<StepLog> log = StepLog::Open(scratch.Write("log", kLine));
  ASSERT_TRUE(log.ok()) << log.status();
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight = {kLine.size() + 10, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
  const absl::Status status = log->Append(kRecord);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  EXPECT_NE(status.message().find("File too large"), std::string::npos) << status;
  EXPECT_EQ(scratch.Read("log"), kLine);
}

TEST(StepLog, OpenOnAFifoWithNoReaderFailsAtOnce) {
  const Scratch scratch;
  ASSERT_EQ(mkfifo(scratch.Path("log").c_str(), 0600), 0);
  const absl::Status status = StepLog::Open(scratch.Path("log")).status();
  EXPECT_NE(status.message().find("nothing is reading it"), std::string::npos) << status;
}

TEST(Progress, WarningOnATerminalGoesAboveTheLiveLine) {
  setenv("TERM", "xterm", 1);
  const Descriptor screen(posix_openpt(O_RDWR | O_NOCTTY));
  ASSERT_EQ(unlockpt(screen.get()), 0);
  std::FILE* terminal = fdopen(open(ptsname(screen.get()), O_WRONLY | O_NOCTTY), "w");
  ASSERT_NE(terminal, nullptr);
  Progress progress(terminal, 9);
  progress.Count(kRecord);
  progress.Show(kRecord);
  progress.Say("late", terminal);
  std::fclose(terminal);
  std::string output;
  for (char c = 0; read(screen.get(), &c, 1) == 1;) output += c;

  const std::string live = output.substr(0, output.find('\r', 1));
  EXPECT_TRUE(live.starts_with("\r\x1b[Kstep 3/9")) << live;
  EXPECT_EQ(output, live + "\r\x1b[Klate\r\n" + live);
}

std::string Disagreement(const std::vector<Settings>& ranks) {
  std::vector<std::vector<double>> numbers(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    numbers[rank] = EncodeSettings(ranks[rank], MakeRecipe(ranks[rank], 9));
  }
  return FindDisagreement(numbers).value_or("none");
}

TEST(FindDisagreement, FindsNoneAmongEqualRanks) { EXPECT_EQ(Disagreement({{}, {}, {}}), "none"); }

TEST(FindDisagreement, NamesTheFlagAndTheMinorityFirst) {
  const std::vector<std::pair<Settings, std::string>> cases = {
      {{.steps = 7}, "--steps: rank 0 has 7, but ranks 1, 2 have 100"},
      {{.seed = 0}, "--seed: rank 0 has 0, but ranks 1, 2 have 1"},
      {{.batch = 7}, "--batch: rank 0 has 7, but ranks 1, 2 have 32"},
      {{.learning_rate = 0.5}, "--learning-rate: rank 0 has 0.5, but ranks 1, 2 have 0.002"},
      {{.max_norm = std::nullopt}, "--max-norm: rank 0 has none, but ranks 1, 2 have 1"},
      {{.microbatches = 2}, "--microbatches: rank 0 has 2, but ranks 1, 2 have 1"},
      {{.checkpoint_every = 5}, "--checkpoint: rank 0 has one, but ranks 1, 2 have none"},
      {{.replicas = 3}, "--replicas: rank 0 has 3, but ranks 1, 2 have 1"}};
  for (const auto& [odd, words] : cases) {
    EXPECT_EQ(Disagreement({odd, {}, {}}),
              "the ranks differ in " + words + ". Give every rank the same");
  }
}

TEST(FindDisagreement, TellsApartSeedsThatOneDoubleCannot) {
  const std::string message = Disagreement({{.seed = ~uint64_t{0}}, {.seed = ~uint64_t{1}}});
  EXPECT_NE(message.find("rank 1 has 18446744073709551614"), std::string::npos) << message;
}

TEST(FindDisagreement, StaysShortWhenEveryRankDiffers) {
  std::vector<Settings> ranks(1000);
  for (size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].seed = rank;
  EXPECT_EQ(Disagreement(ranks),
            "the ranks differ in --seed: rank 0 has 0, rank 1 has 1, 997 more differ in other "
            "ways, but rank 999 has 999. Give every rank the same");
}

}  // namespace
}  // namespace gradcoord::trainer
