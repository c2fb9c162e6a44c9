// `gradcoord drain`.

#include <algorithm>
#include <cstdio>
#include <thread>

#include "gradcoord/client/fetch_status.h"
#include "gradcoord/core/text.h"
#include "messages.h"
#include "options.h"

namespace gradcoord::cli {
namespace {

constexpr std::chrono::milliseconds kDrainPoll{100};

// Whether no drained worker has a rank any more. Until the next epoch forms it may still be needed.
absl::StatusOr<bool> AreOut(const JobOptions& call) {
  const auto reply = client::FetchStatus(call);
  if (!reply.ok()) return reply.status();
  if (reply->jobs().empty()) return !reply->standby();
  const v1::JobStatus& job = reply->jobs(0);
  return job.state() != v1::JobStatus::STATE_RECOVERING &&
         std::ranges::none_of(job.members(), &v1::MemberStatus::drained);
}

}  // namespace

int Drain(const DrainOptions& options) {
  JobOptions call = DefaultOptions();  // For its credentials.
  call.address = options.address;
  call.job = options.job;
  call.timeout = std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
  if (!IsUtf8(options.host)) return Fail("--host is " + Quote(options.host) + "; it must be UTF-8");
  v1::DrainRequest request;
  options.host.empty() ? request.set_rank(options.rank)
                       : request.set_host(std::string(Trim(options.host)));
  request.set_undo(options.undo);
  const auto reply = client::Drain(call, request);
  if (!reply.ok()) return Fail(reply.status());

  const std::vector<int> ranks(reply->ranks().begin(), reply->ranks().end());
  const std::string job = "job " + Quote(options.job);
  const std::string who =
      (ranks.empty() ? "workers" : FormatRanks(ranks)) + " on " + Quote(reply->host());
  std::printf("%s\n", (options.undo    ? job + " takes " + who + " again"
                       : ranks.empty() ? job + " takes no " + who + " from now on"
                                       : job + " goes on without " + who + " after its next step")
                          .c_str());
  std::fflush(stdout);
  if (options.wait == Time::zero()) return 0;
  const auto deadline = std::chrono::steady_clock::now() + options.wait;
  for (; std::chrono::steady_clock::now() < deadline; std::this_thread::sleep_for(kDrainPoll)) {
    if (!AreOut(call).value_or(false)) continue;
    std::puts("the drained workers are out, and can be stopped");
    return 0;
  }
  return Fail("the drained workers are still in " + job + " after " + FormatDuration(options.wait) +
              ". They go at its next step; `gradcoord status` shows what that waits for");
}

}  // namespace gradcoord::cli
