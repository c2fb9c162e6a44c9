#include "queue/relay.h"

#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

namespace gradcoord::worker {
namespace {

constexpr std::chrono::milliseconds kLookInterval{25};
constexpr std::chrono::seconds kIdleLife{2};
constexpr std::chrono::seconds kExitPatience{5};

thread_local const QueuedRound* running_round = nullptr;

}  // namespace

const QueuedRound* Relay::Running() { return running_round; }

void Relay::Push(std::shared_ptr<QueuedRound> round) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(stops_at_exit_, true)) StopAtExit();
  rounds_.push_back(std::move(round));
  ++waiting_;
  changed_.notify_all();
  if (std::exchange(has_thread_, true)) return;
  // Its share of the relay is never given back in a forked child, where the destructor could hang.
  std::thread([self = shared_from_this()] { self->Serve(); }).detach();
}

void Relay::Serve() {
  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, kIdleLife, [&] { return !rounds_.empty(); })) {
    QueuedRound& round = *rounds_.front();
    lock.unlock();
    running_round = &round;
    round.Run();
    running_round = nullptr;
    lock.lock();
    rounds_.pop_front();
    --waiting_;
    changed_.notify_all();
  }
  has_thread_ = false;
}

void Relay::Await(const Hook& interrupted, std::shared_ptr<QueuedRound> round) {
  if (waiting_ == 0) return;
  AwaitUntil(std::move(round), [&] {
    if (interrupted && interrupted()) InterruptAll("the wait for its queued step was interrupted");
    return false;
  });
}

void Relay::Stop(std::chrono::milliseconds patience, const std::string& reason,
                 std::shared_ptr<QueuedRound> round) {
  const Clock::time_point limit = Clock::now() + patience;
  if (!AwaitUntil(std::move(round), [&] { return Clock::now() >= limit; })) InterruptAll(reason);
}

bool Relay::AwaitUntil(std::shared_ptr<QueuedRound> round, const Hook& gives_up) {
  if (waiting_ == 0 || running_round != nullptr || getpid() != pid_) return true;
  std::unique_lock lock(mutex_);
  if (rounds_.empty()) return true;
  if (!round) round = rounds_.back();
  while (!changed_.wait_for(lock, kLookInterval, [&] { return round->is_done(); })) {
    const std::shared_ptr<QueuedRound> first = rounds_.front();
    lock.unlock();
    first->CheckDevice();
    if (gives_up()) return false;
    lock.lock();
  }
  return true;
}

void Relay::InterruptAll(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  for (const auto& round : rounds_) round->Interrupt(reason);
}

// CUDA's own exit waits for a stream that is waiting for us, and frees the memory that we poll. It
// was registered before any step could be queued, and so runs after this.
void Relay::StopAtExit() {
  struct Relays {
    const pid_t pid = getpid();
    std::mutex mutex;
    std::vector<std::weak_ptr<Relay>> all;
  };
  static auto* const relays = new Relays;
  static const int registered = std::atexit([] {
    if (getpid() != relays->pid) return;
    std::unique_lock lock(relays->mutex);
    const std::vector<std::weak_ptr<Relay>> all = relays->all;
    lock.unlock();
    for (const std::weak_ptr<Relay>& each : all) {
      const std::shared_ptr<Relay> relay = each.lock();
      if (!relay) continue;
      relay->InterruptAll("its process is exiting");
      // With no look at the device: this thread's CUDA state may be gone.
      std::unique_lock own(relay->mutex_);
      relay->changed_.wait_for(own, kExitPatience, [&] { return relay->rounds_.empty(); });
    }
  });
  static_cast<void>(registered);
  const std::lock_guard lock(relays->mutex);
  std::erase_if(relays->all, [](const std::weak_ptr<Relay>& each) { return each.expired(); });
  relays->all.push_back(weak_from_this());
}

}  // namespace gradcoord::worker
