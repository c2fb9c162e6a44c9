#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/client/reporter.h"
#include "gradcoord/core/error.h"

// How a worker joins a job. Plain data, which the connection copies.
namespace gradcoord {

// PEM files. With a `ca_file` the connection is encrypted, and the coordinator must show a
// certificate that it signed. They are read again for each new connection.
struct TlsOptions {
  std::string ca_file;
  std::string cert_file;  // These two, for a coordinator that wants a certificate too.
  std::string key_file;
  std::string server_name;  // The name to expect in its certificate, if not the address's host.
  std::string ca_pem;       // The CA's text, in place of `ca_file`.

  bool operator==(const TlsOptions&) const = default;
};

struct JobOptions {
  std::string address;  // The coordinator's HOST:PORT, or several with commas between them.
  std::string job;      // If it is empty, see JobName.
  int rank = 0;
  int world_size = 1;

  // The longest wait for an epoch to form, or for a coordinator that has gone away.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);

  // Told of a failure while this rank may be busy elsewhere, so that it can abort its tensor
  // engine. The rank's next call on the failed group returns the same error.
  //
  // Callbacks run on the connection's thread, or on one that is in a call. They must return
  // promptly, and must not throw or call the job.
  std::function<void(const Error&)> on_failure;

  // Told whom this rank waits for, when it has waited for a long time.
  std::function<void(const StallWarning&)> on_warning;

  // For a coordinator that wants one. White space around it is ignored.
  std::string token;

  // Asked about 40 times a second, on the thread of a call that waits, and under no lock. If it
  // says yes the call returns Unavailable. If the call had begun, the rank also drops out of its
  // epoch, and may rejoin.
  std::function<bool()> interrupted;

  // The rank whose process holds the coordinator, if one does. Such a coordinator never comes back,
  // so its loss is reported as that rank's death, and without waiting for `timeout`.
  std::optional<int> host_rank;

  // Both set for an elastic job. Each epoch then gives the ranks, and the two above are ignored.
  int min_workers = 0;
  int max_workers = 0;
  // Each epoch's size is a multiple of it, and the other workers are spares. After a death, the
  // blocks of so many consecutive ranks that are still whole become the first ranks, since each may
  // hold a copy of the state. Other survivors keep their place within a block where they can.
  int multiple_of = 1;

  // False if this process has no place to look for a checkpoint. As a latecomer to an elastic job
  // that has finished, it then gets JobFinished at once. See Job::CheckFreshStart.
  bool resumable = true;

  // One run after another may have this name, so a process that starts after one has finished is no
  // latecomer to it. That is always so for a job that is given no name.
  bool name_recurs = false;

  // The program and its arguments, for JobName. Empty for those of this process.
  std::vector<std::string> command;

  // Wait for an epoch for as long as the coordinator answers, as a spare must.
  bool patient = false;

  // Told, in words, what an epoch that is slow to form waits for, and again when that changes.
  std::function<void(const std::string&)> on_waiting;

  TlsOptions tls;

  // Used if `token` is empty. It is read again for each new connection, and its first token
  // counts.
  std::string token_file;

  // Without TLS the token is sent only to a loopback address, unless this is set.
  bool allow_plaintext_token = false;

  // For a program that can look at its own training thread, as Python can. It is asked to, now and
  // then while that thread reports nothing, and answers from any thread with Reporter::Saw. If a
  // stack is wanted and no answer has come for a second, it is asked again and `overdue`.
  std::function<void(Reporter&, bool overdue)> on_look;
};

// JoinError or AuthError if the options, apart from the address, are malformed.
absl::Status CheckOptions(const JobOptions& options);

// Options from GRADCOORD_ADDRESS, _JOB and the variables of docs/guides/access.md, with the rank
// and world size of the launcher: `gradcoord run`, torchrun, Open MPI, MPICH, srun or an Indexed
// Job. With no launcher, rank 0 of 1. The address is left empty if it is not set.
absl::StatusOr<JobOptions> OptionsFromEnvironment();

// Without white space around it, or a byte order mark from a file. Empty if it is not set.
std::string Variable(const char* name);

// As OptionsFromEnvironment, without a launcher's rank and world size.
JobOptions DefaultOptions();

// This process's place among the ranks of its host, if its launcher gives one.
absl::StatusOr<std::optional<int>> LocalRankFromEnvironment();

}  // namespace gradcoord
