#include "membership/admission.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/hosts.h"
#include "membership/record.h"
#include "membership/refusals.h"

namespace gradcoord::server {
namespace {

using std::to_string;

// An elastic job takes twice max_workers, and this many more.
constexpr size_t kSpares = 64;

std::optional<Error> CheckRoom(const Job& job, const v1::Join& join) {
  const size_t joined = job.workers().all().size();
  if (joined >= 2 * static_cast<size_t>(job.size().max) + kSpares) {
    return Error{ErrorKind::kJoin, "job " + Quote(job.name()) + " has no room for another spare: " +
                                       to_string(joined) + " workers have joined it"};
  }
  // An epoch that cannot be stored would never start, so the worker is refused before it waits.
  const size_t workers = std::max<size_t>(joined + 1, job.size().smallest());
  const size_t bytes = job.workers().record_size().With({join.host(), join.machine()}, workers) +
                       DrainedBytes(job.record().get());
  const std::optional<size_t>& limit = job.context().max_record_bytes;
  if (!limit || bytes <= *limit) return std::nullopt;
  return Error{ErrorKind::kJoin,
               "job " + Quote(job.name()) + " is too large for the coordinator's store: with " +
                   Claimant(join) + " its record could take " + to_string(bytes) +
                   " bytes, and the limit is " + to_string(*limit) +
                   ". Use fewer workers, more of them on each host, or a coordinator with "
                   "--state-dir.",
               RanksOf(join)};
}

Error WrongSize(const Job& job, const v1::Join& join) {
  std::string message = Claimant(join) + " gave " + JobSize(join).ToString() + ", but job " +
                        Quote(job.name()) + " has " + job.size().ToString();
  // Its members may all have died while there was no coordinator.
  if (job.epoch().recovery() || job.workers().all().empty()) {
    return {ErrorKind::kUnavailable, message, RanksOf(join)};
  }
  const auto& [id, other] = *job.workers().all().begin();
  message += ", as given by " + (job.size().elastic ? "another" : "rank " + to_string(id)) + " (" +
             other.process.ToString() +
             "). Start every rank with the same size, and give different runs different job names.";
  return {ErrorKind::kJoin, std::move(message), RanksOf(join)};
}

}  // namespace

std::optional<Error> CheckJoin(const v1::Join& join, const Streams::Binding& bound) {
  const auto refuse = [](const std::string& problem) {
    return Error{ErrorKind::kJoin, "cannot join: " + problem};
  };
  if (auto error = JobSize(join).Check(join.job(), join.rank())) return refuse(error->message);
  if (auto problem = CheckName("the host name", join.host(), limits::kNameBytes)) {
    return refuse(*problem);
  }
  if (join.machine().size() > limits::kNameBytes) return refuse("the machine's name is too long");
  if (join.network().size() > proto::kHostBytes) {
    return refuse("the network's description is too long");
  }
  if (join.incarnation() == 0) return refuse("the incarnation is 0");
  if (join.epoch() > kMaxEpoch) return refuse("the epoch is above 2^53");
  if (bound.job != nullptr &&
      (bound.job->name() != join.job() || bound.worker != bound.job->workers().IdOf(join))) {
    return refuse("a stream speaks for one rank of one job");
  }
  return std::nullopt;
}

std::optional<Error> CheckLimits(const v1::Join& join, const Config& config, size_t jobs,
                                 size_t ranks) {
  if (jobs < config.max_jobs && ranks + JobSize(join).max <= config.max_ranks) return std::nullopt;
  const std::string limit =
      jobs >= config.max_jobs
          ? FormatCount(static_cast<int64_t>(config.max_jobs), "job") + " (--max-jobs)"
          : to_string(config.max_ranks) + " ranks (--max-ranks), and " + to_string(ranks) +
                " are taken";
  return Error{ErrorKind::kJoin,
               "job " + Quote(join.job()) + " cannot start: the coordinator's limit is " + limit +
                   ". Raise it, or wait for another job to end.",
               RanksOf(join)};
}

std::optional<Error> CheckClaim(const Job& job, const v1::Join& join) {
  const WorkerMap& workers = job.workers().all();
  const bool same_size = JobSize(join) == job.size();
  const auto found = same_size ? workers.find(job.workers().IdOf(join)) : workers.end();
  const Worker* holder = found == workers.end() ? nullptr : &found->second;
  const bool own = holder != nullptr && holder->incarnation == join.incarnation();
  const bool leaving = holder != nullptr && holder->state == Worker::State::kLeaving;
  if (own && join.attempt() < holder->join.attempt()) {
    return Error{ErrorKind::kUnavailable, "a newer stream took over"};
  }
  if (own && leaving && join.resume()) return std::nullopt;
  const bool member = own && job.epoch().Has(*holder, join.epoch());
  const bool stray = same_size && job.size().elastic && job.epoch().number() == 0 && !job.over() &&
                     join.epoch() > 0 && join.run() != 0 &&
                     (!own || holder->state == Worker::State::kStray);
  if (join.resume() && !member && !stray) return NotAMember(join, job.context());
  if (job.finished() && join.run() == job.run()) return JobFinished(join, job.epoch().number());
  if (job.over() || (own && leaving)) return StillEnding(job.name());
  if (!same_size) return WrongSize(job, join);
  if (holder == nullptr) return CheckRoom(job, join);
  if (own) return std::nullopt;
  const std::string held = "rank " + to_string(join.rank()) + " of job " + Quote(job.name()) +
                           " is already held (" + holder->process.ToString() + ")";
  if (!holder->stream || leaving) {
    return Error{ErrorKind::kUnavailable, held + " by a process that may reconnect", {join.rank()}};
  }
  return Error{ErrorKind::kJoin,
               held + ", so a second claim (" + Process{join.host(), join.pid()}.ToString() +
                   ") is refused. Give each process its own rank, and different runs different "
                   "job names.",
               {join.rank()}};
}

}  // namespace gradcoord::server
