#include <cmath>

#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"
#include "gradcoord/observe/job_status.h"
#include "gradcoord/proto/describe.h"
#include "status/text.h"

// Protobuf's own JSON would write 64-bit numbers as strings, and leave out zeros.
namespace gradcoord::cli {
namespace {

using Json = nlohmann::ordered_json;
using observe::WordOf;

// What does not apply is null.
Json When(bool applies, const Json& value) { return applies ? value : Json(); }

template <typename Items, typename Convert>
Json Each(const Items& items, Convert convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

Json Failure(const v1::Error& error) {
  return {{"kind", KindWord(error.kind())}, {"message", error.message()}, {"ranks", error.ranks()}};
}

Json Unranked(const v1::MemberStatus& worker) {
  return {{"state", WordOf(worker.state())},
          {"host", worker.host()},
          {"pid", worker.pid()},
          {"silent_ms", worker.silent_ms()},
          {"drained", worker.drained()}};
}

Json Member(const v1::MemberStatus& member) {
  Json out = {{"rank", member.rank()}};
  out.update(Unranked(member));
  out["last_round"] = When(member.last_sequence() != 0, {{"group", member.last_group()},
                                                         {"sequence", member.last_sequence()},
                                                         {"call", member.last_call()}});
  out["progress"] = When(member.phase() != v1::PHASE_UNSPECIFIED,
                         {{"step", When(member.has_step(), member.step())},
                          {"phase", proto::PhaseWord(member.phase())},
                          {"phase_ms", member.phase_ms()},
                          {"collectives", member.collectives()}});
  Json& work = out["work_us"];
  for (int phase = v1::PHASE_OTHER;
       phase < std::min<int>(member.work_us_size(), v1::Phase_ARRAYSIZE); ++phase) {
    if (phase != v1::PHASE_ENGINE)
      work[proto::PhaseWord(static_cast<v1::Phase>(phase))] = member.work_us(phase);
  }
  return out;
}

Json OpenRound(const v1::GroupStatus::OpenRound& round) {
  return {{"sequence", round.sequence()},
          {"call", round.call()},
          {"tag", round.tag()},
          {"age_ms", round.age_ms()},
          {"waiting_ranks", round.waiting_ranks()},
          {"missing_ranks", round.missing_ranks()}};
}

Json PastRound(const v1::GroupStatus::PastRound& round) {
  return {{"sequence", round.sequence()},
          {"call", round.call()},
          {"tag", round.tag()},
          {"duration_us", round.duration_us()},
          {"last_rank", round.last_rank()},
          {"error", When(round.error() != v1::ERROR_KIND_UNSPECIFIED, KindWord(round.error()))},
          {"finite", !round.nonfinite()}};
}

Json Group(const v1::GroupStatus& group) {
  const Json last = {{"rank", group.usually_last_rank()}, {"rounds", group.usually_last_rounds()}};
  return {{"name", group.name()},
          {"ranks", group.ranks()},
          {"rounds", group.rounds()},
          {"failure", When(group.has_failure(), Failure(group.failure()))},
          {"usually_last", When(group.has_usually_last_rank(), last)},
          {"open_round", When(group.has_open_round(), OpenRound(group.open_round()))},
          {"recent_rounds", Each(group.recent_rounds(), PastRound)}};
}

// JSON has no NaN or infinity.
Json Number(double value) { return std::isfinite(value) ? Json(value) : Json(FormatNumber(value)); }

Json Step(const v1::JobHistory::Step& step) {
  const v1::Origin& origin = step.origin();
  const Json where = {
      {"ranks", origin.ranks()},
      {"host", step.origin_host()},
      {"microbatch", When(origin.has_microbatch(), origin.microbatch())},
      {"parameter", When(!origin.parameter().empty(), origin.parameter())},
      {"place",
       origin.place() == v1::Origin::PLACE_UNSPECIFIED ? "after_sum" : WordOf(origin.place())}};
  return {{"number", step.number()},
          {"epoch", step.epoch()},
          {"loss", When(step.has_loss(), Number(step.loss()))},
          {"norm", Number(step.norm())},
          {"origin", When(step.has_origin(), where)}};
}

Json Epoch(const v1::JobHistory::Epoch& epoch) {
  return {{"number", epoch.number()},
          {"world_size", epoch.world_size()},
          {"first_step", When(epoch.has_first_step(), epoch.first_step())},
          {"last_step", When(epoch.has_last_step(), epoch.last_step())},
          {"failure", When(epoch.has_failure(), Failure(epoch.failure()))}};
}

Json Straggler(const v1::Straggler& slow) {
  return {{"rank", slow.rank()},
          {"host", slow.host()},
          {"pid", slow.pid()},
          {"epoch", slow.epoch()},
          {"work_us", slow.work_us()},
          {"expected_us", slow.expected_us()},
          {"phase", proto::PhaseWord(slow.phase())},
          {"lost_us", slow.lost_us()},
          {"others", slow.others()}};
}

Json History(const v1::JobHistory& history) {
  const v1::JobHistory::Cause& first = history.cause();
  Json cause = Failure(first.error());
  cause.update({{"host", When(!first.host().empty(), first.host())},
                {"pid", When(first.pid() != 0, first.pid())},
                {"epoch", first.epoch()},
                {"after_step", When(first.has_after_step(), first.after_step())}});
  return {{"outcome", When(history.outcome() != v1::JobHistory::OUTCOME_UNSPECIFIED,
                           WordOf(history.outcome()))},
          {"cause", When(history.has_cause(), cause)},
          {"steps", Each(history.steps(), Step)},
          {"epochs", Each(history.epochs(), Epoch)},
          {"nonfinite_steps", history.nonfinite_steps()},
          {"nonfinite", Each(history.nonfinite(), Step)},
          {"straggler", When(history.has_straggler(), Straggler(history.straggler()))}};
}

Json HoldUp(const v1::JobStatus::HoldUp& wait) {
  return {{"waiting_ranks", wait.waiting()}, {"behind_ranks", wait.behind()},
          {"age_ms", wait.age_ms()},         {"hung_ms", wait.hung_ms()},
          {"hang", wait.is_hang()},          {"message", wait.message()}};
}

Json Stack(const v1::JobStatus::Stack& stack) {
  const std::vector<std::string> frames = absl::StrSplit(stack.frames(), '\n', absl::SkipEmpty());
  return {{"ranks", stack.ranks()}, {"frames", frames}};
}

Json Job(const v1::JobStatus& job) {
  return {{"name", job.name()},
          {"state", WordOf(job.state())},
          {"epoch", job.epoch()},
          {"world_size", job.world_size()},
          {"failure", When(job.has_failure(), Failure(job.failure()))},
          {"truncated", job.truncated()},
          {"absent_ranks", AbsentRanks(job)},
          {"members", Each(job.members(), Member)},
          {"groups", Each(job.groups(), Group)},
          {"min_workers", When(job.max_workers() != 0, job.min_workers())},
          {"max_workers", When(job.max_workers() != 0, job.max_workers())},
          {"unranked", Each(job.unranked(), Unranked)},
          {"waiting_for", When(!job.waiting_for().empty(), job.waiting_for())},
          {"hold_up", When(job.has_hold_up(), HoldUp(job.hold_up()))},
          {"straggler", When(job.has_straggler(), Straggler(job.straggler()))},
          {"stacks", Each(job.stacks(), Stack)},
          {"drained_hosts", job.drained_hosts()},
          {"history", History(job.history())},
          {"ended_ms_ago", When(job.state() == v1::JobStatus::STATE_ENDED, job.ended_ms_ago())}};
}

}  // namespace

std::string StatusJson(const std::string& address, const v1::StatusReply& reply) {
  const Json status = {{"address", address},
                       {"version", reply.version()},
                       {"jobs", Each(reply.jobs(), Job)},
                       {"standby", reply.standby()},
                       {"leader", When(!reply.leader().empty(), reply.leader())},
                       {"term", When(reply.has_leadership(), reply.leadership().term())},
                       {"store_error", When(!reply.store_error().empty(), reply.store_error())},
                       {"ended", Each(reply.ended(), Job)}};
  // In ASCII, no name can hold a character that a terminal acts on.
  return status.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace gradcoord::cli
