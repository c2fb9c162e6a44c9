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
  if (busy_ || schedule_.now() < next_call_) return;
  busy_ = true;
  next_call_ = schedule_.now() + (term_ == 0 ? kWatch : kRenewal);
  term_ == 0 ? Watch() : Renew();
}

void StoreClient::Write(const server::Output::Write& write) {
  if (!has_lease()) schedule_.Violate("a coordinator without its lease stores " + write.job);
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
               Load();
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

void StoreClient::Load() {
  Call<Store::Jobs>([&store = store_, term = term_] { return store.Fence(term); },
                    [this](const std::optional<Store::Jobs>& jobs) {
                      if (!jobs) return Load();
                      for (const auto& [name, entry] : *jobs) {
                        if (entry.term > term_) return Depose();
                        versions_[name] = entry.version;
                      }
                      owner_.Lead(term_, *jobs);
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
  owner_.StandDown();
}

}  // namespace gradcoord::sim
