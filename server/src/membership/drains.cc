#include "membership/drains.h"

#include <algorithm>
#include <set>
#include <vector>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

constexpr int kDrainedHosts = 1024;
// Drained workers that are not connected may only be on their way back, as after a takeover.
constexpr int kRememberedAbsent = 256;

std::string SomeHosts(const WorkerMap& workers) {
  constexpr size_t kTold = 4;
  std::set<std::string> hosts;
  for (const auto& [id, worker] : workers) hosts.insert(worker.process.host);
  std::string text;
  size_t told = 0;
  for (const std::string& host : hosts) {
    if (told++ == kTold) return text + " and others";
    text += (text.empty() ? "" : ", ") + Quote(host);
  }
  return text.empty() ? "none" : text;
}

// Why the job cannot do without the `chosen`, or nothing.
std::optional<std::string> CheckRest(const std::set<const Worker*>& chosen,
                                     const Workers& workers) {
  int rest = 0;
  bool has_state = false;
  for (const auto& [id, worker] : workers.all()) {
    if (worker.drained || chosen.contains(&worker) || worker.state == Worker::State::kLeaving) {
      continue;
    }
    ++rest;
    has_state = has_state || worker.rank;
  }
  if (std::ranges::none_of(chosen,
                           [](const Worker* each) { return each->rank && !each->drained; })) {
    return std::nullopt;
  }
  const JobSize& size = workers.size();
  if (rest < size.smallest()) {
    return "that would leave " + FormatCount(rest, "worker") +
           ", and min_workers=" + std::to_string(size.min) + size.MultipleInWords() +
           ". Start more workers first";
  }
  if (has_state) return std::nullopt;
  return "that would leave no member to hand the state to the others. Drain fewer at a time";
}

}  // namespace

v1::DrainReply ApplyDrain(const v1::DrainRequest& request, Workers& workers, StoredRecord& record,
                          const CoordinatorContext& context) {
  v1::DrainReply reply;
  const bool by_host = request.has_host();
  const auto refuse = [&](const std::string& problem) {
    const std::string target =
        by_host ? "host " + Quote(request.host()) : "rank " + std::to_string(request.rank());
    proto::Encode(ArgumentError((request.undo() ? "cannot restore " : "cannot drain ") + target +
                                " of job " + Quote(record.job()) + ": " + problem),
                  *reply.mutable_error());
    return reply;
  };
  std::set<const Worker*> chosen;
  std::set<int> ranks;
  for (const auto& [id, worker] : workers.all()) {
    if (by_host ? worker.process.host != request.host() : worker.rank != request.rank()) continue;
    chosen.insert(&worker);
    if (worker.rank) ranks.insert(*worker.rank);
  }
  const auto& hosts = record.get().drained_hosts();
  const bool is_listed = by_host && std::ranges::count(hosts, request.host()) > 0;
  if (chosen.empty() && !is_listed) {
    return refuse(by_host
                      ? "it has no worker there. Its hosts are " + SomeHosts(workers.all())
                      : "no worker has that rank in epoch " + std::to_string(record.get().epoch()));
  }
  if (!by_host && request.undo() &&
      std::ranges::count(hosts, (*chosen.begin())->process.host) > 0) {
    return refuse("all of its host " + Quote((*chosen.begin())->process.host) +
                  " is drained. Restore that");
  }
  if (auto problem = request.undo() ? std::nullopt : CheckRest(chosen, workers)) {
    return refuse(*problem);
  }

  v1::JobRecord next = record.get();
  next.clear_drained();
  const auto& before = record.get().drained();
  const auto is_absent = [&](uint64_t id) { return !workers.all().contains(id); };
  auto absent = std::ranges::count_if(before, is_absent);
  for (const uint64_t id : before) {
    const bool goes = is_absent(id) ? absent-- > kRememberedAbsent
                                    : request.undo() && chosen.contains(&workers.all().at(id));
    if (!goes) next.add_drained(id);
  }
  const uint64_t first = chosen.empty() ? 0 : (*chosen.begin())->incarnation;
  if (!by_host && !request.undo() && std::ranges::count(before, first) == 0)
    next.add_drained(first);
  if (by_host && !request.undo() && !is_listed) next.add_drained_hosts(request.host());
  if (is_listed && request.undo()) {
    next.mutable_drained_hosts()->erase(std::ranges::find(next.drained_hosts(), request.host()));
  }
  const size_t bytes = workers.record_size().With({}, workers.all().size()) + DrainedBytes(next);
  if (next.drained_hosts_size() > kDrainedHosts ||
      bytes > context.max_record_bytes.value_or(bytes)) {
    return refuse("the job's record has no room for more. Let some hosts back in first");
  }
  record.Change() = std::move(next);
  workers.FollowDrains();
  reply.mutable_ranks()->Assign(ranks.begin(), ranks.end());
  reply.set_epoch(record.get().epoch());
  reply.set_host(by_host ? request.host() : (*chosen.begin())->process.host);
  return reply;
}

}  // namespace gradcoord::server
