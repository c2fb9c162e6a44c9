#include "report/messages.h"

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

std::string Describe(const Origin& origin, const Flags& flags) {
  if (origin.handed_over) return absl::StrCat("going on after step ", origin.step);
  const std::string loss = origin.reached > origin.step
                               ? absl::StrCat("a shard of step ", origin.reached, " was lost; ")
                               : "";
  if (origin.step > 0) {
    return absl::StrCat(loss, "resuming after step ", origin.step, ", from the checkpoint in ",
                        Quote(*flags.checkpoint));
  }
  return absl::StrCat(loss.empty() ? "no worker holds a state; " : loss,
                      "starting from step 1, since ",
                      flags.checkpoint ? "nothing is saved yet" : "there is no --checkpoint");
}

}  // namespace

void SayEpochBegins(Worker& worker, const Job& job, int replicas, const Origin& origin) {
  Progress& progress = worker.progress;
  std::string members = FormatCount(job.world_size(), "worker");
  if (replicas > 1) members += " in " + FormatCount(replicas, "replica");
  if (!progress.started()) {
    progress.Say(absl::StrCat("training ", FormatCount(worker.model.size(), "parameter"), " on ",
                              FormatCount(worker.corpus.size(), "document"), " (",
                              FormatCount(worker.corpus.bytes(), "byte"), ") with ", members));
    if (worker.flags.device != DeviceType::kCpu) {
      progress.Say("rank 0 computes on " + DeviceName(worker.model.processor().place().device));
    }
  }
  const std::string state = Describe(origin, worker.flags);
  if (progress.started() || job.epoch() > 1) {
    progress.Say(absl::StrCat("epoch ", job.epoch(), " has ", members, ": ", state));
  } else if (origin.step > 0) {
    progress.Say(state);
  }
}

void SayNothingToTrain(Worker& worker, int64_t saved_step) {
  worker.progress.Say(absl::StrCat("nothing to train: the checkpoint in ",
                                   Quote(*worker.flags.checkpoint), " is at step ", saved_step,
                                   ", and --steps is ", worker.flags.settings.steps));
}

void SayStopped(Worker& worker, int64_t step, bool saved) {
  const std::optional<std::string>& checkpoint = worker.flags.checkpoint;
  std::string fate =
      checkpoint ? "lost: its gradient is not finite" : "lost: there is no --checkpoint";
  if (saved) fate = "saved in " + Quote(*checkpoint) + "; the same command resumes";
  worker.progress.Summarize();
  worker.progress.Say(absl::StrCat("stopped by a signal after step ", step, ", which is ", fate));
}

}  // namespace gradcoord::trainer
