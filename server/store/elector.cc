#include "gradcoord/server/elector.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <random>
#include <utility>

namespace gradcoord::server {
namespace {

constexpr int kRenewalsPerDuration = 5;
constexpr int kPollsPerDuration = 20;
constexpr Time kLongestPoll = std::chrono::milliseconds(250);

uint64_t RandomId() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

}  // namespace

Time LeaseClock() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + Time(now.tv_nsec / 1000);
}

Elector::Elector(Store& store, std::string address, Time duration, std::function<Time()> clock)
    : store_(store),
      holder_(address + "/" + std::to_string(RandomId())),
      address_(std::move(address)),
      duration_(duration),
      clock_(std::move(clock)) {}

Time Elector::Step() {
  absl::Status status = Advance();
  // Another has written, and the next read says who.
  if (absl::IsAborted(status)) status = Advance();
  const std::lock_guard lock(mutex_);
  standing_.known = true;
  standing_.failure = absl::IsAborted(status) ? absl::OkStatus() : status;
  return standing_.leading && fresh_ ? duration_ / kRenewalsPerDuration : poll_interval();
}

absl::Status Elector::Advance() {
  if (const Standing now = standing(); now.leading && fresh_) return Claim(now.term);

  fresh_ = false;
  absl::StatusOr<Lease> read = store_.ReadLease();
  if (!read.ok()) return read.status();
  if (read->version != lease_.version) seen_since_ = clock_();
  if (read->version.empty()) {
    lease_.version.clear();  // Deleting a lease does not stop its holder, who writes it again.
  } else {
    lease_ = *std::move(read);
  }
  if (const Standing now = standing(); now.leading && lease_.holder == holder_) {
    return Claim(now.term);
  }
  const bool vacant = IsVacant();
  Follow(vacant ? "" : lease_.address);
  if (resigned_ || !vacant) return absl::OkStatus();
  std::unique_lock lock(mutex_);
  const uint64_t term = std::max(lease_.term, record_term_) + 1;
  lock.unlock();
  return Claim(term);
}

bool Elector::IsVacant() {
  // Its own, from a term that has ended or from a write that seemed to fail.
  if (lease_.holder.empty() || lease_.holder == holder_) return true;
  const Time unchanged = clock_() - seen_since_;
  if (unchanged >= lease_.duration || store_.HolderIsGone(lease_)) return true;
  // A newcomer has not watched for long, but may have other evidence: the lease's age, or that it
  // has the holder's address itself. A wrong clock or flag could fake either, so the holder must
  // also have missed two renewals.
  const bool seems_over = lease_.age >= lease_.duration || lease_.address == address_;
  return seems_over && unchanged >= 2 * lease_.duration / kRenewalsPerDuration;
}

void Elector::Follow(const std::string& leader) {
  const std::lock_guard lock(mutex_);
  standing_.store = lease_.store;
  standing_.term = lease_.term;
  standing_.leading = false;
  standing_.leader = leader;
}

absl::Status Elector::Claim(uint64_t term) {
  Lease lease = {lease_.store == 0 ? RandomId() : lease_.store,
                 term,
                 holder_,
                 address_,
                 duration_,
                 lease_.version};
  const Time began = clock_();
  const absl::StatusOr<StoreVersion> version = store_.SwapLease(lease);
  fresh_ = version.ok();
  if (!fresh_) return version.status();
  lease.version = *version;
  lease_ = std::move(lease);

  const std::lock_guard lock(mutex_);
  standing_.store = lease_.store;
  standing_.term = term;
  standing_.leading = term >= record_term_;
  standing_.leader.clear();
  trusted_until_ = began + duration_ - duration_ / kRenewalsPerDuration;
  return absl::OkStatus();
}

void Elector::Resign() {
  resigned_ = true;
  Follow("");
  if (!std::exchange(fresh_, false)) {
    absl::StatusOr<Lease> read = store_.ReadLease();
    if (!read.ok()) return;
    lease_ = *std::move(read);
  }
  if (lease_.holder != holder_) return;
  // If this fails, the lease runs out instead.
  store_.SwapLease({lease_.store, lease_.term, "", "", duration_, lease_.version}).IgnoreError();
}

void Elector::Outranked(uint64_t term) {
  const std::lock_guard lock(mutex_);
  record_term_ = std::max(record_term_, term);
  if (term > standing_.term) standing_.leading = false;
}

bool Elector::Holds(uint64_t term) const {
  const std::lock_guard lock(mutex_);
  return standing_.leading && standing_.term == term && clock_() < trusted_until_;
}

Elector::Standing Elector::standing() const {
  const std::lock_guard lock(mutex_);
  return standing_;
}

Time Elector::poll_interval() const {
  return std::min(duration_ / kPollsPerDuration, kLongestPoll);
}

}  // namespace gradcoord::server
