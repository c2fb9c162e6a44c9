#include "cpu/work_list.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

namespace gradcoord::test {
namespace {

using kernels::cpu::WorkList;

constexpr int kThreads = 4;
constexpr size_t kBytesPerThread = 4096;

int Fill(WorkList& work, const std::vector<size_t>& sizes) {
  work.Clear();
  for (const size_t bytes : sizes) work.Add(bytes);
  return work.Cut();
}

TEST(WorkList, AnyOneThreadVisitsEveryByteOnce) {
  const std::vector<size_t> sizes{0, 2, 300, 4096, 0, 8190, 8192, 12290, 6, 1'000'002, 40'000, 0};
  WorkList work(kThreads, kBytesPerThread);
  for (size_t count = 0; count <= sizes.size(); ++count) {
    for (size_t lane = 0; lane <= kThreads; ++lane) {
      Fill(work, {sizes.data(), sizes.data() + count});
      std::vector<std::vector<std::pair<size_t, size_t>>> visits(count);
      work.Drain(lane, [&](size_t i, size_t begin, size_t end) {
        visits.at(i).emplace_back(begin, std::min(end, sizes[i]));
      });
      for (size_t i = 0; i < count; ++i) {
        EXPECT_TRUE(!work.IsWhole(i) || visits[i].size() == 1) << i;
        std::ranges::sort(visits[i]);
        size_t reached = 0;
        for (const auto& [begin, end] : visits[i]) EXPECT_EQ(begin, std::exchange(reached, end));
        EXPECT_EQ(reached, sizes[i]) << i << " of " << count << ", from lane " << lane;
      }
    }
  }
}

TEST(WorkList, AThreadStartsOnTheSamePartOfATensorWhateverIsBesideIt) {
  constexpr size_t kLarge = 1 << 20;
  WorkList work(kThreads, kBytesPerThread);
  for (const auto& sizes : {std::vector{kLarge}, {100, 3 * kLarge, 5000, kLarge}}) {
    for (size_t lane = 0; lane < kThreads; ++lane) {
      ASSERT_EQ(Fill(work, sizes), kThreads);
      std::optional<size_t> start;
      work.Drain(lane, [&](size_t i, size_t begin, size_t) {
        if (sizes[i] == kLarge && !start) start = begin;
      });
      EXPECT_EQ(start, lane * kLarge / kThreads);
    }
  }
}

}  // namespace
}  // namespace gradcoord::test
