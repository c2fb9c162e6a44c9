#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "gradcoord/server/coordinator.h"
#include "store.h"

namespace gradcoord::sim {

// One coordinator process's dealings with the store: it waits for the lease, renews it, and writes.
class StoreClient {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // Wraps an event, so that it runs late if the process is frozen, and never if it has ended.
    virtual std::function<void(std::function<void()>)> Runner() = 0;
    virtual Time lease_clock() const = 0;

    virtual void Lead(uint64_t term) = 0;
    // With nothing if the store failed.
    virtual void OnTaken(const std::string& job, const std::optional<Store::Entry>& entry) = 0;
    virtual void OnAllTaken() = 0;
    virtual void StandDown() = 0;
    virtual void OnStored(const std::string& job, const std::optional<Error>& failure) = 0;
  };

  StoreClient(int host, int boot, Owner& owner, Store& store, Schedule& schedule)
      : host_(host), boot_(boot), owner_(owner), store_(store), schedule_(schedule) {}

  void Tick();
  void Write(const server::Output::Write& write);
  void Take(const std::string& job);  // Ahead of the rest.
  void GiveUp();                      // As a process that is told to stop does.

  bool has_lease() const { return term_ != 0 && owner_.lease_clock() < trusted_until_; }
  bool has_all() const { return has_all_; }  // Of the jobs, in its takeover.
  int leader() const { return seen_.holder == host_ ? -1 : seen_.holder; }  // As last read.

 private:
  // `done` is dropped if the term ends first.
  template <typename Result>
  void Call(const std::function<Result()>& operation,
            const std::function<void(const std::optional<Result>&)>& done);

  void Watch();
  void Claim();
  void Renew();
  void TakeNext();
  void Swap(const server::Output::Write& write);
  void Depose();

  int host_;
  int boot_;
  Owner& owner_;
  Store& store_;
  Schedule& schedule_;

  uint64_t term_ = 0;  // While it believes that it leads.
  Time trusted_until_{};
  bool busy_ = false;  // With the lease.
  Time next_call_{};
  Store::Lease seen_;
  Time seen_since_{};
  std::map<std::string, uint64_t> versions_;
  std::set<std::string> writing_;

  // Of its takeover.
  std::optional<std::set<std::string>> untaken_;  // Absent until the jobs are listed.
  std::set<std::string> taking_;
  bool listing_ = false;
  bool has_all_ = false;
  Time next_take_{};
};

}  // namespace gradcoord::sim
