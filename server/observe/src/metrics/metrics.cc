#include "metrics/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <map>
#include <utility>
#include <vector>

#include "gradcoord/core/version.h"

namespace gradcoord::observe {
namespace {

using Label = prometheus::ClientMetric::Label;
using Type = prometheus::MetricType;

constexpr std::array<const char*, KindCounts{}.size()> kReasons = {
    "argument",           "layout", "replica", "order",       "stall",
    "membership_changed", "join",   "auth",    "unavailable", "finished"};

// Gathers samples into families. They are made anew for each scrape, so no label can outlive its
// job, and each caller gets only its own.
class Samples {
 public:
  // Every later sample is of this job. Prometheus keeps the label `job` for the scrape's target.
  void SetJob(const std::string& name) { labels_ = {{"training_job", name}}; }

  void Gauge(const char* name, const char* help, double value, Label label = {}) {
    Add(name, help, Type::Gauge, std::move(label)).gauge.value = value;
  }
  void Counter(const char* name, const char* help, uint64_t value, Label label = {}) {
    Add(name, help, Type::Counter, std::move(label)).counter.value = static_cast<double>(value);
  }
  void Histogram(const char* name, const char* help, const prometheus::Histogram& histogram) {
    Add(name, help, Type::Histogram, {}).histogram = histogram.Collect().histogram;
  }
  // Each reason is there from the start, so that increase() sees its first refusal.
  void ByReason(const char* name, const char* help, const KindCounts& counts) {
    for (size_t i = 0; i < counts.size(); ++i) {
      Counter(name, help, counts[i], {"reason", kReasons[i]});
    }
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help, Type type, Label label) {
    const auto [found, is_new] = positions_.emplace(name, families_.size());
    if (is_new) families_.push_back({name, help, type});
    prometheus::ClientMetric& metric = families_[found->second].metric.emplace_back();
    metric.label = labels_;
    if (!label.name.empty()) metric.label.push_back(std::move(label));
    return metric;
  }

