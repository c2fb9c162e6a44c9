#include "metrics/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "gradcoord/proto/describe.h"

namespace gradcoord::observe {
namespace {

using Label = prometheus::ClientMetric::Label;
using Labels = std::initializer_list<Label>;
using Role = server::Observer::Role;
using Type = prometheus::MetricType;

// Gathers samples into families. They are made anew for each scrape, so no label can outlive its
// job, and each caller gets only its own.
class Samples {
 public:
  // Every later sample is of this job. Prometheus keeps the label `job` for the scrape's target.
  void SetJob(const std::string& name) {
    constexpr size_t kWhole = std::numeric_limits<int32_t>::max();
    labels_ = {{"training_job", name}};
    if (Printable(name, kWhole) == name) return;
    // The format would pass control characters on. Two jobs must never have the same labels, even
    // if one's name spells out the other's escapes.
    labels_[0].value = Printable(absl::StrReplaceAll(name, {{"\\", "\\\\"}}), kWhole);
    labels_.push_back({"escaped", "true"});
  }

  // As is Prometheus's custom, a counter's name ends in "_total". The rest are gauges.
  void Add(std::string_view name, const char* help, double value, Labels labels = {}) {
    const Type type = name.ends_with("_total") ? Type::Counter : Type::Gauge;
    prometheus::ClientMetric& metric = NewSample(name, help, type, labels);
    (type == Type::Counter ? metric.counter.value : metric.gauge.value) = value;
  }

  void Add(std::string_view name, const char* help, const prometheus::Histogram& histogram) {
    NewSample(name, help, Type::Histogram, {}).histogram = histogram.Collect().histogram;
  }

