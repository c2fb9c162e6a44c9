#include <cstdio>

#include "gradcoord/client/fetch_status.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"
#include "messages.h"
#include "options.h"
#include "status/text.h"

namespace gradcoord::cli {

int ShowStatus(const StatusOptions& options) {
  JobOptions call = DefaultOptions();  // For its credentials.
  call.address = options.address;
  call.job = options.job;
  call.timeout = std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
  const auto reply = client::FetchStatus(call, options.stacks);
  if (!reply.ok()) return Fail(reply.status());
  if (!options.job.empty() && reply->jobs().empty() && !reply->standby()) {
    return Fail("the coordinator at " + options.address + " has no job " + Quote(options.job));
  }
  const std::string text =
      options.json ? StatusJson(options.address, *reply) : StatusReport(options.address, *reply);
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    return Fail("cannot write the status: " + LastError().message());
  }
  if (!reply->standby()) return 0;
  return Fail("only a standby answered, and it knows nothing of the jobs");
}

}  // namespace gradcoord::cli
