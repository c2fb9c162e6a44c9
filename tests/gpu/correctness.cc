// Sums are compared with core's exact arithmetic, written elements with the portable passes, and
// checksums and projections with their definitions.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "cpu/passes.h"
#include "cuda/gpu_tensor.h"
#include "cuda/runtime.h"
#include "gpu/check.h"
#include "kernels/plain_sketches.h"
#include "src/formats.h"

namespace gradcoord::gpu_check {
namespace {

namespace cpu = kernels::cpu;
using test::Require;

constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr DType kWideTypes[] = {DType::kFloat32, DType::kFloat64};
constexpr Device kGpu{DeviceType::kCuda, 0};
constexpr size_t kGuardBytes = 64;

// The same elements on the host and on the device, between guard bytes that read as NaN.
struct Twin {
  std::byte* host() { return bytes.data() + offset; }
  TensorView OnHost(int64_t size) { return {host(), size, view.dtype}; }

  double At(int64_t index) {
    return kernels::WithFormat(
        view.dtype, [&]<typename F>(F) -> double { return F::Decode(F::Load(host(), index)); });
  }

  TensorView All() const {
    return {memory.get(), std::ssize(bytes) / 2, DType::kFloat16, kGpu, view.stream};
  }

  std::vector<std::byte> bytes;
  size_t offset = 0;
  std::shared_ptr<void> memory;
  TensorView view;
};

class Checker {
 public:
  Checker(kernels::CudaBackend& gpu, bool small)
      : gpu_(gpu), tensors_(small ? 12 : 120), longest_(small ? 12'000 : 6'000'000) {}

  bool ReadPass(bool checksums) {
    std::deque<Twin> twins;
    std::vector<TensorView> views;
    for (int i = 0; i < tensors_; ++i) {
      for (const DType dtype : kTypes) {
        views.push_back(twins.emplace_back(Make(dtype, Length(i), i % 6 == 5)).view);
      }
    }
    std::vector<kernels::TensorStats> stats(views.size());
    std::vector<int64_t> firsts(checksums ? views.size() : 0);
    for (int64_t& first : firsts) first = Below(int64_t{1} << 40);
    Require(gpu_.Measure(views, stats, firsts));
    for (size_t i = 0; i < views.size(); ++i) {
      kernels::TensorStats expected;
      for (int64_t j = 0; j < views[i].size; ++j) {
        const double value = twins[i].At(j);
        expected.maximum = Maximum(expected.maximum, std::abs(value));
        if (std::isfinite(value)) expected.squares.AddSquare(value);
      }
      if (!std::isfinite(expected.maximum)) {
        expected.squares.Clear();
      } else if (checksums) {
        expected.checksum = test::PlainChecksum({twins[i].host(), views[i].bytes()},
                                                firsts[i] * ElementBytes(views[i].dtype));
      }
      if (!SameBits(stats[i].maximum, expected.maximum) || stats[i].squares != expected.squares ||
          stats[i].checksum != expected.checksum) {
        return Wrong(views[i]);
      }
    }
    return true;
  }

  bool WritePass() {
    for (const Factor factor : {Factor{1.37, -3}, Factor{1.5, 0}, Factor{1.9, -130},
                                Factor{1.1, 1030}, Factor{1.2, -1040}}) {
      std::deque<Twin> twins;
      std::vector<kernels::ScaleTask> tasks;
      for (int i = 0; i < tensors_; ++i) {
        const int64_t size = Length(i / 3);
        const int64_t padding = Below(9);
        const bool separate = i % 3 > 0;
        Twin& source = twins.emplace_back(Make(kTypes[i % 4], size + padding));
        Twin& target =
            separate ? twins.emplace_back(Make(kWideTypes[i % 3 - 1], size + padding)) : source;
        tasks.push_back({source.view, target.view});
        tasks.back().source.size = size;
        cpu::PortableWrite({source.OnHost(size), target.OnHost(size), true}, factor);
        std::fill(target.host() + size * ElementBytes(target.view.dtype),
                  target.host() + target.view.bytes(), std::byte{0});
      }
      Require(gpu_.Scale(tasks, factor));
      if (!AllMatch(twins)) return false;
    }
    return true;
  }

  bool AddPass() {
    std::deque<Twin> twins;
    std::vector<kernels::AddTask> tasks;
    for (int i = 0; i < 2 * tensors_; ++i) {
      const int64_t size = Length(i / 3);
      Twin& source = twins.emplace_back(Make(kTypes[i % 4], size));
      Twin& target = twins.emplace_back(Make(kWideTypes[i / 4 % 2], size));
      tasks.push_back({source.view, target.view, i % 3 == 0});
      cpu::PortableWrite({source.OnHost(size), target.OnHost(size), tasks.back().overwrite}, {});
    }
    Require(gpu_.Add(tasks));
    return AllMatch(twins);
  }

  bool Terms() {
    for (int i = 0; i < tensors_; ++i) {
      const int64_t size = Length(i);
      Twin values = Make(kWideTypes[i % 2], size, i % 5 == 4);
      Twin normalizers = Make(kWideTypes[i / 2 % 2], size);
      Twin mask = Make(DType::kFloat16, size);  // Its bytes serve, and many are zero.
      LossTerms terms{values.view, normalizers.view};
      if (i % 3 > 0) terms.valid = {static_cast<const uint8_t*>(mask.view.data), size, kGpu};
      kernels::TermStats expected;
      for (int64_t j = 0; j < size; ++j) {
        if (terms.valid && mask.host()[j] == std::byte{0}) continue;
        expected.values.Add(values.At(j));
        expected.normalizers.Add(normalizers.At(j));
        expected.bad_normalizer |= normalizers.At(j) < 0;
        ++expected.count;
      }
      kernels::TermStats stats;
      Require(gpu_.SumTerms(terms, stats));
      if (stats.values.finite != expected.values.finite ||
          !SameBits(stats.values.ToDouble(), expected.values.ToDouble()) ||
          stats.normalizers != expected.normalizers || stats.count != expected.count ||
          stats.bad_normalizer != expected.bad_normalizer) {
        return Wrong(values.view);
      }
    }
    return true;
  }

  // Two streams add to one total at once.
  bool Projection() {
    cudaStream_t other = test::NewStream(kGpu.index);
    for (int i = 0; i < tensors_; ++i) {
      for (const DType dtype : kTypes) {
        Twin twin = Make(dtype, Length(i), i % 6 == 5, /*moderate=*/true);
        std::shared_ptr<void> memory;
        Require(gpu_.Allocate(kGpu.index, sizeof(sketch::Projection), memory));
        test::PlainProjection expected;
        for (cudaStream_t stream : {other, stream_}) {
          const uint64_t first = random_();
          twin.view.stream = stream;
          Require(
              gpu_.Project(twin.view, first, 0.3, static_cast<sketch::Projection*>(memory.get())));
          for (int64_t j = 0; j < twin.view.size; ++j) expected.Add(twin.At(j), first + j, 0.3);
        }
        sketch::Projection total;
        Require(gpu_.Wait({kGpu, other}));
        Require(gpu_.CopyToHost(
            {memory.get(), sizeof total / sizeof(double), DType::kFloat64, kGpu, stream_}, &total));
        if (!expected.Matches(total)) return Wrong(twin.view);
      }
    }
    return true;
  }

  // Doubles a bfloat16 tensor of ones that ends in a three, and measures it.
  bool LongTensor(const std::shared_ptr<void>& memory, int64_t size) {
    const TensorView view{memory.get(), size, DType::kBFloat16, kGpu};
    Repeat(gpu_, {std::byte{0x80}, std::byte{0x3f}}, view.data, view.bytes());
    const uint16_t three = kernels::BFloat16::Encode(3);
    Require(gpu_.CopyFromHost(&three,
                              {static_cast<uint16_t*>(view.data) + size - 1, 1, view.dtype, kGpu}));
    const kernels::ScaleTask task{view, view};
    kernels::TensorStats stats;
    Require(gpu_.Scale({&task, 1}, {1, 1}));
    Require(gpu_.Measure({&view, 1}, {&stats, 1}));
    return (stats.maximum == 6 && stats.squares.ToDouble() == 4.0 * (size - 1) + 36) || Wrong(view);
  }

 private:
  static bool SameBits(double a, double b) {
    return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
  }

  static bool Wrong(const TensorView& view) {
    std::printf("wrong result for %s elements of %s at %p\n", std::to_string(view.size).c_str(),
                DTypeName(view.dtype), view.data);
    return false;
  }

  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  // Most are short, one is empty, and one gives each block of a launch several tiles.
  int64_t Length(int i) {
    return i == 0 ? longest_ - Below(99) : i == 2 ? 0 : Below(i % 2 == 0 ? 99 : 9000);
  }

  // Runs of narrow and of wide ranges of exponents, with zeros, at any address. Moderate values are
  // near one, so that each of them shows in a rounded sum.
  Twin Make(DType dtype, int64_t size, bool nonfinite = false, bool moderate = false) {
    Twin twin;
    const size_t width = ElementBytes(dtype);
    twin.offset = kGuardBytes + Below(2) * Below(16) * (Below(4) == 0 ? 1 : width);
    twin.bytes.assign((twin.offset + size * width + kGuardBytes) / 2 * 2, std::byte{0xff});
    kernels::WithFormat(dtype, [&]<typename F>(F) {
      using Bits = typename F::Bits;
      constexpr int64_t kFields = F::kInfinity >> F::kFractionBits;
      int64_t high = 0;
      int64_t spread = 0;
      for (int64_t i = 0; i < size; ++i) {
        if (i % 5000 == 0) {
          high = moderate ? F::kBias : Below(kFields);
          spread = moderate ? 4 : 1 + Below(Below(4) == 0 ? kFields : 50);
        }
        const auto field = static_cast<uint64_t>(std::max<int64_t>(high - Below(spread), 0));
        const uint64_t bits = (random_() & ~uint64_t{F::kInfinity}) | field << F::kFractionBits;
        F::Store(static_cast<Bits>(Below(8) == 0 ? 0 : bits), twin.host(), i);
      }
      if (nonfinite && size > 0) {
        F::Store(static_cast<Bits>(F::kInfinity + Below(2)), twin.host(), Below(size));
      }
    });
    Require(gpu_.Allocate(kGpu.index, twin.bytes.size(), twin.memory));
    twin.view = {static_cast<std::byte*>(twin.memory.get()) + twin.offset, size, dtype, kGpu,
                 stream_};
    Require(gpu_.CopyFromHost(twin.bytes.data(), twin.All()));
    return twin;
  }

  bool AllMatch(const std::deque<Twin>& twins) {
    for (const Twin& twin : twins) {
      std::vector<std::byte> bytes(twin.bytes.size());
      Require(gpu_.CopyToHost(twin.All(), bytes.data()));
      if (bytes != twin.bytes) return Wrong(twin.view);
    }
    return true;
  }

  kernels::CudaBackend& gpu_;
  const int tensors_;
  const int64_t longest_;
  cudaStream_t stream_ = test::NewStream(kGpu.index);
  std::mt19937_64 random_{1};
};

// Comes first, while the thread has chosen no device and no card has a context.
bool LastCardIsUsedAlone(kernels::CudaBackend& gpu) {
  int cards = 0;
  GRADCOORD_CHECK(cudaGetDeviceCount(&cards) == cudaSuccess);
  const test::GpuFloats tensor({3, 4}, cards - 1);
  kernels::TensorStats stats;
  Require(gpu.Measure({&tensor.view(), 1}, {&stats, 1}));
  bool first_has_context = false;
  Require(kernels::cuda::HasContext(0, first_has_context));
  return stats.squares.ToDouble() == 25 && first_has_context == (cards == 1);
}

}  // namespace

void Repeat(kernels::CudaBackend& gpu, const std::vector<std::byte>& pattern, void* data,
            size_t bytes) {
  size_t done = std::min(pattern.size(), bytes);
  Require(gpu.CopyFromHost(pattern.data(),
                           {data, static_cast<int64_t>(done / 2), DType::kFloat16, kGpu}));
  for (; done < bytes; done *= 2) {
    GRADCOORD_CHECK(cudaMemcpyAsync(static_cast<std::byte*>(data) + done, data,
                                    std::min(done, bytes - done), cudaMemcpyDeviceToDevice,
                                    nullptr) == cudaSuccess);
  }
  GRADCOORD_CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess);
}

bool CheckPasses(kernels::CudaBackend& gpu, bool small) {
  bool all = true;
  const auto report = [&](const std::string& name, bool passed) {
    std::printf("%-36s %s\n", name.c_str(), passed ? "ok" : "FAILED");
    all &= passed;
  };
  report("no context but on the card in use", LastCardIsUsedAlone(gpu));
  GRADCOORD_CHECK(cudaSetDevice(kGpu.index) == cudaSuccess);
  Checker checker(gpu, small);
  report("read pass", checker.ReadPass(false));
  report("read pass with checksums", checker.ReadPass(true));
  report("projections", checker.Projection());
  report("write pass", checker.WritePass());
  report("add pass", checker.AddPass());
  report("loss terms", checker.Terms());
  const int64_t size = (int64_t{1} << (small ? 16 : 32)) + 5;
  const std::string name = "one tensor of " + std::to_string(size) + " elements";
  std::shared_ptr<void> memory;
  if (const auto error = gpu.Allocate(kGpu.index, 2 * size, memory)) {
    std::printf("%-36s skipped: %s\n", name.c_str(), error->message.c_str());
  } else {
    report(name, checker.LongTensor(memory, size));
  }
  return all;
}

}  // namespace gradcoord::gpu_check
