// Runs the contract on every instruction set, and tests what only the CPU back end has.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>
#include <vector>

#include "gradcoord/kernels/backends.h"
#include "kernels/backend_test.h"

namespace gradcoord::test {
namespace {

using kernels::MakeCpuBackend;

std::vector<BackendSpec> CpuBackends() {
  std::vector<BackendSpec> specs;
  for (const std::string& name : kernels::CpuInstructionSets()) {
    specs.push_back({name, [name](int threads) {
                       return MakeCpuBackend(
                           {.threads = threads, .instruction_set = name, .bytes_per_thread = 256});
                     }});
  }
  return specs;
}

INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, testing::ValuesIn(CpuBackends()),
                         testing::PrintToStringParamName());

int ThreadCount() {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}));
}

// Whether all threads but this one fall asleep within a minute.
bool OtherThreadsFallAsleep() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (std::chrono::steady_clock::now() < deadline) {
    int awake = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string stat;
      std::getline(std::ifstream(task.path() / "stat"), stat);
      if (task.path().filename() == std::to_string(gettid())) continue;
      if (stat.find(") S ") == std::string::npos) ++awake;
    }
    if (awake == 0) return true;
    std::this_thread::yield();
  }
  return false;
}

double SumOfSquares(kernels::Backend& backend, std::span<float> values) {
  return MeasureOne(backend, ViewOf(values)).squares.ToDouble();
}

TEST(CpuBackend, InstructionSetsIncludeWhatTheProcessorHasAndEndInPortable) {
  const std::vector<std::string> names = kernels::CpuInstructionSets();
  EXPECT_EQ(names.back(), "portable");
#if defined(__x86_64__)
  EXPECT_EQ(std::count(names.begin(), names.end(), "avx2") == 1,
            __builtin_cpu_supports("avx2") != 0);
  EXPECT_EQ(names.front() == "avx512", __builtin_cpu_supports("avx512bw") != 0);
#endif
  EXPECT_EQ(MakeCpuBackend({.instruction_set = "abacus"}), nullptr);
}

TEST(CpuBackend, PassesBesideUnreadablePagesDoNotFault) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* mapping = mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  std::byte* begin = static_cast<std::byte*>(mapping) + page;
  ASSERT_EQ(mprotect(begin, page, PROT_READ | PROT_WRITE), 0);
  for (const BackendSpec& spec : CpuBackends()) {
    const auto backend = spec.make(1);
    for (const DType dtype : kDTypes) {
      for (int64_t size = 1; size < 100; ++size) {
        for (std::byte* data : {begin, begin + page - size * ElementBytes(dtype)}) {
          std::memset(begin, 0x3c, page);
          const TensorView view{data, size, dtype};
          const double maximum = MeasureOne(*backend, view).maximum;
          kernels::TensorStats read;
          sketch::Projection projection;
          for (const int64_t first : {int64_t{0}, 128 - size}) {
            ASSERT_FALSE(backend->Measure({&view, 1}, {&read, 1}, {&first, 1}));
            ASSERT_FALSE(backend->Project(view, first, 1, &projection));
          }
          const kernels::ScaleTask task{view, view};
          ASSERT_FALSE(backend->Scale({&task, 1}, {1, 1}));
          ASSERT_EQ(MeasureOne(*backend, view).maximum, 2 * maximum);

          std::vector<double> sums(size);
          const kernels::AddTask addition{view, ViewOf(sums)};
          ASSERT_FALSE(backend->Add({&addition, 1}));
          ASSERT_EQ(sums.back(), 2 * maximum);
          if (ElementBytes(dtype) == 2) continue;
          const kernels::AddTask back{ViewOf(sums), view};
          ASSERT_FALSE(backend->Add({&back, 1}));
          const MaskView valid{reinterpret_cast<uint8_t*>(begin + page - size), size};
          kernels::TermStats stats;
          ASSERT_FALSE(backend->SumTerms({view, view, valid}, stats));
          ASSERT_EQ(stats.values.ToDouble(), 4 * maximum * size);
        }
      }
    }
  }
  munmap(mapping, 3 * page);
}

TEST(CpuBackend, ViewsWithDifferentIndicesAreOnOneDevice) {
  std::vector<float> values{1, 2};
  std::vector<float> sums{10, 20};
  kernels::AddTask task{ViewOf(values), ViewOf(sums)};
  task.source.device.index = 1;
  ASSERT_FALSE(MakeCpuBackend({})->Add({&task, 1}));
  EXPECT_EQ(sums, (std::vector<float>{11, 22}));
}

TEST(CpuBackend, ThreadsStartOnceForLargeInputsAndSleepWhenIdle) {
  std::thread([] {}).join();  // ThreadSanitizer starts a thread of its own beside the first.
  std::vector<float> values(1 << 20, 2);
  const int before = ThreadCount();
  const auto backend = MakeCpuBackend({.threads = 3});
  EXPECT_EQ(SumOfSquares(*backend, std::span(values).first(10000)), 40000);
  // A thread that was joined can stay listed for a moment, so the count may fall.
  EXPECT_LE(ThreadCount(), before);
  for (int call = 0; call < 3; ++call) EXPECT_EQ(SumOfSquares(*backend, values), 4 << 20);
  EXPECT_GE(ThreadCount(), 3);
  EXPECT_LE(ThreadCount(), before + 2);
  EXPECT_TRUE(OtherThreadsFallAsleep());
}

TEST(CpuBackend, ManyShortCallsOnSeveralBackendsAtOnceLoseNoWork) {
  const auto call_often = [] {
    const auto backend = CpuBackends().front().make(5);
    std::vector<float> values(3000, 1);
    for (size_t count = 0; count <= values.size(); count += 2) {
      ASSERT_EQ(SumOfSquares(*backend, std::span(values).first(count)), count);
    }
  };
  const std::jthread other(call_often);
  call_often();
}

TEST(CpuBackend, ForkedChildCanDestroyOrUseItsCopy) {
  std::vector<float> values(1 << 20, 2);
  auto backend = MakeCpuBackend({.threads = 3});
  ASSERT_EQ(SumOfSquares(*backend, values), 4 << 20);
  // Sleeping threads are what would hang a child that tore the pool down.
  ASSERT_TRUE(OtherThreadsFallAsleep());
  for (const bool use : {false, true}) {
#ifdef __SANITIZE_THREAD__
    if (use) continue;  // ThreadSanitizer cannot follow new threads after a fork.
#endif
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(60);  // Turns a hang into a failure.
      const bool right = !use || SumOfSquares(*backend, values) == 4 << 20;
      backend.reset();
      _exit(right ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0) << "use: " << use;
  }
  EXPECT_EQ(SumOfSquares(*backend, values), 4 << 20);
}

}  // namespace
}  // namespace gradcoord::test
