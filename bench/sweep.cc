// The C++ rows of suite/sweep: each public call beside the plain way, at three sizes.
//
//     gradcoord-bench-sweep ADDRESS BARE_ADDRESS TURNS [TEXT]
//
// It is a job of one rank with one thread. The plain way makes no checks, rounds as it sums, and
// has the bare server for a round. It prints a line of JSON for each row whose calls hold TEXT.

#include <cblas.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ctime>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gradcoord/core/files.h"
#include "gradcoord/proto/grpc_locks.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/cross_entropy.h"
#include "gradcoord/worker/job.h"
#include "gradcoord/worker/lone_step.h"
#include "wire/crowd.h"

namespace gradcoord::bench {
namespace {

constexpr double kSampleSeconds = 0.01;  // Work that is shorter is repeated.

// Times ours and the plain way, which must give the same number.
using Work = std::function<double()>;
using Compare = std::function<void(const Work& ours, const Work& plain)>;

struct Row {
  std::string calls, peer, unit;
  int small, usual;
  std::function<void(int size, const Compare&)> run;
};

void Must(const absl::Status& status) {
  if (!status.ok()) Fail(Describe(status));
}

template <typename T>
T Must(absl::StatusOr<T> value) {
  Must(value.status());
  return *std::move(value);
}

// Tensors of ones.
struct Model {
  Model(int count, int size) : values(count, std::vector<float>(size, 1)) {
    for (int i = 0; i < count; ++i) shards.push_back({"layers." + std::to_string(i), {size}});
    for (int i = 0; i < count; ++i) {
      gradients.push_back({shards[i].name, ViewOf(values[i])});
      named.push_back({shards[i].name, ViewOf(values[i])});
      specs.push_back({shards[i].name, size});
    }
  }

  double Norm() const {
    double squares = 0;
    for (const auto& v : values) squares += cblas_dsdot(v.size(), v.data(), 1, v.data(), 1);
    return std::sqrt(squares);
  }

  double Clip(double limit, double weight = 1) {
    const double norm = Norm() / weight;
    for (auto& v : values)
      cblas_sscal(v.size(), static_cast<float>(limit / norm / weight), v.data(), 1);
    return norm;
  }

  void Write(const std::filesystem::path& path) const {
    std::vector<std::span<const std::byte>> pieces;
    pieces.reserve(values.size());
    for (const auto& v : values) pieces.push_back(std::as_bytes(std::span(v)));
    if (WriteAndSync(OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC), pieces)) Fail("cannot write");
  }

  // As ours, it replaces nothing before it has read everything.
  void Read(const std::filesystem::path& path) {
    InputFile file(path);
    const auto bytes = std::make_unique_for_overwrite<std::byte[]>(file.size());
    file.ReadInto({bytes.get(), file.size()});
    const std::byte* next = bytes.get();
    for (auto& v : values) {
      std::memcpy(v.data(), next, v.size() * sizeof(float));
      next += v.size() * sizeof(float);
    }
  }

  std::vector<std::vector<float>> values;
  std::vector<Shard> shards;
  std::vector<Gradient> gradients;
  std::vector<NamedTensor> named;
  std::vector<TensorSpec> specs;
};

class Table {
 public:
  Table(const std::string& address, const std::string& bare, std::filesystem::path folder)
      : job_(Must(
            Connect({.address = address, .job = folder.filename(), .rank = 0, .world_size = 1}))),
        bare_(bare, 1),
        folder_(std::move(folder)) {
    AddSteps();
    AddWindows();
    AddRounds();
    AddLosses();
    AddProgress();
  }

  std::vector<Row> rows;

 private:
  // A round of the bare server, with so many bytes each way.
  double Echo(size_t bytes = 100) {
    bool answered = false;
    bare_.Send(0, std::string(std::max(bytes, sizeof(double)), '\0'));
    while (!answered)
      bare_.Poll(
          [&](int, const std::string&) { answered = true; });  // NOLINT(bugprone-infinite-loop)
    return 0;
  }

  // Two rows: a few large tensors, and many small ones.
  void Tensors(const std::string& calls, const std::string& peer,
               const std::function<void(Model& ours, Model& plain, const Compare&)>& run) {
    const auto with = [run](int count, int size, const Compare& compare) {
      Model ours(count, size);
      Model plain(count, size);
      run(ours, plain, compare);
    };
    rows.push_back({calls + ", by size", peer, "elements in each of 8 tensors", 8, 200'000,
                    [with](int size, const Compare& compare) { with(8, size, compare); }});
    rows.push_back({calls + ", by number", peer, "tensors of 4,096", 2, 300,
                    [with](int count, const Compare& compare) { with(count, 4096, compare); }});
  }