  // Each value of the enum is there from the start, so that increase() sees its first count.
  template <typename Enum, typename Key = Enum>
  void AddEach(std::string_view name, const char* help, const char* label,
               std::map<Key, uint64_t> counts, Enum never = {}) {
    for (int n = 1; n < google::protobuf::GetEnumDescriptor<Enum>()->value_count(); ++n) {
      if (n == never) continue;
      Add(name, help, counts[static_cast<Key>(n)], {{label, WordOf(static_cast<Enum>(n))}});
    }
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  prometheus::ClientMetric& NewSample(std::string_view name, const char* help, Type type,
                                      Labels labels) {
    const auto [found, is_new] = positions_.emplace(name, families_.size());
    if (is_new) families_.push_back({std::string{name}, help, type});
    prometheus::ClientMetric& metric = families_[found->second].metric.emplace_back();
    metric.label = labels_;
    metric.label.insert(metric.label.end(), labels);
    return metric;
  }

  std::vector<Label> labels_;
  std::vector<prometheus::MetricFamily> families_;
  std::map<std::string_view, size_t> positions_;  // Names are literals.
};

double Timestamp(WallTime time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

void AddCoordinator(const View& view, Samples& out) {
  const CoordinatorLog& log = view.log;
  out.Add("gradcoord_build_info", "Always 1. The label gives the release.", 1,
          {{"version", Version()}});
  out.Add("gradcoord_start_time_seconds", "When this coordinator started, in Unix time.",
          Timestamp(log.started));
  out.Add("gradcoord_leader", "1 if this coordinator serves jobs, and 0 on a standby.",
          log.role != Role::kStandby);
  out.Add("gradcoord_lease_held", "1 if it leads and may form epochs. Always 1 with no store.",
          log.role == Role::kLeader);
  out.Add("gradcoord_term", "The term of leadership, or 0 with no store.", log.term);
  out.Add("gradcoord_terms_led_total", "Times that this coordinator became the leader.",
          log.terms_led);
  out.Add("gradcoord_jobs", "Jobs that the caller may see.", view.jobs.size());
  std::map<v1::JobHistory::Outcome, uint64_t> outcomes;
  for (const v1::JobStatus* job : view.ended) ++outcomes[job->history().outcome()];
  out.AddEach<v1::JobHistory::Outcome>("gradcoord_ended_jobs",
                                       "Jobs that have a post-mortem which the caller may see.",
                                       "outcome", outcomes);
  // These would tell of other jobs.
  if (!view.sees_all) return;
  out.AddEach<v1::ErrorKind>(
      "gradcoord_refusals_total",
      "Failed rounds, groups and epochs, and refused joins and calls, of any job or none.",
      "reason", log.refusals);
  for (const bool ok : {true, false}) {
    out.Add("gradcoord_store_writes_total", "Writes of a job's record to the store.",
            ok ? log.store_writes : log.failed_store_writes, {{"result", ok ? "ok" : "error"}});
  }
  out.Add("gradcoord_store_write_duration_seconds", "How long a write to the store took.",
          *log.store_durations);
}

void AddMembership(const v1::JobStatus& status, const JobLog& log, Samples& out) {
  out.Add("gradcoord_job_start_time_seconds",
          "When this coordinator started the job or took it over, in Unix time.",
          Timestamp(log.started));
  out.AddEach<v1::JobStatus::State>("gradcoord_job_state", "1 for the state that the job is in.",
                                    "state", {{status.state(), 1}}, v1::JobStatus::STATE_ENDED);
  out.Add("gradcoord_job_epoch", "The number of the job's epoch, or 0 before the first.",
          status.epoch());
  out.Add("gradcoord_job_epochs_total", "Epochs formed.", log.epochs);
  out.Add("gradcoord_job_world_size", "Ranks in the job's epoch.", status.world_size());
  std::map<v1::MemberStatus::State, uint64_t> members;
  for (const v1::MemberStatus& member : status.members()) ++members[member.state()];
  out.AddEach<v1::MemberStatus::State>("gradcoord_job_members",
                                       "Workers that have a rank, by state.", "state", members);
  out.Add("gradcoord_job_unranked_workers", "Newcomers, spares and members that are rejoining.",
          status.unranked_size());
  const auto is_drained = &v1::MemberStatus::drained;
  out.Add("gradcoord_job_drained_workers", "Workers that are drained, and still connected.",
          std::ranges::count_if(status.members(), is_drained) +
              std::ranges::count_if(status.unranked(), is_drained));
  out.Add("gradcoord_job_drained_hosts", "Hosts that are drained.", status.drained_hosts_size());
  out.AddEach<v1::ErrorKind>("gradcoord_job_refusals_total",
                             "Failed rounds, groups and epochs, and refused joins.", "reason",
                             log.refusals);
}

void AddRounds(const JobView& job, Samples& out) {
  for (const auto& [call, rounds] : job.log.rounds) {
    out.Add("gradcoord_job_rounds_total", "Rounds that ended, failed ones included.", rounds,
            {{"call", call}});
  }
  out.Add("gradcoord_job_round_duration_seconds",
          "From a round's first contribution to its answer.", *job.log.durations);
  out.Add("gradcoord_job_round_wait_seconds",
          "What a round lost to its slowest rank: from its first contribution to its last, or in "
          "a timed step the most that a rank worked longer than its peers, if that is more.",
          *job.log.waits);
  out.Add("gradcoord_job_last_round_time_seconds",
          "When a round last ended, the job began, or an epoch began or failed, in Unix time.",
          Timestamp(job.log.last_round));
  const v1::GroupStatus::OpenRound* oldest = OldestRound(job.status);
  out.Add("gradcoord_job_open_round_age_seconds",
          "The age of the oldest open round, or 0 if there is none.",
          Seconds(Milliseconds(oldest != nullptr ? oldest->age_ms() : 0)));
  out.Add("gradcoord_job_awaited_ranks", "How many ranks are waited for, in rounds or the engine.",
          AwaitedRanks(job.status).size());
  for (const v1::GroupStatus& group : job.status.groups()) {
    if (!group.name().empty() || !group.has_usually_last_rank()) continue;
    out.Add("gradcoord_job_usually_last_rank",
            "In this epoch, the rank that worked clearly the longest in most steps. If ranks do "
            "not time their steps, the one that was most often last to a round of the whole job.",
            group.usually_last_rank());
  }
}

// A rank is a value and never a label, so that a job has the same series whoever is at fault.
void AddCulprits(const v1::JobStatus& status, Samples& out) {
  constexpr int kNobody = -1;
  const auto add = [&](const char* fault, int rank) {
    out.Add("gradcoord_job_culprit_rank",
            "The first rank that hangs, the straggler, and the one rank on which the last "
            "non-finite step began; or -1. The label `fault` says which.",
            rank, {{"fault", fault}});
  };
  const v1::JobStatus::HoldUp& hold_up = status.hold_up();
  add("hang", hold_up.is_hang() && !hold_up.behind().empty() ? hold_up.behind(0) : kNobody);
  add("straggler", status.has_straggler() ? status.straggler().rank() : kNobody);
  const auto& nonfinite = status.history().nonfinite();
  const v1::Origin& origin =
      nonfinite.empty() ? v1::Origin::default_instance() : nonfinite.rbegin()->origin();
  const bool is_known = origin.place() != v1::Origin::PLACE_UNSPECIFIED && origin.ranks_size() == 1;
  add("nonfinite", is_known ? origin.ranks(0) : kNobody);
}

void AddProgress(const JobView& job, WallTime now, Samples& out) {
  const v1::JobStatus& status = job.status;
  const v1::JobStatus::HoldUp& hold_up = status.hold_up();
  out.Add("gradcoord_job_wait_seconds",
          "For how long ranks have waited for others, in the engine or a round, once that is 2 s.",
          Seconds(Milliseconds(hold_up.age_ms())));
  out.Add("gradcoord_job_hang_seconds",
          "For how much of that wait nothing has moved, once that is past --stall-warning.",
          Seconds(Milliseconds(hold_up.is_hang() ? hold_up.hung_ms() : 0)));
  out.Add("gradcoord_job_idle_seconds",
          "For how long a job that trains or forms has ended no round, with no rank moving or "
          "waited for. A running job that has never trained is not idle.",
          Seconds(job.Idle(now)));
  out.Add("gradcoord_job_busy_ranks", "Ranks in an evaluation, a compilation or a checkpoint.",
          std::ranges::count_if(status.members(), IsBusy));
  out.Add("gradcoord_job_straggler_lost_seconds",
          "What the job has lost to its straggler since that became slow, or 0 with none.",
          Seconds(Time(status.straggler().lost_us())));
  const Paces paces = PacesOf(status);
  for (const auto& [of, member] : {std::pair("median", paces.median), {"slowest", paces.slowest}}) {
    if (member == nullptr) continue;
    for (const v1::Phase phase : kWorkPhases) {
      out.Add("gradcoord_job_work_seconds",
              "Recent time for a step without waits, by phase, of the median rank and of the "
              "slowest. Only a job whose ranks report their phases has it.",
              Seconds(WorkOf(*member, phase)), {{"of", of}, {"phase", proto::PhaseWord(phase)}});
    }
  }
}

void AddSteps(const JobLog& log, Samples& out) {
  out.Add("gradcoord_job_steps_total",
          "Steps of any group that committed. A clip is one, and a measure is not.", log.steps);
  out.Add("gradcoord_job_clipped_steps_total", "Steps whose gradients were clipped.",
          log.clipped_steps);
  out.Add("gradcoord_job_nonfinite_steps_total", "Steps that met a NaN or an infinity.",
          log.nonfinite_steps);
  out.Add("gradcoord_job_replica_drifts_total",
          "Times that copies of a gradient differed, whether refused or warned of.", log.drift);
  if (!log.step) return;
  const LastStep& step = *log.step;
  out.Add("gradcoord_job_step", "The number of the whole job's last step.", step.number);
  out.Add("gradcoord_job_gradient_norm", "The last step's global norm, before clipping.",
          step.norm);
  out.Add("gradcoord_job_clip_coefficient", "What clipping multiplied the last step by.",
          step.coefficient);
  if (!step.loss) return;
  out.Add("gradcoord_job_loss", "The last step's global loss.", *step.loss);
  out.Add("gradcoord_job_weight", "What the last step's loss was divided by, such as tokens.",
          step.weight);
}

}  // namespace

std::string RenderMetrics(const View& view) {
  Samples samples;
  AddCoordinator(view, samples);
  for (const JobView& job : view.jobs) {
    samples.SetJob(job.status.name());
    AddMembership(job.status, job.log, samples);
    AddRounds(job, samples);
    AddProgress(job, view.now, samples);
    AddCulprits(job.status, samples);
    AddSteps(job.log, samples);
  }
  for (const v1::JobStatus* job : view.ended) {
    samples.SetJob(job->name());
    samples.Add("gradcoord_job_end_time_seconds",
                "When a job that has a post-mortem ended, in Unix time.",
                std::floor(Timestamp(view.now - Milliseconds(job->ended_ms_ago()))),
                {{"outcome", WordOf(job->history().outcome())}});
  }
  return samples.Text();
}

}  // namespace gradcoord::observe
