#include "page/plot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

namespace gradcoord::observe {
namespace {

// The drawing is a square, which the style sheet stretches. Labels are HTML, and keep their size.
constexpr double kSide = 1000;
constexpr double kLogarithmicRatio = 100;
// Larger values are drawn at the edge, so that no difference of two overflows.
constexpr double kLargest = 1e300;

// A vertical scale with evenly spaced, round ticks.
class Scale {
 public:
  explicit Scale(const Spread& all)
      : logarithmic_(all.low > 0 && std::min(all.high, kLargest) / all.low > kLogarithmicRatio) {
    double low = Transform(all.low);
    double high = Transform(all.high);
    // Labels have four digits, and must differ.
    const double least = std::max({std::abs(low), std::abs(high), 1 / kLargest}) / 100;
    if (high - low < least && !logarithmic_) {
      high += all.high == 0 ? 1 : least;
      low -= all.low == 0 ? 0 : least;
    }
    const double rough = (high - low) / 4;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    constexpr std::array kRoundDigits = {1.0, 2.0, 5.0, 10.0};
    const double digit = *std::ranges::lower_bound(kRoundDigits, std::min(rough / power, 10.0));
    step_ = logarithmic_ ? std::ceil(rough) : power * digit;
    first_ = std::floor(low / step_);
    intervals_ = std::max(1, static_cast<int>(std::ceil(high / step_) - first_));
  }

  bool logarithmic() const { return logarithmic_; }
  int intervals() const { return intervals_; }

  // From the bottom.
  double Tick(int index) const {
    const double position = (first_ + index) * step_;
    return logarithmic_ ? std::pow(10, position) : position;
  }

  int Y(double value) const {
    return static_cast<int>(
        std::lround(kSide * (1 - (Transform(value) / step_ - first_) / intervals_)));
  }

 private:
  double Transform(double value) const {
    value = std::clamp(value, -kLargest, kLargest);
    return logarithmic_ ? std::log10(value) : value;
  }

