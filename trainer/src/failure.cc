#include "failure.h"

#include <string>
#include <vector>

#include "absl/strings/match.h"

namespace gradcoord::trainer {

absl::Status Final(const absl::Status& status) { return {status.code(), Describe(status)}; }

absl::Status FailJob(Job& job, const absl::Status& cause) {
  absl::Status account = AbortJob(job, cause);
  return IsKind(account, ErrorKind::kMembershipChanged) ? account : Final(cause);
}

absl::Status AbortJob(Job& job, const absl::Status& cause) {
  return job.Abort(std::string{cause.message()}, SourceOf(cause));
}

FailureSource SourceOf(const absl::Status& failure) {
  const bool is_gloos = !ErrorOf(failure) && absl::StartsWith(failure.message(), "Gloo could not");
  return is_gloos ? FailureSource::kEngine : FailureSource::kOwn;
}

absl::Status FailOnDifference(const Job& job, std::span<const std::vector<double>> ranks,
                              const std::string& problem) {
  const std::vector<int> holders = job.holders();
  if (holders.empty() || ranks[job.rank()] != ranks[holders.front()]) {
    return absl::InvalidArgumentError(problem);
  }
  return ToStatus({ErrorKind::kMembershipChanged, problem});
}

bool IsKind(const absl::Status& status, ErrorKind kind) {
  const std::optional<Error> error = ErrorOf(status);
  return error && error->kind == kind;
}

}  // namespace gradcoord::trainer