  void AddSteps() {
    // Each limit is lower than the last, so that each call has something to clip.
    Tensors("LoneStep::Clip", "BLAS", [](Model& ours, Model& plain, const Compare& compare) {
      LoneStep step(1);
      double a = 1, b = 1;
      compare([&] { return Must(step.Clip(ours.gradients, {.max_norm = a *= 0.999})).norm; },
              [&] { return plain.Clip(b *= 0.999); });
    });
    const std::string peer = "BLAS and a bare round";
    Tensors("Layout::Measure", peer, [this](Model& ours, Model& plain, const Compare& compare) {
      Layout layout = Must(job_.Declare(ours.shards));
      compare([&] { return Must(layout.Measure(ours.gradients)).norm; },
              [&] { return plain.Norm() + Echo(); });
    });
    Tensors(
        "Layout::Clip and FinishStep", peer,
        [this](Model& ours, Model& plain, const Compare& compare) {
          Layout layout = Must(job_.Declare(ours.shards));
          compare(
              [&] {
                Must(layout.Clip(ours.gradients, {.max_norm = 1}));
                return Must(layout.FinishStep(ours.gradients, {1, 0.5}, {.max_norm = 1.5})).norm;
              },
              [&] { return plain.Clip(1 + Echo()), plain.Clip(1.5 + Echo(), 0.5); });
        });
    // On a CPU these are over when they return. scripts/gpu-check times them on a stream.
    Tensors(
        "Layout::ClipAsync, FinishStepAsync and PendingStep::Wait", peer,
        [this](Model& ours, Model& plain, const Compare& compare) {
          Layout layout = Must(job_.Declare(ours.shards));
          QueuedLoss loss;
          loss.microbatches.push_back({.loss_sum = 1.0, .weight = 0.5});
          compare(
              [&] {
                Must(Must(layout.ClipAsync(ours.gradients, {.max_norm = 1})).Wait());
                return Must(Must(layout.FinishStepAsync(ours.gradients, loss, {.max_norm = 1.5}))
                                .Wait())
                    .norm;
              },
              [&] { return plain.Clip(1 + Echo()), plain.Clip(1.5 + Echo(), 0.5); });
        });
    Tensors("Balance::Add", "BLAS's norm",
            [this](Model& ours, Model& plain, const Compare& compare) {
              const auto balance = Must(Must(job_.Declare(ours.shards)).CheckBalance());
              compare(
                  [&] {
                    for (const Gradient& each : ours.gradients)
                      Must(balance->Add(each.name, each.values));
                    return 0;
                  },
                  [&] { return 0 * plain.Norm(); });
            });
  }

  void AddWindows() {
    const auto half_filled = [](const Model& model) {
      Accumulator window = Must(Accumulator::Create(model.specs, {}, 1));
      Must(window.Step(model.named, {1, 1}));
      return window;
    };
    Tensors("Accumulator::Reset, Step, BackwardSum and Flush", "BLAS",
            [](Model& ours, Model& sums, const Compare& compare) {
              Accumulator window = Must(Accumulator::Create(ours.specs, {}, 1));
              compare(
                  [&] {
                    window.Reset();
                    Must(window.Step(ours.named, {1, 1}));
                    Must(window.BackwardSum(
                        {1, 1}, [&](double) { return std::span<const NamedTensor>(ours.named); }));
                    return Must(window.Flush()).value_or(WindowResult{}).norm;
                  },
                  [&] {
                    for (size_t i = 0; i < sums.values.size(); ++i) sums.values[i] = ours.values[i];
                    for (size_t i = 0; i < sums.values.size(); ++i) {
                      cblas_saxpy(ours.values[i].size(), 1, ours.values[i].data(), 1,
                                  sums.values[i].data(), 1);
                    }
                    return sums.Clip(1, 2);
                  });
            });
    Tensors("Accumulator::Save", "write and fsync",
            [=, this](Model& ours, Model& plain, const Compare& compare) {
              const Accumulator window = half_filled(ours);
              compare([&] { return Must(window.Save(folder_ / "ours")), 0; },
                      [&] { return plain.Write(folder_ / "plain"), 0; });
            });
    Tensors("Accumulator::Restore", "read",
            [=, this](Model& ours, Model& plain, const Compare& compare) {
              Accumulator window = half_filled(ours);
              Must(window.Save(folder_ / "ours"));
              plain.Write(folder_ / "plain");
              compare([&] { return Must(window.Restore(folder_ / "ours")), 0; },
                      [&] { return plain.Read(folder_ / "plain"), 0; });
            });
  }

