#include "run/spawn.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <utility>
#include <vector>

#include "gradcoord/client/options.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/kernels/threads.h"

namespace gradcoord::cli {
namespace {

// Any value that is there already is an outer launcher's, and describes another job.
void SetEnvironment(const RunOptions& options, const std::string& address, int master_port,
                    int rank) {
  const std::string own = std::to_string(rank);
  const std::string size = std::to_string(options.workers);
  const std::pair<const char*, std::string> variables[] = {
      {"GRADCOORD_ADDRESS", address},
      {"GRADCOORD_JOB", options.job},
      {"GRADCOORD_RANK", own},
      {"GRADCOORD_WORLD_SIZE", size},
      {"GRADCOORD_NO_RESTART", "1"},
      // What torchrun gives the workers of one node.
      {"RANK", own},
      {"LOCAL_RANK", own},
      {"ROLE_RANK", own},
      {"GROUP_RANK", "0"},
      {"WORLD_SIZE", size},
      {"LOCAL_WORLD_SIZE", size},
      {"ROLE_WORLD_SIZE", size},
      {"GROUP_WORLD_SIZE", "1"},
      {"ROLE_NAME", "default"},
      {"MASTER_ADDR", "127.0.0.1"},
      {"MASTER_PORT", std::to_string(master_port)},
      {"TORCHELASTIC_RUN_ID", options.job},
      {"TORCHELASTIC_RESTART_COUNT", "0"},
      {"TORCHELASTIC_MAX_RESTARTS", "0"},
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},  // So rank 0 hosts torch's store.
  };
  for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
  // This coordinator is plain, so any credentials are for some other.
  for (const char* name :
       {"GRADCOORD_TOKEN_FILE", "GRADCOORD_TLS_CA", "GRADCOORD_TLS_CERT", "GRADCOORD_TLS_KEY",
        "GRADCOORD_TLS_SERVER_NAME", "TORCHELASTIC_ERROR_FILE"}) {
    unsetenv(name);
  }
  // OpenBLAS follows OMP_NUM_THREADS unless it has its own variable, which would overrule the user.
  if (!Variable("OMP_NUM_THREADS").empty()) return;
  const std::string share = std::to_string(kernels::ThreadShare(options.workers, options.workers));
  setenv("OMP_NUM_THREADS", share.c_str(), 1);
  if (Variable("OPENBLAS_NUM_THREADS").empty()) setenv("OPENBLAS_NUM_THREADS", share.c_str(), 1);
}

// Returns only on failure, with the errno.
int BecomeWorker(std::vector<std::string> command, const std::string& program, int rank,
                 pid_t parent) {
  // In a session of its own, with no controlling terminal, job control cannot stop it by surprise.
  if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return errno;
  if (getppid() != parent) return ESRCH;
  if (rank != 0) {
    const Descriptor nothing(open("/dev/null", O_RDONLY));
    if (dup2(nothing.get(), STDIN_FILENO) < 0) return errno;
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  std::vector<char*> argv(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  execv(program.c_str(), argv.data());
  return errno;
}

}  // namespace

WorkerStatus SpawnWorker(const RunOptions& options, const std::string& program,
                         const std::string& address, int master_port, int rank) {
  // A successful exec closes this pipe; a failed one writes its errno.
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {.rank = rank, .status = errno};
  const Descriptor reader(ends[0]);
  Descriptor writer(ends[1]);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return {.rank = rank, .status = errno};
  if (pid == 0) {
    SetEnvironment(options, address, master_port, rank);
    const int error = BecomeWorker(options.command, program, rank, parent);
    [[maybe_unused]] const ssize_t sent = write(writer.get(), &error, sizeof(error));
    _exit(EXIT_FAILURE);
  }
  writer.Close();
  int error = 0;
  [[maybe_unused]] const ssize_t got = read(reader.get(), &error, sizeof(error));
  return {rank, pid, error};
}

}  // namespace gradcoord::cli
