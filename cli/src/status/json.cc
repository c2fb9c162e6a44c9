#include "status/json.h"

#include <vector>

#include <nlohmann/json.hpp>

#include "status/words.h"

// Protobuf's own JSON would write 64-bit numbers as strings, and leave out zeros.
namespace gradcoord::cli {
namespace {

using Json = nlohmann::ordered_json;

Json Ranks(const google::protobuf::RepeatedField<int32_t>& ranks) {
  return std::vector<int>(ranks.begin(), ranks.end());
}

template <typename Items, typename Convert>
Json Each(const Items& items, Convert convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

Json Failure(const v1::Error& error) {
  return {{"kind", KindWord(error.kind())},
          {"message", error.message()},
          {"ranks", Ranks(error.ranks())}};
}

Json LastRound(const v1::MemberStatus& member) {
  if (member.last_sequence() == 0) return nullptr;
  return {{"group", member.last_group()},
          {"sequence", member.last_sequence()},
          {"call", member.last_call()}};
}

Json Unranked(const v1::MemberStatus& worker) {
  return {{"state", StateWord(worker)},
          {"host", worker.host()},
          {"pid", worker.pid()},
          {"silent_ms", worker.silent_ms()}};
}

Json Member(const v1::MemberStatus& member) {
  return {{"rank", member.rank()},           {"state", StateWord(member)},
          {"host", member.host()},           {"pid", member.pid()},
          {"silent_ms", member.silent_ms()}, {"last_round", LastRound(member)}};
}

Json OpenRound(const v1::GroupStatus::OpenRound& round) {
  return {{"sequence", round.sequence()},
          {"call", round.call()},
          {"tag", round.tag()},
          {"age_ms", round.age_ms()},
          {"waiting_ranks", Ranks(round.waiting_ranks())},
          {"missing_ranks", Ranks(round.missing_ranks())}};
}

Json PastRound(const v1::GroupStatus::PastRound& round) {
  const bool failed = round.error() != v1::ERROR_KIND_UNSPECIFIED;
  return {{"sequence", round.sequence()},
          {"call", round.call()},
          {"tag", round.tag()},
          {"duration_us", round.duration_us()},
          {"last_rank", round.last_rank()},
          {"error", failed ? Json(KindWord(round.error())) : Json()}};
}

Json UsuallyLast(const v1::GroupStatus& group) {
  if (!group.has_usually_last_rank()) return nullptr;
  return {{"rank", group.usually_last_rank()}, {"rounds", group.usually_last_rounds()}};
}

Json Group(const v1::GroupStatus& group) {
  return {{"name", group.name()},
          {"ranks", Ranks(group.ranks())},
          {"rounds", group.rounds()},
          {"failure", group.has_failure() ? Failure(group.failure()) : Json()},
          {"usually_last", UsuallyLast(group)},
          {"open_round", group.has_open_round() ? OpenRound(group.open_round()) : Json()},
          {"recent_rounds", Each(group.recent_rounds(), PastRound)}};
}

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json Job(const v1::JobStatus& job) {
  return {{"name", job.name()},
          {"state", StateWord(job)},
          {"epoch", job.epoch()},
          {"world_size", job.world_size()},
          {"failure", job.has_failure() ? Failure(job.failure()) : Json()},
          {"truncated", job.truncated()},
          {"absent_ranks", AbsentRanks(job)},
          {"members", Each(job.members(), Member)},
          {"groups", Each(job.groups(), Group)},
          {"min_workers", job.max_workers() == 0 ? Json() : Json(job.min_workers())},
          {"max_workers", job.max_workers() == 0 ? Json() : Json(job.max_workers())},
          {"unranked", Each(job.unranked(), Unranked)},
          {"waiting_for", TextOrNull(job.waiting_for())}};
}

}  // namespace

std::string StatusJson(const std::string& address, const v1::StatusReply& reply) {
  const Json status = {{"address", address},
                       {"version", reply.version()},
                       {"jobs", Each(reply.jobs(), Job)},
                       {"standby", reply.standby()},
                       {"leader", TextOrNull(reply.leader())},
                       {"term", reply.has_leadership() ? Json(reply.leadership().term()) : Json()},
                       {"store_error", TextOrNull(reply.store_error())}};
  // In ASCII, no name can hold a character that a terminal acts on.
  return status.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace gradcoord::cli
