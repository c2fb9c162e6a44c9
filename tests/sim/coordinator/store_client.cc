#include "store_client.h"

#include <utility>

namespace gradcoord::sim {
namespace {

using std::chrono::milliseconds;

constexpr Time kLease = milliseconds(5000);
constexpr Time kTrusted = milliseconds(4000);
constexpr Time kRenewal = milliseconds(1000);
constexpr Time kWatch = milliseconds(250);

}  // namespace

template <typename Result>
void StoreClient::Call(const std::function<Result()>& operation,
                       const std::function<void(const std::optional<Result>&)>& done) {
  store_.Call<Result>(host_, operation,
                      [=, this, term = term_, run = owner_.Runner()](const auto& result) {
                        run([=, this] {
                          if (term == term_) done(result);
                        });
                      });
}

void StoreClient::Tick() {
  TakeNext();
  if (busy_ || schedule_.now() < next_call_) return;
  busy_ = true;
  next_call_ = schedule_.now() + (term_ == 0 ? kWatch : kRenewal);
  term_ == 0 ? Watch() : Renew();
}

void StoreClient::Write(const server::Output::Write& write) {
  if (!has_lease()) schedule_.Violate("a coordinator without its lease stores " + write.job);
  if (!has_all_ && !versions_.contains(write.job)) {
    schedule_.Violate("a coordinator stores " + write.job + " before it has taken it over");
  }
  if (!writing_.insert(write.job).second) schedule_.Violate("two writes at once of " + write.job);
  Swap(write);
}

void StoreClient::GiveUp() {
  Store::Lease lease = store_.lease();
  if (term_ == 0 || lease.term != term_) return;
  lease.holder = -1;
  store_.SwapLease(lease);
}

void StoreClient::Watch() {
  Call<Store::Lease>([&store = store_] { return store.lease(); },
                     [this](const std::optional<Store::Lease>& lease) {
                       busy_ = false;
                       if (!lease) return;
                       const Time now = owner_.lease_clock();
                       if (lease->version != seen_.version) seen_since_ = now;
                       seen_ = *lease;
                       const bool own = seen_.holder == host_ && seen_.boot == boot_;
                       const bool free = seen_.holder < 0 || seen_.holder_is_gone;
                       if (own || free || now - seen_since_ >= kLease) Claim();
                     });
}

void StoreClient::Claim() {
  busy_ = true;
  const Store::Lease claim{seen_.term + 1, host_, boot_, false, seen_.version};
  Call<bool>([&store = store_, claim] { return store.SwapLease(claim); },
             [this, claim, asked = owner_.lease_clock()](const std::optional<bool>& won) {
               busy_ = false;
               if (won != true) return;
               term_ = claim.term;
               seen_.holder = host_;
               trusted_until_ = asked + kTrusted;
               owner_.Lead(term_);
             });
}

void StoreClient::Renew() {
  Call<bool>(
      [&store = store_, term = term_] {
        return store.lease().term == term && store.SwapLease(store.lease());
      },
      [this, asked = owner_.lease_clock()](const std::optional<bool>& kept) {
        busy_ = false;
        if (kept == true) trusted_until_ = asked + kTrusted;
        if (kept == false) Depose();
      });
}

// Jobs that nobody asks for may wait long, as if behind many others.
void StoreClient::TakeNext() {
  if (term_ == 0 || has_all_ || listing_ || !taking_.empty() || schedule_.now() < next_take_)
    return;
  if (schedule_.OneIn(4)) next_take_ = schedule_.now() + schedule_.Millis(0, 5000);
  if (!untaken_) {
    listing_ = true;
    return Call<std::vector<std::string>>(
        [&store = store_] { return store.List(); },
        [this](const std::optional<std::vector<std::string>>& names) {
          listing_ = false;
          if (names) untaken_.emplace(names->begin(), names->end());
        });
  }
  std::erase_if(*untaken_, [&](const std::string& job) { return versions_.contains(job); });
  if (!untaken_->empty()) return Take(*untaken_->begin());
  has_all_ = true;
  owner_.OnAllTaken();
}

void StoreClient::Take(const std::string& job) {
  if (has_all_ || versions_.contains(job) || !taking_.insert(job).second) return;
  Call<Store::Entry>([&store = store_, job, term = term_] { return store.Fence(job, term); },
                     [this, job](const std::optional<Store::Entry>& entry) {
                       taking_.erase(job);
                       if (entry && entry->term > term_) return Depose();
                       if (entry) versions_[job] = entry->version;
                       owner_.OnTaken(job, entry);
                     });
}

void StoreClient::Swap(const server::Output::Write& write) {
  Call<Store::Swapped>(
      [&store = store_, write, term = term_, version = versions_[write.job]] {
        return store.SwapJob(write.job, write.record, term, version);
      },
      [this, write](const std::optional<Store::Swapped>& swapped) {
        if (swapped && swapped->term > term_) {
          schedule_.Count("store: a deposed leader's write was refused");
          return Depose();
        }
        if (swapped) versions_[write.job] = swapped->version;
        if (swapped && !swapped->done) return Swap(write);
        writing_.erase(write.job);
        if (swapped) return owner_.OnStored(write.job, std::nullopt);
        schedule_.Count("store: failed write");
        owner_.OnStored(write.job, Error{ErrorKind::kUnavailable, "the store is out of reach"});
      });
}

void StoreClient::Depose() {
  term_ = 0;
  busy_ = false;
  next_call_ = {};
  versions_.clear();
  writing_.clear();
  untaken_.reset();
  taking_.clear();
  listing_ = has_all_ = false;
  owner_.StandDown();
}

}  // namespace gradcoord::sim
