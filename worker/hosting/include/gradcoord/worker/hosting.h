#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/worker/job.h"

// Jobs with no address, whose coordinator runs inside rank 0's process. That rank's Job owns it.
// Any thread may call these functions. Link gradcoord::hosting.
namespace gradcoord {

// From every rank's question, in the order of their ranks.
using MakeAnswer = std::function<std::string(const std::vector<std::string>& questions)>;

// How ranks talk before they have a coordinator, such as by MPI's gather and broadcast. Every rank
// gives a question, rank 0 alone calls `answer`, and all return its result. Both are lines of text,
// and neither holds a secret.
using Exchange = std::function<absl::StatusOr<std::string>(const std::string& question,
                                                           const MakeAnswer& answer)>;

// As Connect, but with no address rank 0 hosts a coordinator. It listens on loopback if all ranks
// share a machine, and otherwise where the others can reach it, or at GRADCOORD_HOST. Beyond
// loopback it speaks TLS, with a certificate of its own. It admits the ranks, and whoever has rank
// 0's `options.token`. The environment's token file and TLS do not apply.
//
// JoinError if it would have to host an elastic job, one with TLS files, or several ranks without
// an `exchange`. If rank 0 cannot listen, every rank gets Unavailable.
//
// When rank 0 closes the job, the coordinator serves the other ranks until they have left too.
absl::StatusOr<Job> ConnectOrHost(JobOptions options, const Exchange& exchange = nullptr);

// Gives the other ranks 5 s to leave the coordinators of closed jobs, and stops those. `exit` calls
// it, so it is only for a process that ends in another way.
void FinishHosting();

}  // namespace gradcoord