  std::vector<Label> labels_;
  std::vector<prometheus::MetricFamily> families_;
  std::map<std::string_view, size_t> positions_;
};

double Timestamp(WallTime time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

void AddCoordinator(const View& view, Samples& out) {
  const CoordinatorLog::Totals& totals = view.totals;
  out.Gauge("gradcoord_build_info", "Always 1. The label gives the release.", 1,
            {"version", Version()});
  out.Gauge("gradcoord_start_time_seconds", "When this coordinator started, in Unix time.",
            Timestamp(totals.started));
  out.Gauge("gradcoord_leader", "1 if this coordinator serves jobs, and 0 on a standby.",
            totals.role != CoordinatorLog::Role::kStandby);
  out.Gauge("gradcoord_lease_held", "1 if it leads and may form epochs.",
            totals.role == CoordinatorLog::Role::kLeader);
  out.Gauge("gradcoord_term", "The term of leadership, or 0 with no store.",
            static_cast<double>(totals.term));
  out.Counter("gradcoord_terms_led_total", "Times that this coordinator became the leader.",
              totals.terms_led);
  out.Gauge("gradcoord_jobs", "Jobs that the caller may see.",
            static_cast<double>(view.jobs.size()));
  // These would tell of other jobs.
  if (!view.sees_all()) return;
  out.ByReason("gradcoord_refusals_total",
               "Failed rounds, groups and epochs, and refused joins and calls, of any job or none.",
               totals.refusals);
  for (const bool ok : {true, false}) {
    out.Counter("gradcoord_store_writes_total", "Writes of a job's record to the store.",
                ok ? totals.store_writes : totals.failed_store_writes,
                {"result", ok ? "ok" : "error"});
  }
  out.Histogram("gradcoord_store_write_duration_seconds", "How long a write to the store took.",
                view.log.store_durations());
}

void AddMembership(const JobView& job, Samples& out) {
  const v1::JobStatus& status = *job.status;
  out.Gauge("gradcoord_job_start_time_seconds",
            "When this coordinator started the job or took it over, in Unix time.",
            Timestamp(job.tally.started));
  for (int number = 1; number <= v1::JobStatus::State_MAX; ++number) {
    const auto state = static_cast<v1::JobStatus::State>(number);
    out.Gauge("gradcoord_job_state", "1 for the state that the job is in.", status.state() == state,
              {"state", StateWord(state)});
  }
  out.Gauge("gradcoord_job_epoch", "The number of the job's epoch, or 0 before the first.",
            static_cast<double>(status.epoch()));
  out.Counter("gradcoord_job_epochs_total", "Epochs formed.", job.tally.epochs);
  out.Gauge("gradcoord_job_world_size", "Ranks in the job's epoch.", status.world_size());
  std::array<int, v1::MemberStatus::State_ARRAYSIZE> members{};
  for (const v1::MemberStatus& member : status.members()) ++members.at(member.state());
  for (int number = 1; number <= v1::MemberStatus::State_MAX; ++number) {
    out.Gauge("gradcoord_job_members", "Workers that have a rank, by state.", members[number],
              {"state", StateWord(static_cast<v1::MemberStatus::State>(number))});
  }
  out.Gauge("gradcoord_job_unranked_workers", "Newcomers, spares and members that are rejoining.",
            status.unranked_size());
  out.ByReason("gradcoord_job_refusals_total",
               "Failed rounds, groups and epochs, and refused joins.", job.tally.refusals);
}

void AddRounds(const JobView& job, Samples& out) {
  for (const auto& [call, rounds] : job.tally.rounds) {
    out.Counter("gradcoord_job_rounds_total", "Rounds that ended, failed ones included.", rounds,
                {"call", call});
  }
  out.Histogram("gradcoord_job_round_duration_seconds",
                "From a round's first contribution to its answer.", job.log->durations());
  out.Histogram("gradcoord_job_round_wait_seconds",
                "From a round's first contribution to its last.", job.log->waits());
  out.Gauge("gradcoord_job_last_round_time_seconds",
            "When a round last ended, or else the job or epoch began, in Unix time.",
            Timestamp(job.tally.last_round));
  out.Gauge("gradcoord_job_open_round_age_seconds",
            "The age of the oldest open round, or 0 if there is none.", Seconds(job.wait()));
  out.Gauge("gradcoord_job_awaited_ranks", "How many ranks the open rounds wait for.",
            static_cast<double>(job.awaited.size()));
  if (job.whole_job != nullptr && job.whole_job->has_usually_last_rank()) {
    out.Gauge("gradcoord_job_usually_last_rank",
              "The rank that was most often last to a round of the whole job, in this epoch.",
              job.whole_job->usually_last_rank());
  }
}

void AddSteps(const Tally& tally, Samples& out) {
  out.Counter("gradcoord_job_steps_total", "Steps that committed.", tally.steps);
  out.Counter("gradcoord_job_clipped_steps_total", "Steps whose gradients were clipped.",
              tally.clipped_steps);
  out.Counter("gradcoord_job_nonfinite_steps_total", "Steps that met a NaN or an infinity.",
              tally.nonfinite_steps);
  out.Counter("gradcoord_job_replica_drifts_total",
              "Times that copies of a gradient differed, whether refused or warned of.",
              tally.drift);
  if (!tally.step) return;
  const LastStep& step = *tally.step;
  out.Gauge("gradcoord_job_step", "The number of the last step.", static_cast<double>(step.number));
  out.Gauge("gradcoord_job_gradient_norm", "The last step's global norm, before clipping.",
            step.norm);
  out.Gauge("gradcoord_job_clip_coefficient", "What clipping multiplied the last step by.",
            step.coefficient);
  if (!step.loss) return;
  out.Gauge("gradcoord_job_loss", "The last step's global loss.", *step.loss);
  out.Gauge("gradcoord_job_weight", "What the last step's loss was divided by, such as tokens.",
            step.weight);
}

}  // namespace

std::string RenderMetrics(const View& view) {
  Samples samples;
  AddCoordinator(view, samples);
  for (const JobView& job : view.jobs) {
    samples.SetJob(job.log->name());
    AddMembership(job, samples);
    AddRounds(job, samples);
    AddSteps(job.tally, samples);
  }
  return samples.Text();
}

}  // namespace gradcoord::observe
