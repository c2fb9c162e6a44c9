#include "site.h"

#include <algorithm>
#include <array>
#include <utility>

namespace gradcoord::sim {
namespace {

using Reply = v1::CoordinatorMessage;

// A run's faults come mostly just after one kind of message, or after a write for the first.
constexpr std::array kOmens = {Reply::BODY_NOT_SET, Reply::kJoined,  Reply::kResult,
                               Reply::kResult,      Reply::kResult,  Reply::kAlarm,
                               Reply::kAlarm,       Reply::kInquiry, Reply::kReceipt,
                               Reply::kGoodbye,     Reply::kKeyReply};

bool FailsARound(const server::Output& output) {
  return std::any_of(output.events.begin(), output.events.end(), [](const server::Event& event) {
    return event.kind == server::Event::Kind::kRefusal && event.error->kind <= ErrorKind::kReplica;
  });
}

Host::Filter Half(uint64_t salt, uint64_t which) {
  return [=](const Endpoint& worker) {
    return Mix(worker.identity().incarnation() + salt) % 2 == which;
  };
}

}  // namespace

Climate MakeClimate(Schedule& schedule) {
  if (schedule.OneIn(4)) return {.faults = schedule.OneIn(4) ? schedule.Between(1, 2) : 0};
  Climate climate{.stored = true,
                  .hosts = schedule.Between(1, 2),
                  .file_lock = schedule.OneIn(2),
                  .faults = schedule.OneIn(10) ? 0 : schedule.Between(1, 3)};
  climate.partitions = climate.faults > 0 && schedule.OneIn(2);
  climate.harsh = climate.partitions && climate.hosts == 2 && schedule.OneIn(2);
  return climate;
}

Site::Site(const server::Config& config, const Climate& climate, Schedule& schedule)
    : config_(config),
      climate_(climate),
      schedule_(schedule),
      network_(schedule),
      store_(climate.faults > 0, schedule),
      rosters_(climate.stored ? &store_ : nullptr, schedule),
      faults_left_(climate.faults),
      omen_(kOmens[schedule.Bits() % kOmens.size()]) {
  const Host::World world{config,
                          schedule,
                          network_,
                          rosters_,
                          climate.stored ? &store_ : nullptr,
                          [this](Host& host, const auto& output) { OnOutput(host, output); }};
  for (int index = 0; index < climate.hosts; ++index) {
    Host& host = hosts_.emplace_back(index, world);
    if (!schedule.OneIn(10)) {
      host.Boot();
      continue;
    }
    schedule.Count("coordinator: started after the workers");
    Restart(host, schedule.Millis(500, 3000));
  }
}

std::string Site::Addresses() {
  if (hosts_.size() == 1) return Host::AddressOf(0);
  const int first = schedule_.Between(0, 1);
  return Host::AddressOf(first) + "," + Host::AddressOf(1 - first);
}

Listener& Site::Find(const std::string& address) {
  return hosts_[address == Host::AddressOf(0) ? 0 : 1];
}

void Site::Tick() {
  for (Host& host : hosts_) host.Tick();
}

v1::StatusReply Site::Status(const std::string& job) const {
  for (const Host& host : hosts_) {
    if (host.term() != 0 && !IsOver(host.term())) return host.Status(job);
  }
  return {};
}

void Site::Drain(const v1::DrainRequest& request, const Host::DrainListener& listener) {
  const size_t first = schedule_.Bits() % hosts_.size();
  hosts_[hosts_[first].term() != 0 ? first : hosts_.size() - 1 - first].Drain(request, listener);
}

void Site::RestartAll() {
  for (Host& host : hosts_) {
    host.Stop();
    host.Boot();
  }
}

void Site::Skip(Time duration) {
  store_.Skip(duration);
  for (Host& host : hosts_) host.Skip(duration);
}

bool Site::IsOver(uint64_t term) const {
  return term < store_.lease().term || std::none_of(hosts_.begin(), hosts_.end(), [&](auto& host) {
           return host.term() == term;
         });
}

std::string Site::Leftovers(size_t post_mortems) const {
  bool led = false;
  for (const Host& host : hosts_) {
    if (host.term() == 0) continue;
    led = led || !IsOver(host.term());
    if (host.taking_over()) return "a takeover does not end";
    const v1::StatusReply status = host.Status();
    if (!status.jobs().empty()) return "the coordinator keeps a job whose workers have ended";
    if (std::cmp_greater(status.ended_size(), post_mortems))
      return "too many post-mortems are kept";
    if (host.coordinator()->bytes_held() != 0) return "the coordinator still holds bytes";
  }
  if (!led) return "no coordinator leads";
  return store_.HasOnlyPostMortems(post_mortems) ? "" : "the store keeps too much of ended jobs";
}

void Site::OnOutput(Host& host, const server::Output& output) {
  if (output.sends.empty() && output.writes.empty()) return;
  const Reply::BodyCase last =
      output.writes.empty() ? output.sends.back().message->body_case() : Reply::BODY_NOT_SET;
  if (last == Reply::kResult && IsOver(host.term())) {
    schedule_.Count("outcome: a deposed leader ended a round");
  }
  if (faults_left_ == 0 || ailing_.contains(host.index())) return;
  // A worker that a deposed leader answers and then deserts can be too late for the next.
  if (!climate_.harsh && IsOver(host.term())) return;
  int odds = last == Reply::kPulse ? 400 : 80;
  if (last == Reply::kRecall) odds = 12;
  if (last == omen_) odds = last == Reply::kResult ? 12 : 3;
  if (FailsARound(output)) odds = 2;
  if (!schedule_.OneIn(odds)) return;
  if (last == Reply::kRecall) schedule_.Count("coordinator: struck during a takeover");
  --faults_left_;
  ailing_.insert(host.index());
  schedule_.After(schedule_.OneIn(3) ? schedule_.Millis(0, 30) : Time{}, [&] { Strike(host); });
}

void Site::Strike(Host& host) {
  const Time outage = schedule_.Millis(100, 12000);
  const uint64_t salt = schedule_.Bits();
  Time lasts = outage;
  int fault = schedule_.Between(0, climate_.partitions && (climate_.harsh || !partitioned_) ? 9
                                   : climate_.stored                                        ? 7
                                                                                            : 3);
  if (climate_.harsh && schedule_.OneIn(2)) fault = 10;
  switch (fault) {
    case 3:
      schedule_.Count("coordinator: machine lost");
      host.Crash(true);
      Restart(host, outage);
      break;
    case 4:
      schedule_.Count("coordinator: stopped");
      host.Stop();
      lasts = Restart(host, schedule_.Millis(0, 3000));
      break;
    case 5:
      schedule_.Count("coordinator: frozen");
      host.Freeze(outage, climate_.harsh);
      break;
    case 6:
      schedule_.Count("store: outage");
      for (const Host& each : hosts_) store_.CutOff(each.index(), schedule_.now() + outage);
      break;
    case 7:
      schedule_.Count("coordinator: cut off from the store");
      lasts = Partition(host, 2 * outage, nullptr);
      break;
    case 8:
      schedule_.Count("coordinator: cut off from everything");
      Partition(host, outage, [](const Endpoint&) { return true; });
      break;
    case 9:
      schedule_.Count("coordinator: cut off from the store and some workers");
      lasts = Partition(host, climate_.hosts == 1 ? outage : 2 * outage, Half(salt, 0));
      break;
    case 10: {
      schedule_.Count("coordinator: workers split between two leaders");
      lasts = Partition(host, schedule_.Millis(8000, 30000), Half(salt, 0));
      Host& other = hosts_[1 - host.index()];
      other.Hide(Half(salt, 1));
      schedule_.After(lasts, [&other] { other.Hide(nullptr); });
      break;
    }
    default:
      schedule_.Count(climate_.stored ? "coordinator: killed"
                                      : "coordinator: killed with no store");
      host.Crash(false);
      if (climate_.file_lock) store_.ShowDeath(host.index());
      lasts = Restart(host, schedule_.Millis(0, 3000));
  }
  schedule_.After(lasts, [this, &host] { ailing_.erase(host.index()); });
}

Time Site::Restart(Host& host, Time delay) {
  schedule_.After(delay, [&host] { host.Boot(); });
  return delay;
}

// Cuts the host off from the store, and from some workers.
Time Site::Partition(Host& host, Time duration, Host::Filter workers) {
  store_.CutOff(host.index(), schedule_.now() + duration);
  partitioned_ = partitioned_ || workers != nullptr;
  host.Hide(std::move(workers));
  schedule_.After(duration, [&host] { host.Hide(nullptr); });
  return duration;
}

}  // namespace gradcoord::sim