  bool logarithmic_;
  double step_;
  double first_;  // In steps.
  int intervals_;
};

int X(size_t index, size_t count) {
  return static_cast<int>(count == 1 ? kSide / 2 : kSide * index / (count - 1));
}

std::vector<Spread> Points(const History& history, Spread StepRange::*quantity, size_t merged) {
  std::vector<Spread> points((history.ranges().size() + merged - 1) / merged);
  for (size_t i = 0; i < history.ranges().size(); ++i) {
    points[i / merged].Merge(history.ranges()[i].*quantity);
  }
  return points;
}

Spread Total(const std::vector<Spread>& points) {
  Spread all;
  for (const Spread& point : points) all.Merge(point);
  return all;
}

// The line breaks where there is no finite value. A point with no neighbour is a dot.
Html Curve(const std::vector<Spread>& points, const Scale& scale, bool with_band) {
  std::string line;
  std::string band;
  std::string dots;
  const auto add = [&](std::string& path, char verb, size_t index, double value) {
    path += fmt::format("{}{} {}", verb, X(index, points.size()), scale.Y(value));
  };
  for (size_t begin = 0, end = 0; begin < points.size(); begin = end + 1) {
    end = begin;
    while (end < points.size() && points[end].count > 0) ++end;
    if (end - begin == 1) {
      add(dots, 'M', begin, points[begin].mean);
      dots += "h0";
    }
    if (end - begin < 2) continue;
    for (size_t i = begin; i < end; ++i) add(line, i == begin ? 'M' : 'L', i, points[i].mean);
    if (!with_band) continue;
    for (size_t i = begin; i < end; ++i) add(band, i == begin ? 'M' : 'L', i, points[i].high);
    for (size_t i = end; i-- > begin;) add(band, 'L', i, points[i].low);
  }
  Html out;
  if (!band.empty()) out.Add("<path class='band' d='{}'/>", band);
  if (!line.empty()) out.Add("<path class='line' d='{}'/>", line);
  if (!dots.empty()) out.Add("<path class='line dots' d='{}'/>", dots);
  return out;
}

Html Marks(const std::vector<StepRange>& ranges, Html& legend) {
  Html epochs;
  std::string nonfinite;
  for (size_t i = 0; i < ranges.size(); ++i) {
    const int x = X(i, ranges.size());
    if (ranges[i].nonfinite) nonfinite += fmt::format("M{} 1000v-60", x);
    if (i == 0 || ranges[i].epoch == ranges[i - 1].epoch) continue;
    epochs.Add("<path class='epoch' d='M{} 0v1000'><title>epoch {}, near step {}</title></path>", x,
               ranges[i].epoch, Grouped(ranges[i].last_step));
  }
  if (!epochs.empty()) legend.Add("<span class='key epoch'>new epoch</span>");
  if (!nonfinite.empty()) {
    legend.Add("<span class='key nonfinite'>not finite</span>");
    epochs.Add("<path class='nonfinite' d='{}'/>", nonfinite);
  }
  return epochs;
}

// The first step, the last, and the one in the middle if it falls on a point or near enough.
Html StepLabels(const std::vector<StepRange>& ranges) {
  Html labels("<span>step {}</span>", Grouped(ranges.front().first_step));
  if (ranges.size() >= 50 || (ranges.size() > 1 && ranges.size() % 2 == 1)) {
    labels.Add("<span>{}</span>", Grouped(ranges[ranges.size() / 2].first_step));
  }
  if (ranges.size() > 1) labels.Add("<span>{}</span>", Grouped(ranges.back().last_step));
  return labels;
}

}  // namespace

Html Plot(std::string_view title, const History& history, Spread StepRange::*quantity) {
  const std::vector<Spread> points = Points(history, quantity, 1);
  const Spread all = Total(points);
  if (all.count == 0) {
    return Html(
        "<figure class='card'><figcaption><b>{}</b></figcaption>"
        "<p class='empty'>No step has given a finite value.</p></figure>",
        title);
  }
  const Scale scale(all);
  Html ticks;
  std::string grid;
  for (int i = scale.intervals(); i >= 0; --i) {
    ticks.Add("<span>{}</span>", Rounded(scale.Tick(i)));
    grid += fmt::format("M0 {}h1000", X(i, scale.intervals() + 1));
  }
  Html legend;
  if (scale.logarithmic()) legend.Add("<span>log scale</span>");
  if (history.stride() > 1) {
    legend.Add("<span class='key band'>range of {} steps</span>", Grouped(history.stride()));
  }
  const Html marks = Marks(history.ranges(), legend);
  return Html(
      "<figure class='card'><figcaption><b>{}</b>{}</figcaption><div class='plot'>"
      "<div class='y'>{}</div><svg viewBox='0 0 1000 1000' preserveAspectRatio='none' role='img' "
      "aria-label='{}, from {} to {}'><path class='grid' d='{}'/>{}{}</svg>"
      "<div class='x'>{}</div></div></figure>",
      title, legend, ticks, title, Rounded(all.low), Rounded(all.high), grid,
      Curve(points, scale, history.stride() > 1), marks, StepLabels(history.ranges()));
}

Html Sparkline(const History& history) {
  constexpr size_t kPoints = 40;
  std::vector<Spread> points =
      Points(history, &StepRange::loss, history.ranges().size() / kPoints + 1);
  for (Spread& point : points) point.low = point.high = point.mean;  // The line fills the height.
  const Spread all = Total(points);
  if (all.count == 0) return {};
  return Html(
      "<svg class='spark' viewBox='0 0 1000 1000' preserveAspectRatio='none' "
      "aria-hidden='true'>{}</svg>",
      Curve(points, Scale{all}, /*with_band=*/false));
}

}  // namespace gradcoord::observe
