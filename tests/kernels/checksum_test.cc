#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "kernels/backend_test.h"
#include "kernels/plain_sketches.h"

namespace gradcoord::test {
namespace {

using kernels::Backend;
using kernels::TensorStats;

TensorStats MeasureAt(Backend& backend, const TensorView& view, int64_t first) {
  TensorStats stats{.checksum = 77};
  EXPECT_FALSE(backend.Measure({&view, 1}, {&stats, 1}, {&first, 1}));
  return stats;
}

uint64_t PlainChecksumOf(const TensorView& view, uint64_t first) {
  return PlainChecksum({static_cast<const std::byte*>(view.data), view.bytes()},
                       first * ElementBytes(view.dtype));
}

TEST_P(BackendTest, ChecksumIsItsDefinitionAtAnyPositionAddressAndThreadCount) {
  const auto threaded = GetParam().make(3);
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 70; ++trial) {
      const size_t size =
          trial % 10 == 9 ? random().Between(5000, 40000) : random().Between(0, 200);
      const Tensor tensor(memory(), dtype, VariedElements(random(), dtype, size),
                          random().Between(0, 63));
      const int64_t first =
          trial < 35 ? trial : static_cast<int64_t>(random().Bits() >> trial % 35 >> 1);
      const TensorStats without = MeasureOne(backend(), tensor.view());
      for (Backend* each : {&backend(), threaded.get()}) {
        const TensorStats stats = MeasureAt(*each, tensor.view(), first);
        ASSERT_EQ(stats.checksum, PlainChecksumOf(tensor.view(), first))
            << size << " of " << DTypeName(dtype) << " from " << first;
        ASSERT_EQ(stats.maximum, without.maximum);
        ASSERT_TRUE(stats.squares == without.squares);
      }
    }
  }
}

TEST_P(BackendTest, ChecksumsOfPartsAddUpToTheWholes) {
  for (const DType dtype : kDTypes) {
    Patterns elements = VariedElements(random(), dtype, 12000);
    std::fill_n(elements.begin() + 3000, 5000, 0);
    const Tensor tensor(memory(), dtype, elements);
    // The run of zeros is left out.
    const std::vector<int64_t> firsts{0, 1, 34, 34, 8000, 9001};
    const std::vector<int64_t> ends{1, 34, 34, 3000, 9001, 12000};
    std::vector<TensorView> parts(firsts.size());
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] = kernels::Part(tensor.view(), firsts[i], ends[i]);
    std::vector<TensorStats> stats(parts.size());
    ASSERT_FALSE(backend().Measure(parts, stats, firsts));
    uint64_t total = 0;
    for (const TensorStats& part : stats) total += part.checksum;
    EXPECT_EQ(total, MeasureAt(backend(), tensor.view(), 0).checksum) << DTypeName(dtype);
  }
}

TEST_P(BackendTest, ChecksumIsZeroUnlessAskedForAndFinite) {
  const auto threaded = GetParam().make(3);
  for (const DType dtype : kDTypes) {
    Patterns elements = RandomElements(random(), dtype, 9000, 10, 20);
    const Tensor finite(memory(), dtype, elements);
    elements[4500] = Pattern(dtype, TopField(dtype), 0);
    const Tensor infinite(memory(), dtype, elements);
    const std::vector<TensorView> views{finite.view(), finite.view(), infinite.view(),
                                        finite.First(0)};
    const std::vector<int64_t> firsts{Backend::kNoChecksum, 5, 5, 5};
    std::vector<TensorStats> stats(views.size(), {.checksum = 77});
    ASSERT_FALSE(threaded->Measure(views, stats, firsts));
    for (size_t i = 0; i < views.size(); ++i) {
      EXPECT_EQ(stats[i].checksum, i == 1 ? PlainChecksumOf(finite.view(), 5) : 0) << i;
    }
    ASSERT_FALSE(threaded->Measure(views, stats));
    EXPECT_EQ(stats[1].checksum, 0U);
    EXPECT_EQ(threaded->Measure(views, stats, std::span(firsts).first(1)).value().message,
              "4 tensors came with 1 position");
  }
}

// The tests above tie every back end to one definition. The rest ask what that tells apart.
class Variants {
 public:
  explicit Variants(DType dtype) : dtype_(dtype) {}

  void Add(const Patterns& elements, int64_t first) {
    const size_t width = ElementBytes(dtype_);
    std::string bytes(elements.size() * width, 0);
    for (size_t i = 0; i < elements.size(); ++i) {
      if (elements[i] != 0) std::memcpy(&bytes[i * width], &elements[i], width);
    }
    checksums_.insert(
        MeasureAt(*backend_, {bytes.data(), std::ssize(elements), dtype_}, first).checksum);
    tensors_.insert(bytes);
  }

  size_t collisions() const { return tensors_.size() - checksums_.size(); }

 private:
  DType dtype_;
  std::unique_ptr<Backend> backend_ = ReferenceBackend().make(1);
  std::set<std::string> tensors_;
  std::set<uint64_t> checksums_;
};

TEST(Checksum, EverySignPatternOfTwelveEqualMagnitudesHasItsOwn) {
  for (const DType dtype : kDTypes) {
    // Side by side, in one column, and in rectangles of rows and columns.
    for (const size_t stride : {1, 2, 8, 16, 32}) {
      for (const int64_t first : {0, 1'000'003}) {
        Variants variants(dtype);
        Patterns elements(11 * stride + 1);
        for (unsigned signs = 0; signs < 1U << 12; ++signs) {
          for (size_t i = 0; i < 12; ++i) {
            elements[i * stride] = Pattern(dtype, 16, 0) | (signs >> i & 1) * SignBit(dtype);
          }
          variants.Add(elements, first);
        }
        EXPECT_EQ(variants.collisions(), 0U) << DTypeName(dtype) << " every " << stride;
      }
    }
  }
}

TEST(Checksum, EverySwapRotationAndFlippedBitHasItsOwn) {
  Random random;
  for (const DType dtype : kDTypes) {
    // One flipped bit leaves these exponents finite.
    const Patterns elements = RandomElements(random, dtype, 100, 8, 10);
    Variants variants(dtype);
    const auto add = [&](const auto& change) {
      Patterns changed = elements;
      change(changed);
      variants.Add(changed, 3);
    };
    for (size_t i = 0; i < elements.size(); ++i) {
      add([&](Patterns& x) { std::rotate(x.begin(), x.begin() + i, x.end()); });
      for (size_t j = 0; j < i; ++j) add([&](Patterns& x) { std::swap(x[i], x[j]); });
      for (size_t bit = 0; bit < 8 * ElementBytes(dtype); ++bit) {
        add([&](Patterns& x) { x[i] ^= uint64_t{1} << bit; });
      }
    }
    EXPECT_EQ(variants.collisions(), 0U) << DTypeName(dtype);
  }
}

TEST(Checksum, RowsAtEqualStepsHaveWeightsThatDoNotCancel) {
  const auto weight = [](uint32_t row) -> int64_t { return kernels::RowWeight(row); };
  int blind = 0;
  for (uint32_t step = 1; step <= 1 << 20; step *= 2) {
    for (uint32_t row = 0; row < 1 << 17; ++row) {
      const int64_t rise = weight(row + step) - weight(row);
      if (rise == 0 || rise == weight(row + 3 * step) - weight(row + 2 * step)) ++blind;
    }
  }
  EXPECT_EQ(blind, 0);
}

}  // namespace
}  // namespace gradcoord::test
