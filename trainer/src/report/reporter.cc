#include "report/reporter.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

std::string Count(int64_t number, const char* noun) {
  return absl::StrCat(number, " ", noun, number == 1 ? "" : "s");
}

}  // namespace

Reporter::Reporter(const Flags& flags, const Corpus& corpus, const Model<float>& model,
                   std::optional<StepLog> log)
    : flags_(flags),
      corpus_(corpus),
      model_(model),
      log_(std::move(log)),
      progress_(stdout, flags.settings.steps) {}

void Reporter::Begin(const Job& job, int replicas, const Origin& origin) {
  const bool first = !std::exchange(begun_, true);
  if (first) progress_.Start();
  if (job.rank() != 0) return;
  const std::string members =
      Count(job.world_size(), "worker") + (replicas > 1 ? " in " + Count(replicas, "replica") : "");
  if (first) {
    Say(absl::StrCat("training ", Count(model_.size(), "parameter"), " on ",
                     Count(corpus_.size(), "document"), " (", Count(corpus_.bytes(), "byte"),
                     ") with ", members));
    if (flags_.device != DeviceType::kCpu) {
      Say("rank 0 computes on " + DeviceName(model_.processor().place().device));
    }
  }
  if (!first || job.epoch() > 1) {
    Say(absl::StrCat("epoch ", job.epoch(), " has ", members, ": ", Describe(origin)));
  } else if (origin.step > 0) {
    Say(Describe(origin));
  }
}

std::string Reporter::Describe(const Origin& origin) const {
  if (origin.handed_over) return absl::StrCat("going on after step ", origin.step);
  const std::string loss = origin.reached > origin.step
                               ? absl::StrCat("a shard of step ", origin.reached, " was lost; ")
                               : "";
  if (origin.step > 0) {
    return absl::StrCat(loss, "resuming after step ", origin.step, ", from the checkpoint in ",
                        Quote(*flags_.checkpoint));
  }
  return absl::StrCat(loss.empty() ? "no worker holds a state; " : loss,
                      "starting from step 1, since ",
                      flags_.checkpoint ? "nothing is saved yet" : "there is no --checkpoint");
}

absl::Status Reporter::Step(Job& job, const StepRecord& record) {
  progress_.Count(record);
  if (job.rank() != 0) return absl::OkStatus();
  progress_.Show(record);
  return Log(job, record);
}

absl::Status Reporter::LogIfMissing(Job& job, const StepRecord& record) {
  return job.rank() != 0 || !log_ || log_->Has(record) ? absl::OkStatus() : Log(job, record);
}

absl::Status Reporter::Log(Job& job, const StepRecord& record) {
  if (!log_) return absl::OkStatus();
  // A rank 0 that was frozen wakes with its step's result in hand. If another process has written
  // since, it first asks whether its epoch still stands; setting a key does that without a round.
  if (log_->HasOtherWriter()) {
    if (absl::Status status = job.SetKey("log", "rank 0"); !status.ok()) return status;
  }
  return log_->Append(record);
}

void Reporter::Finished(const Job& job, const Origin& origin) {
  if (job.rank() != 0) return;
  if (begun_ || origin.handed_over) return progress_.Summarize();
  NothingToTrain(origin.step);
}

void Reporter::NothingToTrain(int64_t saved_step) {
  Say(absl::StrCat("nothing to train: the checkpoint in ", Quote(*flags_.checkpoint),
                   " is at step ", saved_step, ", and --steps is ", flags_.settings.steps));
}

void Reporter::Stopped(const Job& job, int64_t step, bool saved) {
  if (job.rank() != 0) return;
  progress_.Summarize();
  Say(absl::StrCat("stopped by a signal after step ", step, ", which is ",
                   saved
                       ? "saved in " + Quote(*flags_.checkpoint) + "; the same command resumes"
                       : std::string("lost: ") + (flags_.checkpoint ? "its gradient is not finite"
                                                                    : "there is no --checkpoint")));
}

void Reporter::Left(int64_t step) {
  Say(absl::StrCat("left on a signal after step ", step, "; its state is handed over"));
}

void Reporter::Warn(const StallWarning& warning) {
  if (rank_ != warning.first_waiting_rank) return;
  progress_.Warn(stderr, "gradcoord-worker: warning: " + warning.message);
}

}  // namespace gradcoord::trainer
