#include "status/status.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "gradcoord/client/fetch_status.h"
#include "gradcoord/core/text.h"
#include "messages.h"
#include "status/json.h"
#include "status/report.h"

namespace gradcoord::cli {

int ShowStatus(const StatusOptions& options) {
  const char* token = std::getenv("GRADCOORD_TOKEN");
  const auto reply = client::FetchStatus(
      options.address, options.job, std::chrono::ceil<std::chrono::milliseconds>(options.timeout),
      token == nullptr ? "" : token);
  if (!reply.ok()) return Fail(reply.status());
  if (!options.job.empty() && reply->jobs().empty()) {
    Say("the coordinator at " + options.address + " has no job " + Quote(options.job));
    return kExitFailure;
  }
  const std::string text =
      options.json ? StatusJson(options.address, *reply) : StatusReport(options.address, *reply);
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    Say("cannot write the status: " + SystemError(errno));
    return kExitFailure;
  }
  return 0;
}

}  // namespace gradcoord::cli
