#include "run/worker_parent.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <map>

#include "gradcoord/core/files.h"
#include "run/spawn.h"
#include "signals.h"

namespace gradcoord::cli {
namespace {

constexpr size_t kAddressBytes = 1024;

bool Send(int socket, const void* data, size_t size) {
  return TEMP_FAILURE_RETRY(send(socket, data, size, MSG_NOSIGNAL)) > 0;
}

// Returns the message's size, or 0 if the other end has closed.
size_t Receive(int socket, void* data, size_t size) {
  ssize_t received = 0;
  // A peer that left a message unread is reported once, ahead of what it had sent.
  do {
    received = recv(socket, data, size, 0);
  } while (received < 0 && (errno == EINTR || errno == ECONNRESET));
  return received > 0 ? received : 0;
}

// The parent's own work. It returns when the launcher has gone, or when no child is left.
void StartAndReap(int socket, const RunOptions& options, const std::string& program,
                  int master_port) {
  const auto exits = OpenSignals(std::array{SIGCHLD});
  std::string address(kAddressBytes, '\0');
  address.resize(Receive(socket, address.data(), address.size()));
  if (!exits.ok() || address.empty()) return;
  std::map<pid_t, int> ranks;  // Of workers that have not been reaped.
  for (int rank = 0; rank < options.workers; ++rank) {
    const WorkerStatus start = SpawnWorker(options, program, address, master_port, rank);
    if (!Send(socket, &start, sizeof start) || start.status != 0) return;
    ranks[start.pid] = rank;
  }

  const auto reap = [&](pid_t which) {
    WorkerStatus end;
    end.pid = waitpid(which, &end.status, WNOHANG);
    if (const auto worker = ranks.extract(end.pid)) {
      end.rank = worker.mapped();
      Send(socket, &end, sizeof end);
    }
    return end.pid;
  };
  // The launcher sends nothing more, so the socket is readable only once it is closed.
  std::array<pollfd, 2> inputs = {{{socket, POLLIN, 0}, {exits->get(), POLLIN, 0}}};
  while (TEMP_FAILURE_RETRY(poll(inputs.data(), inputs.size(), -1)) > 0 && inputs[0].revents == 0) {
    // Exits that pile up share one SIGCHLD, which names the earliest; waitpid alone would give them
    // in the order that they started.
    reap(static_cast<pid_t>(ReadSignal(*exits).ssi_pid));
    while (const pid_t reaped = reap(-1)) {
      if (reaped < 0) return;
    }
  }
}

// Nothing aimed at the launcher, by its group, its terminal or its name, may end the parent too.
void DetachFromLauncher() {
  setsid();
  prctl(PR_SET_NAME, "keeper");
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerParent>> WorkerParent::Fork(const RunOptions& options,
                                                                 const std::string& program,
                                                                 int master_port) {
  const auto failure = [] {
    return absl::InternalError("cannot start workers: " + LastError().message());
  };
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return failure();
  Descriptor launcher_end(ends[0]);
  const Descriptor parent_end(ends[1]);
  ProcessTree tree;

  const pid_t pid = fork();
  if (pid < 0) return failure();
  if (pid == 0) {
    launcher_end.Close();
    DetachFromLauncher();
    const ProcessTree below;
    StartAndReap(parent_end.get(), options, program, master_port);
    below.Kill();
    _exit(0);
  }
  tree.Spare(pid);  // If it were stopped with the workers, it could not outlive the launcher.
  return std::unique_ptr<WorkerParent>(
      new WorkerParent(std::move(tree), pid, std::move(launcher_end)));
}

WorkerParent::~WorkerParent() {
  kill(pid_, SIGCONT);
  socket_.Close();
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  if (status != 0) tree_.Kill();
}

void WorkerParent::StartWorkers(const std::string& address) {
  Send(socket_.get(), address.data(), address.size());
}

std::optional<WorkerStatus> WorkerParent::Read() {
  WorkerStatus report;
  if (Receive(socket_.get(), &report, sizeof report) == 0) return std::nullopt;
  return report;
}

}  // namespace gradcoord::cli
