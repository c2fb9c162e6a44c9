#include "report/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

constexpr std::chrono::milliseconds kLiveInterval{100};
constexpr std::chrono::seconds kPlainInterval{10};
constexpr int kPlainLines = 10;  // Besides those that the interval adds.

bool CanRedraw(std::FILE* stream) {
  return isatty(fileno(stream)) != 0 && Variable("TERM") != "dumb";
}

size_t Columns(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string FormatDuration(double seconds) {
  if (seconds < 100) return absl::StrFormat("%.1f s", seconds);
  if (seconds < 6000) return absl::StrFormat("%.0f min", seconds / 60);
  return absl::StrFormat("%.1f h", seconds / 3600);
}

// A run that diverges must not fill the line with digits.
std::string FormatMetric(double value) {
  return value < 1e4 ? absl::StrFormat("%.4f", value) : absl::StrFormat("%.3g", value);
}

}  // namespace

void Draw(std::FILE* stream, const std::string& text) {
  std::fprintf(stream, "%s%s", CanRedraw(stream) ? "\r\x1b[K" : "", text.c_str());
  std::fflush(stream);
}

Progress::Progress(std::FILE* stream, int64_t steps)
    : stream_(stream), live_(CanRedraw(stream)), steps_(steps) {}

void Progress::Start() {
  if (!started_) started_ = shown_ = Clock::now();
}

void Progress::Count(const StepRecord& record) {
  const StepResult& result = record.result;
  if (++done_ == 1) first_loss_ = result.loss;
  last_loss_ = result.loss;
  tokens_ += result.weight;
  clipped_ += result.clipped ? 1 : 0;
  skipped_ += result.finite ? 0 : 1;
}

void Progress::Show(const StepRecord& record) {
  const StepResult& result = record.result;
  if (!result.finite) {
    Say(absl::StrFormat("step %d skipped: the gradient of %s is not finite on %s", record.step,
                        Quote(result.nonfinite_partition), FormatRanks(result.nonfinite_ranks)));
    return;
  }
  if (!IsDue(record.step)) return;
  shown_ = Clock::now();
  std::string line =
      absl::StrFormat("step %*d/%d  loss %s  grad norm %s  %.0f tokens/s",
                      std::to_string(steps_).size(), record.step, steps_, FormatMetric(result.loss),
                      FormatMetric(result.norm), tokens_ / Seconds());
  if (!live_) return Say(line);
  line += "  " + FormatDuration(Seconds() / done_ * (steps_ - record.step)) + " left";
  const std::lock_guard lock(printing_);
  live_line_ = line.substr(0, Columns(stream_) - 1);  // One that wrapped could not be drawn over.
  Draw(stream_, live_line_);
}

void Progress::Summarize() {
  if (done_ == 0) return;
  Say(absl::StrFormat("trained %s in %s: loss %s -> %s, %.0f tokens, %d clipped, %d skipped",
                      FormatCount(done_, "step"), FormatDuration(Seconds()),
                      FormatMetric(first_loss_), FormatMetric(last_loss_), tokens_, clipped_,
                      skipped_));
}

bool Progress::IsDue(int64_t step) const {
  if (done_ == 1 || step == steps_) return true;
  const Clock::duration waited = Clock::now() - shown_;
  if (live_) return waited >= kLiveInterval;
  return waited >= kPlainInterval || step % std::max<int64_t>(steps_ / kPlainLines, 1) == 0;
}

double Progress::Seconds() const {
  return std::chrono::duration<double>(Clock::now() - started_.value_or(shown_)).count();
}

void Progress::Say(const std::string& line, std::FILE* errors) {
  const std::lock_guard lock(printing_);
  if (errors == nullptr) live_line_.clear();
  Draw(errors == nullptr ? stream_ : errors, line + "\n");
  if (!live_line_.empty()) Draw(stream_, live_line_);
}

}  // namespace gradcoord::trainer
