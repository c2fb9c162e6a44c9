// Times the CPU passes beside plain ones over the same bytes. Names are
// pass/instruction set/type/input, and --benchmark_filter picks among them. "checksum" is the read
// pass with its checksum.

#include <benchmark/benchmark.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/core/check.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/threads.h"
#include "gradients.h"
#include "plain_passes.h"
#include "side_by_side.h"

namespace gradcoord::bench {
namespace {

constexpr size_t kLargeBytes = 500'000'000;
constexpr size_t kLargeTensors = 125;
constexpr size_t kSmallTensors = 2000;
constexpr size_t kSmallElements = 256;
constexpr size_t kTerms = size_t{1} << 20;

struct Input {
  const char* name;
  Spread spread;
  bool small;
};

constexpr Input kNormal{"normal", Spread::kNormal, false};
constexpr Input kHeavyTails{"heavy_tails", Spread::kHeavyTails, false};
constexpr Input kWholeRange{"whole_range", Spread::kWholeRange, false};
constexpr Input kSmall{"small_tensors", Spread::kNormal, true};

// Aligned to a cache line, as a framework's tensors are.
std::span<std::byte> Memory() {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  static std::vector<Line> lines(kLargeBytes / sizeof(Line));
  return std::as_writable_bytes(std::span(lines));
}

struct Workload {
  Workload(const std::string& instruction_set, DType dtype, Input input) {
    if (input.small) bytes = bytes.first(kSmallTensors * kSmallElements * ElementBytes(dtype));
    FillGradients(bytes, dtype, input.spread);
    tensors = SplitIntoTensors(bytes, dtype, input.small ? kSmallTensors : kLargeTensors);
    const int threads = kernels::ThreadShare(1, 1);
    backend = kernels::MakeCpuBackend({.threads = threads, .instruction_set = instruction_set});
    // On small inputs, starting a thread would cost the plain pass more than it saves.
    plain_threads = input.small ? 1 : threads;
  }

  std::span<std::byte> bytes = Memory();
  std::vector<TensorView> tensors;
  std::unique_ptr<kernels::Backend> backend;
  int plain_threads = 1;
};

template <typename Pass>
void TimeBesideRead(benchmark::State& state, const Workload& work, const Pass& pass) {
  const PlainRun run{work.bytes.data(), work.bytes.size()};
  const int style = FastestReadStyle(&run, 1, work.plain_threads);
  TimeSideBySide(state, pass,
                 [&] { benchmark::DoNotOptimize(PlainRead(&run, 1, work.plain_threads, style)); });
}

template <bool kChecksums>
void TimeRead(benchmark::State& state, const Workload& work) {
  std::vector<kernels::TensorStats> stats(work.tensors.size());
  const std::vector<int64_t> firsts(kChecksums ? stats.size() : 0);
  TimeBesideRead(state, work,
                 [&] { GRADCOORD_CHECK(!work.backend->Measure(work.tensors, stats, firsts)); });
}

// One call for each tensor, as a gradient's hook makes.
void TimeProject(benchmark::State& state, const Workload& work) {
  sketch::Projection total;
  TimeBesideRead(state, work, [&] {
    for (const TensorView& tensor : work.tensors)
      GRADCOORD_CHECK(!work.backend->Project(tensor, 0, 1, &total));
  });
}

void TimeWrite(benchmark::State& state, const Workload& work) {
  std::vector<kernels::ScaleTask> tasks(work.tensors.size());
  for (size_t i = 0; i < tasks.size(); ++i) tasks[i] = {work.tensors[i], work.tensors[i]};
  // The factors alternate and the plain pass only flips signs, so the values never drift out of
  // range. The plain pass takes every type as float32; its job is to move the bytes.
  bool shrink = false;
  const auto scale = [&] {
    shrink = !shrink;
    GRADCOORD_CHECK(!work.backend->Scale(tasks, shrink ? Factor{1.6, -1} : Factor{1.25, 0}));
  };
  TimeSideBySide(state, scale, [&] { PlainScale(work.bytes, -1, work.plain_threads); });
}

// The memory's first half is added to its second, which is float32 unless both are float64. The
// plain pass adds float32 values, and so reads more than ours does from a 16-bit source.
void TimeAdd(benchmark::State& state, const Workload& work) {
  const DType dtype = work.tensors[0].dtype;
  const DType sum_type = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const auto sources = work.bytes.first(work.bytes.size() / 2);
  const auto sums = work.bytes.last(sources.size());
  FillGradients(sums, sum_type, Spread::kNormal);
  const auto from = SplitIntoTensors(sources, dtype, work.tensors.size());
  const auto to = SplitIntoTensors(sums, sum_type, work.tensors.size());
  std::vector<kernels::AddTask> tasks(to.size());
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i] = {from[i], to[i]};
    tasks[i].source.size = to[i].size;
  }
  TimeSideBySide(
      state, [&] { GRADCOORD_CHECK(!work.backend->Add(tasks)); },
      [&] { PlainAdd(sources, sums, work.plain_threads); });
}

