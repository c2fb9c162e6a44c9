#pragma once

#include <chrono>
#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "gradcoord/v1/round.pb.h"
#include "metrics/metrics.h"
#include "page/page.h"

namespace gradcoord::observe {

inline bool Has(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

#define EXPECT_HAS(text, part) EXPECT_TRUE(Has(text, part)) << (text)

inline int CountOf(const std::string& text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

// A leading coordinator's events and snapshot, kept in step, on a clock that the test moves.
struct Scene {
  using Kind = server::Event::Kind;

  Scene() { monitor.OnRole(Monitor::Role::kLeader, 0); }

  void Send(const server::Event& event) { monitor.OnEvents({&event, 1}); }

  // A running job. Rank N is on "node-N".
  v1::JobStatus& Start(const std::string& name, int size) {
    Send({Kind::kJobStarted, name});
    Send({Kind::kEpochFormed, name, 1});
    v1::JobStatus& job = *status.add_jobs();
    job.set_name(name);
    job.set_state(v1::JobStatus::STATE_RUNNING);
    job.set_epoch(1);
    job.set_world_size(size);
    v1::GroupStatus& group = *job.add_groups();
    for (int rank = 0; rank < size; ++rank) {
      v1::MemberStatus& member = *job.add_members();
      member.set_rank(rank);
      member.set_state(v1::MemberStatus::STATE_WORKING);
      member.set_host("node-" + std::to_string(rank));
      group.add_ranks(rank);
    }
    return job;
  }

  // A post-mortem, 90 s old. With a `cause`, rank 1 failed after step 41.
  v1::JobStatus& End(const std::string& name, const std::string& cause) {
    v1::JobStatus& job = *status.add_ended();
    job.set_name(name);
    job.set_state(v1::JobStatus::STATE_ENDED);
    job.set_ended_ms_ago(90'000);
    v1::JobHistory& history = *job.mutable_history();
    history.set_outcome(v1::JobHistory::OUTCOME_FINISHED);
    if (cause.empty()) return job;
    history.set_outcome(v1::JobHistory::OUTCOME_FAILED);
    v1::JobHistory::Cause& first = *history.mutable_cause();
    first.mutable_error()->set_message(cause);
    first.mutable_error()->add_ranks(1);
    first.set_host("node-1");
    first.set_pid(12);
    first.set_epoch(1);
    first.set_after_step(41);
    return job;
  }

  // It took 3 ms, 2 of them waiting, weighs 100, and is clipped to a norm of 1.
  static server::Event StepEvent(const std::string& job, std::optional<int64_t> number, double loss,
                                 double norm, uint64_t epoch = 1) {
    auto result = std::make_shared<v1::StepResult>();
    result->set_loss(loss);
    result->set_norm(norm);
    result->set_weight(100);
    result->set_finite(std::isfinite(norm));
    result->set_clipped(result->finite() && norm > 1);
    result->set_coefficient(result->clipped() ? 1 / norm : 1);
    if (!std::isfinite(loss + norm)) {
      result->mutable_origin()->add_ranks(1);
      result->mutable_origin()->set_place(v1::Origin::PLACE_GRADIENT);
    }
    return {.kind = Kind::kRoundEnded,
            .job = job,
            .epoch = epoch,
            .call = "finish_step",
            .whole_job = true,
            .duration = Time{3000},
            .wait = Time{2000},
            .step = result,
            .step_number = number,
            .has_loss = true};
  }

  void Step(const std::string& job, int64_t number, double loss, double norm, uint64_t epoch = 1) {
    Send(StepEvent(job, number, loss, norm, epoch));
  }

  void Refuse(const std::string& job, ErrorKind kind, const std::string& message) {
    Send({Kind::kRefusal, job, 1, Error{kind, message}});
  }

  // All the other ranks wait in a round for this one, which reports no progress.
  static void Stall(v1::JobStatus& job, int missing, int64_t age_ms) {
    v1::GroupStatus::OpenRound& round = *job.mutable_groups(0)->mutable_open_round();
    round.set_call("finish_step");
    round.set_age_ms(age_ms);
    round.add_missing_ranks(missing);
    for (v1::MemberStatus& member : *job.mutable_members()) {
      if (member.rank() == missing) continue;
      member.set_state(v1::MemberStatus::STATE_WAITING);
      job.mutable_hold_up()->add_waiting(member.rank());
    }
    job.mutable_hold_up()->add_behind(missing);
    job.mutable_hold_up()->set_age_ms(age_ms);
    job.mutable_hold_up()->set_hung_ms(age_ms);
    job.mutable_hold_up()->set_is_hang(age_ms >= 60'000);
  }

  std::string MetricsText() const { return RenderMetrics(View{monitor, status, filter}); }

  // Each sample, under its name and labels as they are written.
  std::map<std::string, double> Metrics() const {
    std::map<std::string, double> samples;
    std::istringstream lines(MetricsText());
    for (std::string line; std::getline(lines, line);) {
      const size_t space = line.rfind(' ');
      if (line[0] != '#') samples[line.substr(0, space)] = std::stod(line.substr(space));
    }
    return samples;
  }

  // A sample of job "run".
  double Of(const std::string& name, const std::string& labels = "") const {
    return Metrics().at("gradcoord_job_" + name + "{training_job=\"run\"" +
                        (labels.empty() ? "" : "," + labels) + "}");
  }

  Response Page(const std::map<std::string, std::string>& query = {}) const {
    return RenderPage(View{monitor, status, filter}, query);
  }

  WallTime now{std::chrono::seconds(1'000'000)};
  Monitor monitor{[this] { return now; }};
  v1::StatusReply status;
  JobFilter filter;
};

}  // namespace gradcoord::observe
