#include <nlohmann/json.hpp>

#include "gradcoord/observe/job_status.h"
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
          {"silent_ms", worker.silent_ms()}};
}

Json Member(const v1::MemberStatus& member) {
  Json out = {{"rank", member.rank()}};
  out.update(Unranked(member));
  out["last_round"] = When(member.last_sequence() != 0, {{"group", member.last_group()},
                                                         {"sequence", member.last_sequence()},
                                                         {"call", member.last_call()}});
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
          {"error", When(round.error() != v1::ERROR_KIND_UNSPECIFIED, KindWord(round.error()))}};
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
          {"waiting_for", When(!job.waiting_for().empty(), job.waiting_for())}};
}

}  // namespace

std::string StatusJson(const std::string& address, const v1::StatusReply& reply) {
  const Json status = {{"address", address},
                       {"version", reply.version()},
                       {"jobs", Each(reply.jobs(), Job)},
                       {"standby", reply.standby()},
                       {"leader", When(!reply.leader().empty(), reply.leader())},
                       {"term", When(reply.has_leadership(), reply.leadership().term())},
                       {"store_error", When(!reply.store_error().empty(), reply.store_error())}};
  // In ASCII, no name can hold a character that a terminal acts on.
  return status.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace gradcoord::cli
