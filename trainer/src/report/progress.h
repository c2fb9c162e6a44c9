#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>

#include "report/step_record.h"

namespace gradcoord::trainer {

// What to write to `stream` before a line, so that it replaces any live line there.
const char* LineStart(std::FILE* stream);

// Shows a run to a person: one live line on a terminal, and a line now and then anywhere else.
// Output that cannot be written is dropped, since a closed pipe is no reason to stop training. The
// Reporter owns it. Calls are for the main thread, unless they say otherwise.
class Progress {
 public:
  Progress(std::FILE* stream, int64_t steps);

  // Starts the clock.
  void Start();
  // Adds a step to the totals. Every rank does, since any may be the one to show them.
  void Count(const StepRecord& record);
  // Shows the step last counted.
  void Show(const StepRecord& record);
  void Summarize();

  // Prints a line that stays. Any thread may call it.
  void PrintLine(const std::string& line);

  // Prints a line to `errors`, above any live line. Any thread may call it.
  void Warn(std::FILE* errors, const std::string& line);

 private:
  using Clock = std::chrono::steady_clock;

  bool IsDue(int64_t step) const;
  double Seconds() const;
  void PrintLive(const std::string& line);

  std::FILE* stream_;
  bool live_;
  int64_t steps_;
  Clock::time_point started_;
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
