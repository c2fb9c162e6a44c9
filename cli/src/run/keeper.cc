#include "run/keeper.h"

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

struct Order {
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

// What the keeper's own process does.
class KeeperLoop {
 public:
  explicit KeeperLoop(int socket) : socket_(socket) {}
  ~KeeperLoop() { tree_.Kill(); }

  void Run(const RunOptions& options, const std::string& program, int master_port) {
    const auto exits = SignalReader::Open(std::array{SIGCHLD});
    if (!exits.ok() || !StartWorkers(options, program, master_port)) return;
    while (true) {
      std::array<pollfd, 2> inputs = {{{socket_, POLLIN, 0}, {exits->fd(), POLLIN, 0}}};
      if (TEMP_FAILURE_RETRY(poll(inputs.data(), inputs.size(), -1)) < 0) return;
      if (inputs[1].revents != 0 && !Reap(static_cast<pid_t>(exits->Read().ssi_pid))) return;
      if (inputs[0].revents != 0 && !Obey()) return;
    }
  }

 private:
  bool Report(const Keeper::Event& event) const { return Send(socket_, &event, sizeof(event)); }

  bool StartWorkers(const RunOptions& options, const std::string& program, int master_port) {
    std::string address(kAddressBytes, '\0');
    address.resize(Receive(socket_, address.data(), address.size()));
    if (address.empty()) return false;
    for (int rank = 0; rank < options.workers; ++rank) {
      const Spawned worker = SpawnWorker(options, program, address, master_port, rank);
      if (worker.error != 0) {
        Report({.kind = Keeper::Event::kNotStarted, .rank = rank, .value = worker.error});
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
      Report({.kind = Keeper::Event::kEnded, .rank = worker.mapped(), .pid = pid, .value = status});
    }
    return pid;
  }

  // Returns false if the launcher has gone.
  bool Obey() const {
    Order order;
    if (Receive(socket_, &order, sizeof(order)) == 0) return false;
    if (order.target == Order::kAll) {
      tree_.Signal(order.signal);
    } else {
      for (const auto& [pid, rank] : ranks_) kill(pid, order.signal);
    }
    return true;
  }

  const int socket_;
  const ProcessTree tree_;
  std::map<pid_t, int> ranks_;  // Workers that have not been reaped.
};

// Nothing aimed at the launcher, by its group, its terminal or its name, may end the keeper too.
void StandApart() {
  setsid();
  prctl(PR_SET_NAME, "keeper");
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Fork(const RunOptions& options,
                                                     const std::string& program, int master_port) {
  const auto failure = [] {
    return absl::InternalError("cannot start workers: " + SystemError(errno));
  };
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return failure();
  Descriptor launcher_end(ends[0]);
  const Descriptor keeper_end(ends[1]);
  ProcessTree tree;

  const pid_t pid = fork();
  if (pid < 0) return failure();
  if (pid == 0) {
    launcher_end.Close();
    StandApart();
    KeeperLoop(keeper_end.get()).Run(options, program, master_port);
    _exit(0);
  }
  return std::unique_ptr<Keeper>(new Keeper(std::move(tree), pid, std::move(launcher_end)));
}

Keeper::~Keeper() {
  kill(pid_, SIGCONT);
  socket_.Close();
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  if (status != 0) tree_.Kill();
}

void Keeper::StartWorkers(const std::string& address) {
  Send(socket_.get(), address.data(), address.size());
}

void Keeper::SignalWorkers(int number) {
  const Order order{Order::kWorkers, number};
  Send(socket_.get(), &order, sizeof(order));
}

void Keeper::SignalAll(int number) {
  const Order order{Order::kAll, number};
  Send(socket_.get(), &order, sizeof(order));
}

std::optional<Keeper::Event> Keeper::Read() {
  Event event;
  if (Receive(socket_.get(), &event, sizeof(event)) == 0) return std::nullopt;
  return event;
}

}  // namespace gradcoord::cli
