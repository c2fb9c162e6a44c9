// A program of its own, because it replaces operator new.

#include <atomic>
#include <cstdlib>
#include <new>

#include "worker/tensors.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace gradcoord::test {
namespace {

TEST(Accumulator, AfterItsFirstWindowAllocatesNothing) {
  const std::string name = "a.name.too.long.for.a.small.string";
  Floats large(3 << 20, 1);  // Enough for the threads to take part.
  std::vector<uint16_t> small(100, 0x3f80);
  const NamedTensor tensors[] = {{name, ViewOf(large)},
                                 {"small", TensorView{small.data(), 100, DType::kBFloat16}},
                                 {"absent"}};
  const int64_t at_start = allocations;
  Accumulator accumulator = Must(Accumulator::Create(
      {{name, std::ssize(large)}, {"small", 100}, {"absent", 5}}, {.steps = 2}, 2));
  ASSERT_GT(allocations, at_start);
  const auto window = [&] {
    const auto backward = [&](double) -> absl::StatusOr<std::span<const NamedTensor>> {
      return tensors;
    };
    const bool first = accumulator.BackwardSum({1, 1, 1}, backward).ok();
    return accumulator.Step(tensors, {1, 1, 1}).ok() && first;
  };
  ASSERT_TRUE(window());

  const int64_t before = allocations;
  bool ok = true;
  for (int i = 0; i < 2; ++i) ok = window() && ok;
  EXPECT_EQ(allocations - before, 0);
  EXPECT_TRUE(ok);
  EXPECT_EQ(accumulator.stats().clips, 3);
}

}  // namespace
}  // namespace gradcoord::test
