#pragma once

#include <string>

#include "gradcoord/client/options.h"

// The names of jobs that were given none. They are equal for the workers of one run, and differ
// between runs as far as a process can tell by itself. Any thread may call these functions.
namespace gradcoord {

// The name under which these options connect: `job`, or GRADCOORD_JOB, or "default" on a
// coordinator that the job hosts for itself. Otherwise it is made from:
//   An elastic job           The launcher's id if there is one, the place and the command.
//   A job of one             The host and the process.
//   torchrun, Open MPI, srun The launcher's id for the run.
//   Any other                The place and the command.
//
// The place is the user, the working directory, the job of Slurm, PBS or LSF, and a pod's namespace
// and workload. The command leaves out the coordinator's address, a bare number that may be a rank,
// and --rank, --local-rank, --node-rank, --device, --device-id and --gpu.
std::string JobName(const JobOptions& options);

// One that no other run has, for a caller that can pass it to all the workers itself.
std::string NewJobName(const JobOptions& options);

}  // namespace gradcoord
