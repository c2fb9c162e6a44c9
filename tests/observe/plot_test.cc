#include "page/plot.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "gradcoord/observe/history.h"

namespace gradcoord::observe {
namespace {

using Limits = std::numeric_limits<double>;

History HistoryOf(const std::vector<double>& losses) {
  History history;
  int64_t step = 0;
  for (const double loss : losses) history.Add(++step, 1, loss, 1);
  return history;
}

std::string Drawn(const History& history) {
  return Plot("Loss", history, &StepRange::loss).markup();
}

// What lies between `open` and the next `close`, or nothing.
std::string Between(const std::string& text, const std::string& open, const std::string& close) {
  const size_t found = text.find(open);
  if (found == std::string::npos) return "";
  const size_t begin = found + open.size();
  return text.substr(begin, text.find(close, begin) - begin);
}

std::string Path(const std::string& plot, const std::string& name) {
  return Between(plot, "<path class='" + name + "' d='", "'");
}

TEST(History, OfALongRunIsBoundedAndKeepsItsEndsItsSpikeAndItsNaN) {
  constexpr int kSteps = 100'000;
  History history;
  for (int step = 1; step <= kSteps; ++step) {
    const double loss = step == 777 ? 1e6 : step == 50'000 ? Limits::quiet_NaN() : 2;
    history.Add(step, 1, loss, 1);
    ASSERT_LE(history.ranges().size(), History::kRanges);
  }
  Spread all;
  int64_t next = 1;
  for (const StepRange& range : history.ranges()) {
    EXPECT_EQ(range.first_step, next);
    EXPECT_EQ(range.nonfinite, range.first_step <= 50'000 && 50'000 <= range.last_step);
    next = range.last_step + 1;
    all.Merge(range.loss);
  }
  EXPECT_EQ(next, kSteps + 1);
  EXPECT_GE(history.ranges().size(), History::kRanges / 2);
  EXPECT_EQ(all.count, kSteps - 1);
  EXPECT_EQ(all.high, 1e6);
  EXPECT_NEAR(all.mean, (2.0 * (kSteps - 2) + 1e6) / (kSteps - 1), 1e-9);
}

TEST(Plot, PutsValuesAtTheirTicks) {
  const std::string plot = Drawn(HistoryOf({4, 1, 0}));

  EXPECT_EQ(Path(plot, "line"), "M0 0L500 750L1000 1000");
  EXPECT_EQ(Between(plot, "<div class='y'>", "</div>"),
            "<span>4</span><span>3</span><span>2</span><span>1</span><span>0</span>");
  EXPECT_EQ(Between(plot, "<div class='x'>", "</div>"),
            "<span>step 1</span><span>2</span><span>3</span>");
}

TEST(Plot, OfAWideRangeIsLogarithmic) {
  const std::string plot = Drawn(HistoryOf({1e4, 100, 1}));

  EXPECT_EQ(Path(plot, "line"), "M0 0L500 500L1000 1000");
  EXPECT_NE(plot.find("log scale"), std::string::npos);
}

TEST(Plot, OfOnePointIsADot) {
  EXPECT_TRUE(Path(Drawn(HistoryOf({2.5})), "line dots").starts_with("M500 "));
}

TEST(Plot, BreaksAtANonfiniteStepAndMarksIt) {
  const std::string plot = Drawn(HistoryOf({4, 3, Limits::quiet_NaN(), 1, 0}));

  EXPECT_EQ(Path(plot, "line"), "M0 0L250 250M750 750L1000 1000");
  EXPECT_TRUE(Path(plot, "nonfinite").starts_with("M500 "));
}

TEST(Plot, WithNoFiniteValueSaysSo) {
  EXPECT_NE(Drawn(HistoryOf({Limits::infinity()})).find("No step has"), std::string::npos);
}

TEST(Plot, ShowsStepsThatAnEpochRepeatsAfterItsMark) {
  History history = HistoryOf({4, 3, 2});
  for (const double loss : {3.0, 0.0}) history.Add(loss == 3 ? 2 : 3, 2, loss, 1);
  const std::string plot = Drawn(history);

  EXPECT_EQ(Path(plot, "line"), "M0 0L250 250L500 500L750 250L1000 1000");
  EXPECT_TRUE(Path(plot, "epoch").starts_with("M750 "));
  EXPECT_NE(plot.find("epoch 2, near step 2"), std::string::npos);
}

TEST(Plot, OfAnyTwoValuesStaysInItsFrameWithDistinctTicks) {
  const std::vector<double> values = {
      Limits::lowest(), -1e300, -3,    -1e-320, 0,     Limits::denorm_min(), 1e-300, 1e-9, 1,
      1 + 1e-15,        1.011,  999.9, 1e18,    1e300, Limits::max()};
  for (const double a : values) {
    for (const double b : values) {
      const std::string plot = Drawn(HistoryOf({a, b}));
      SCOPED_TRACE(testing::Message() << a << ", " << b << ": " << plot);
      const std::string line = Path(plot, "line");
      for (const std::string& y : {Between(line, "M0 ", "L"), Between(line, "L1000 ", "'")}) {
        EXPECT_TRUE(std::stoi(y) >= 0 && std::stoi(y) <= 1000);
      }
      std::set<std::string> seen;
      for (std::string ticks = Between(plot, "<div class='y'>", "</div>"); !ticks.empty();
           ticks.erase(0, ticks.find("</span>") + 7)) {
        EXPECT_TRUE(seen.insert(Between(ticks, "<span>", "<")).second);
      }
      EXPECT_TRUE(seen.size() >= 2 && seen.size() <= 7 && !seen.contains("NaN"));
    }
  }
}

}  // namespace
}  // namespace gradcoord::observe
