#pragma once

#include <string>

#include "gradcoord/client/options.h"

// The names of jobs that were given none. They are equal for the workers of one run, and differ
// between runs as far as a process can tell by itself. Any thread may call these functions.
namespace gradcoord {

// The name under which these options connect: `job`, or GRADCOORD_JOB, or "default" on a
// coordinator that the job hosts for itself. Otherwise it is made from the launcher's id for the
// run, or from the user, the folder and the command. docs/steps.md has the table.
std::string JobName(const JobOptions& options);

// One that no other run has, for a caller that can pass it to all the workers itself.
std::string NewJobName(const JobOptions& options);

}  // namespace gradcoord
