#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <optional>
#include <string>

#include "report/step_log.h"

namespace gradcoord::trainer {

// Writes `text` at once, in place of any live line.
void Draw(std::FILE* stream, const std::string& text);

// Shows a run to a person: one live line on a terminal, and a line now and then anywhere else.
// Output that cannot be written is dropped, since a closed pipe is no reason to stop training. Main
// owns it. Calls are for the main thread, unless they say otherwise.
class Progress {
 public:
  Progress(std::FILE* stream, int64_t steps);

  // Starts the clock, the first time.
  void Start();
  bool started() const { return started_.has_value(); }
  // Adds a step to the totals. Every rank does, since any may be the one to show them.
  void Count(const StepRecord& record);
  int64_t counted() const { return done_; }
  // Shows the step last counted.
  void Show(const StepRecord& record);
  void Summarize();

  // Prints a line that stays, in place of the live one. With a stream for `errors` it goes there,
  // and above the live one. Any thread may call it.
  void Say(const std::string& line, std::FILE* errors = nullptr);

 private:
  using Clock = std::chrono::steady_clock;

  bool IsDue(int64_t step) const;
  double Seconds() const;

  std::FILE* stream_;
  bool live_;
  int64_t steps_;
  std::optional<Clock::time_point> started_;
  Clock::time_point shown_;

  std::mutex printing_;
  std::string live_line_;  // What the terminal's last line shows. Guarded by printing_.

  int64_t done_ = 0;
  int64_t clipped_ = 0;
  int64_t skipped_ = 0;
  double tokens_ = 0;
  double first_loss_ = 0;
  double last_loss_ = 0;
};

}  // namespace gradcoord::trainer