// Values and a mask that leaves out one position in eight, at random.
void TimeTerms(benchmark::State& state, const Workload& work) {
  std::vector<uint8_t> valid(kTerms);
  std::mt19937_64 engine(1);
  for (uint8_t& flag : valid) flag = engine() % 8 != 0;
  const LossTerms terms{.values = {work.bytes.data(), kTerms, work.tensors[0].dtype},
                        .valid = MaskView{valid.data(), kTerms}};
  const auto values = work.bytes.first(terms.values.bytes());
  kernels::TermStats stats;
  TimeSideBySide(
      state, [&] { GRADCOORD_CHECK(!work.backend->SumTerms(terms, stats)); },
      [&] { benchmark::DoNotOptimize(PlainMaskedSum(values, valid)); });
}

void Register(const std::string& pass, void (*time)(benchmark::State&, const Workload&),
              const std::string& instruction_set, DType dtype, Input input) {
  const std::string name = pass + "/" + instruction_set + "/" + DTypeName(dtype) + "/" + input.name;
  const bool slow = input.spread == Spread::kWholeRange || instruction_set == "portable";
  benchmark::RegisterBenchmark(
      name.c_str(),
      [=](benchmark::State& state) { time(state, Workload(instruction_set, dtype, input)); })
      ->UseManualTime()
      ->Iterations(input.small ? 501 : (slow ? 5 : 21))
      ->Unit(benchmark::kMillisecond);
}

void RegisterAll() {
  for (const std::string& set : kernels::CpuInstructionSets()) {
    for (const DType dtype :
         {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
      for (const Input input : {kNormal, kHeavyTails, kWholeRange}) {
        Register("read", TimeRead<false>, set, dtype, input);
      }
      Register("checksum", TimeRead<true>, set, dtype, kNormal);
      Register("project", TimeProject, set, dtype, kNormal);
      Register("write", TimeWrite, set, dtype, kNormal);
      Register("add", TimeAdd, set, dtype, kNormal);
      if (ElementBytes(dtype) == 2) continue;
      for (const Input input : {kNormal, kHeavyTails, kWholeRange}) {
        Register("terms", TimeTerms, set, dtype, input);
      }
    }
    Register("read", TimeRead<false>, set, DType::kFloat32, kSmall);
    Register("checksum", TimeRead<true>, set, DType::kFloat32, kSmall);
    Register("project", TimeProject, set, DType::kFloat32, kSmall);
    Register("write", TimeWrite, set, DType::kFloat32, kSmall);
    Register("add", TimeAdd, set, DType::kFloat32, kSmall);
  }
}

}  // namespace
}  // namespace gradcoord::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("threads", std::to_string(gradcoord::kernels::ThreadShare(1, 1)));
  gradcoord::bench::RegisterAll();
  const size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return matched == 0 ? 1 : 0;
}
