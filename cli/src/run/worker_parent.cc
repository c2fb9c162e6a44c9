#include "run/worker_parent.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <map>

#include "messages.h"
#include "run/spawn.h"
#include "signals.h"

namespace gradcoord::cli {
namespace {

constexpr size_t kAddressBytes = 1024;

struct SignalRequest {
  enum Target { kWorkers, kAll } target = kAll;
  int signal = 0;
};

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

// What the parent's own process does.
class ParentLoop {
 public:
  explicit ParentLoop(int socket) : socket_(socket) {}
  ~ParentLoop() { tree_.Kill(); }

  void Run(const RunOptions& options, const std::string& program, int master_port) {
    const auto exits = SignalReader::Open(std::array{SIGCHLD});
    if (!exits.ok() || !StartWorkers(options, program, master_port)) return;
    while (true) {
      std::array<pollfd, 2> inputs = {{{socket_, POLLIN, 0}, {exits->fd(), POLLIN, 0}}};
      if (TEMP_FAILURE_RETRY(poll(inputs.data(), inputs.size(), -1)) < 0) return;
      if (inputs[1].revents != 0 && !Reap(static_cast<pid_t>(exits->Read().ssi_pid))) return;
      if (inputs[0].revents != 0 && !ServeRequest()) return;
    }
  }

 private:
  bool Report(const WorkerParent::Event& event) const {
    return Send(socket_, &event, sizeof(event));
  }

  bool StartWorkers(const RunOptions& options, const std::string& program, int master_port) {
    std::string address(kAddressBytes, '\0');
    address.resize(Receive(socket_, address.data(), address.size()));
    if (address.empty()) return false;
    for (int rank = 0; rank < options.workers; ++rank) {
      const Spawned worker = SpawnWorker(options, program, address, master_port, rank);
      if (worker.error != 0) {
        Report({.kind = WorkerParent::Event::kNotStarted, .rank = rank, .value = worker.error});
        return false;
      }
      ranks_[worker.pid] = rank;
    }
    return true;
  }

  // Returns whether any child is left. Exits that pile up share one SIGCHLD, which names the
  // earliest; waitpid alone would give them in the order that they started.
  bool Reap(pid_t earliest) {
    if (ranks_.contains(earliest)) ReapOne(earliest);
    pid_t reaped = 0;
    do {
      reaped = ReapOne(-1);
    } while (reaped > 0);
    return reaped == 0;
  }

  pid_t ReapOne(pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (const auto worker = ranks_.extract(pid)) {
      Report({.kind = WorkerParent::Event::kEnded,
              .rank = worker.mapped(),
              .pid = pid,
              .value = status});
    }
    return pid;
  }

  // Returns false if the launcher has gone.
  bool ServeRequest() const {
    SignalRequest request;
    if (Receive(socket_, &request, sizeof(request)) == 0) return false;
    if (request.target == SignalRequest::kAll) {
      tree_.Signal(request.signal);
    } else {
      for (const auto& [pid, rank] : ranks_) kill(pid, request.signal);
    }
    return true;
  }

  const int socket_;
  const ProcessTree tree_;
  std::map<pid_t, int> ranks_;  // Workers that have not been reaped.
};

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
    return absl::InternalError("cannot start workers: " + SystemError(errno));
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
    ParentLoop(parent_end.get()).Run(options, program, master_port);
    _exit(0);
  }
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

void WorkerParent::SignalWorkers(int number) {
  const SignalRequest request{SignalRequest::kWorkers, number};
  Send(socket_.get(), &request, sizeof(request));
}

void WorkerParent::SignalAll(int number) {
  const SignalRequest request{SignalRequest::kAll, number};
  Send(socket_.get(), &request, sizeof(request));
}

std::optional<WorkerParent::Event> WorkerParent::Read() {
  Event event;
  if (Receive(socket_.get(), &event, sizeof(event)) == 0) return std::nullopt;
  return event;
}

}  // namespace gradcoord::cli