  void AddRounds() {
    const auto add = [this](const char* calls, const char* unit, int usual, auto run) {
      rows.push_back({calls, "bare rounds of as many bytes", unit, 1, usual, run});
    };
    add("Group::Barrier", "calls", 10, [this](int count, const Compare& compare) {
      const auto each = [count](auto call) {
        for (int i = 0; i < count; ++i) call();
        return 0;
      };
      compare([&] { return each([&] { Must(job_.Barrier()); }); },
              [&] { return each([&] { Echo(); }); });
    });
    add("Group::AllReduce", "values", 409, [this](int count, const Compare& compare) {
      const std::vector values(count, 0.1);
      compare([&] { return Must(job_.AllReduce(values, Reduction::kSum)).back(); },
              [&] { return 0.1 + Echo(sizeof(double) * count); });
    });
    add("Group::AllGather", "values", 409, [this](int count, const Compare& compare) {
      const std::vector values(count, 0.1);
      compare([&] { return Must(job_.AllGather(values))[0].back(); },
              [&] { return 0.1 + Echo(sizeof(double) * count); });
    });
    add("Job::SetKey and GetKey", "bytes", 100'000, [this](int size, const Compare& compare) {
      const std::string value(size, 'v');
      compare(
          [&] {
            const std::string key = std::to_string(++keys_);
            Must(job_.SetKey(key, value));
            return Must(job_.GetKey(key, std::chrono::seconds(60))).size();
          },
          [&] { return size + Echo(size) + Echo(); });
    });
    // These two have no plain way that does their work, so only their growth is judged.
    const std::string tenths = "ten rounds of a tenth of the size";
    rows.push_back({"Group::AgreeScope", tenths, "records", 10, 400,
                    [this](int count, const Compare& compare) {
                      std::vector<ScopeRecord> records(count, {"gather", "data"});
                      for (int i = 1; i < count; ++i) records[i].inputs = {i - 1};
                      InTenths(count, compare, [&](size_t n) {
                        Must(job_.AgreeScope(std::span(records).first(n)));
                      });
                    }});
    rows.push_back({"Group::Declare, Layout::Save and RestoreLayout", tenths, "shards", 10, 300,
                    [this](int count, const Compare& compare) {
                      const Model model(count, 1);
                      InTenths(count, compare, [&](int n) {
                        Must(Must(job_.Declare({model.shards.begin(), model.shards.begin() + n}))
                                 .Save(folder_ / "ours"));
                        Must(job_.RestoreLayout(folder_ / "ours"));
                      });
                    }});
  }

  static void InTenths(int count, const Compare& compare, const std::function<void(int)>& call) {
    compare([&] { return call(count), 0; },
            [&] {
              for (int i = 0; i < 10; ++i) call(count / 10);
              return 0;
            });
  }

