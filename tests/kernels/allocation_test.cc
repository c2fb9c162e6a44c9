// Has a program to itself, because it replaces operator new.

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <vector>

#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/projections.h"

namespace {
std::atomic<int> allocations = 0;
}  // namespace

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(size_t bytes) {
  void* data = operator new(bytes, std::nothrow);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}

void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }

namespace gradcoord::kernels {
namespace {

TEST(CpuBackend, CallsAfterTheFirstAllocateNothing) {
  std::vector<float> values(1 << 20, 3);
  std::vector<TensorView> views;
  std::vector<ScaleTask> tasks;
  std::vector<double> sums(values.size());
  std::vector<AddTask> additions;
  for (size_t begin = 0, count = 1; begin + count < values.size(); begin += count, count *= 2) {
    views.push_back(ViewOf(std::span(values).subspan(begin, count)));
    tasks.push_back({views.back(), views.back()});
    additions.push_back({views.back(), ViewOf(std::span(sums).last(begin + count).first(count))});
  }
  std::vector<TensorStats> stats(views.size());
  TermStats totals;
  const auto backend = MakeCpuBackend({.threads = 3});
  const std::vector<int64_t> firsts(views.size(), 1);
  Backends backends(3);
  Projections projections(backends, 1);
  sketch::Projection projection;
  const auto allocations_in_a_step = [&] {
    const int before = allocations;
    EXPECT_FALSE(backend->Measure(views, stats));
    EXPECT_FALSE(backend->Measure(views, stats, firsts));
    for (const TensorView& view : views) EXPECT_FALSE(projections.Add(0, view, 1, 1));
    EXPECT_FALSE(projections.Take({&projection, 1}));
    EXPECT_FALSE(backend->Scale(tasks, {1.5, -1}));
    EXPECT_FALSE(backend->Add(additions));
    EXPECT_FALSE(backend->SumTerms({ViewOf(values), ViewOf(sums)}, totals));
    return allocations - before;
  };
  EXPECT_GT(allocations_in_a_step(), 0);
  EXPECT_EQ(allocations_in_a_step(), 0);
}

}  // namespace
}  // namespace gradcoord::kernels