  void AddLosses() {
    rows.push_back(
        {"ReduceTerms and Group::CompleteLoss", "a loop in float64 and a bare round", "terms", 8,
         400'000, [this](int count, const Compare& compare) {
           std::vector<float> values(count);
           std::vector<uint8_t> valid(count);
           for (int i = 0; i < count; ++i)
             values[i] = GradientOf(i), valid[i] = i % 256 < 200 ? 1 : 0;
           const LossTerms terms{ViewOf(values), ViewOf(values), MaskView{valid.data(), count}};
           compare([&] { return Must(job_.CompleteLoss(terms)).global_sum; },
                   [&] {
                     double sum = 0;
                     for (int i = 0; i < count; ++i) sum += valid[i] != 0 ? values[i] : 0;
                     return sum + Echo();
                   });
         }});
    rows.push_back({"CausalCrossEntropy::Forward and Backward", "one chunk of all the logits",
                    "tokens", 8, 128, [](int tokens, const Compare& compare) {
                      constexpr int64_t kWidth = 128;
                      const std::vector hidden(tokens * kWidth, 0.1F), weight(4000 * kWidth, 0.1F);
                      std::vector to_hidden = hidden, to_weight = weight;
                      const std::vector<int64_t> labels(tokens, 1);
                      const auto with = [&](int chunk_rows) {
                        return [&, loss = CausalCrossEntropy<float>(chunk_rows)]() mutable {
                          const Head<float> head{hidden, weight, {}, kWidth};
                          Must(loss.Backward(head, {.labels = labels}, 1, {to_hidden, to_weight}));
                          return Must(ReduceTerms(Must(loss.Forward(head, {.labels = labels}))))
                              .sum.ToDouble();
                        };
                      };
                      compare(with(CausalCrossEntropy<float>::kChunkRows), with(tokens));
                    }});
  }

  // Both ways let another process see where a step is, and keep the time.
  void AddProgress() {
    rows.push_back(
        {"Reporter::SetStep, SetPhase, Mark, EnterEngine and LeaveEngine",
         "a line in a status file", "steps", 1, 100, [this](int steps, const Compare& compare) {
           Reporter& reporter = *job_.reporter();
           const Descriptor status = OpenFile(folder_ / "status", O_WRONLY | O_CREAT);
           compare(
               [&] {
                 for (int step = 0; step < steps; ++step) {
                   reporter.SetStep(step);
                   reporter.SetPhase(Phase::kBackward);
                   reporter.Mark();
                   reporter.EnterEngine("all_reduce");
                   reporter.LeaveEngine();
                 }
                 return 0;
               },
               [&] {
                 for (int step = 0; step < steps; ++step) {
                   for (const char* now : {"step", "backward", "mark", "all_reduce", "left"}) {
                     const std::string line =
                         absl::StrCat(step, " ", now, " ", Clock::now().time_since_epoch().count());
                     if (pwrite(status.get(), line.data(), line.size(), 0) < 0)
                       Fail("cannot write");
                   }
                 }
                 return 0;
               });
         }});
  }

  Job job_;
  Crowd bare_;
  const std::filesystem::path folder_;
  int keys_ = 0;
};

nlohmann::json Measure(const Row& row, int turns) {
  nlohmann::json line = {{"calls", row.calls}, {"peer", row.peer}, {"unit", row.unit}};
  // Work that waits for no server and no disk is timed by its CPU.
  const auto now = [waits = absl::StrContains(row.peer, "round") ||
                            absl::StrContains(row.peer, "fsync")] {
    return waits ? SecondsSince({}) : static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  };
  for (const int size : {row.small, row.usual, 10 * row.usual}) {
    std::array<std::vector<double>, 2> seconds;
    row.run(size, [&](const Work& ours, const Work& plain) {
      const Clock::time_point start = Clock::now();
      const double found = ours();
      const double wanted = plain();
      if (!(std::abs(found - wanted) <= 1e-3 * wanted)) {
        Fail(row.calls + " gave " + std::to_string(found) + ", and not " + std::to_string(wanted));
      }
      const int repeats = 1 + static_cast<int>(2 * kSampleSeconds / SecondsSince(start));
      for (int sample = 0; sample < 2 * turns; ++sample) {
        const int side = (sample + sample / 2) % 2;  // Neither always goes first.
        const double begin = now();
        for (int i = 0; i < repeats; ++i) side == 0 ? ours() : plain();
        seconds[side].push_back((now() - begin) / repeats);
      }
    });
    line["sizes"].push_back(size);
    line["ours"].push_back(seconds[0]);
    line["plain"].push_back(seconds[1]);
    if (turns == 0) break;
  }
  return line;
}

void Run(int argc, char** argv) {
  if (argc < 4 || argc > 5) Fail("usage: gradcoord-bench-sweep ADDRESS BARE_ADDRESS TURNS [TEXT]");
  proto::SkipLockOrderChecks();
  setenv("GRADCOORD_THREADS", "1", 1);
  openblas_set_num_threads(1);
  const auto folder = std::filesystem::temp_directory_path() / ("sweep-" + RandomHex());
  std::filesystem::create_directory(folder);
  Table table(argv[1], argv[2], folder);
  for (const Row& row : table.rows) {
    if (argc == 5 && row.calls.find(argv[4]) == std::string::npos) continue;
    std::cout << Measure(row, ParseCount(argv[3])) << '\n' << std::flush;
  }
  std::filesystem::remove_all(folder);
  std::cout << "null\n" << std::flush;
}

}  // namespace
}  // namespace gradcoord::bench

int main(int argc, char** argv) { gradcoord::bench::Run(argc, argv); }
