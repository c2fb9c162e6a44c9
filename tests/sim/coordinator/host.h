#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "network.h"
#include "store_client.h"

namespace gradcoord::sim {

// A machine that runs `gradcoord serve`: a real Coordinator while it leads, and a standby
// otherwise.
class Host final : public Listener, private StoreClient::Owner {
 public:
  // What the hosts of a run share.
  struct World {
    const server::Config& config;
    Schedule& schedule;
    Network& network;
    Rosters& rosters;
    Store* store;  // Or null.
    std::function<void(Host&, const server::Output&)> on_output;
  };

  using Filter = std::function<bool(const Endpoint&)>;
  // Called when a drain has been made, and again if the operator is told that it is stored.
  using DrainListener = std::function<void(const v1::DrainReply&, bool stored)>;

  Host(int index, World world);

  static std::string AddressOf(int index) { return "host" + std::to_string(index) + ":1"; }

  int index() const { return index_; }
  uint64_t term() const { return term_; }  // Zero unless it serves.
  const server::Coordinator* coordinator() const { return coordinator_.get(); }
  bool taking_over() const { return store_client_ && !store_client_->has_all(); }
  v1::StatusReply Status(const std::string& job = "") const;  // Only while it serves.

  void Tick();
  void Skip(Time duration) { clock_offset_ += duration; }
  void Drain(const v1::DrainRequest& request, const DrainListener& listener);

  void Boot();
  // If the machine goes too, nobody is told, and new streams get no answer.
  void Crash(bool machine_too);
  void Stop();
  // If its machine is paused, it cannot tell afterwards that its lease has run out.
  void Freeze(Time duration, bool machine_too);
  // Loses the streams of those workers, and their new ones until Hide(nullptr).
  void Hide(Filter workers);

  void OnOpen(server::StreamId stream) override;
  void OnMessage(server::StreamId stream, const Request& message) override;
  void OnClose(server::StreamId stream) override;

 private:
  std::function<void(std::function<void()>)> Runner() override;
  Time lease_clock() const override { return schedule_.now() - paused_; }
  void Lead(uint64_t term) override;
  void OnTaken(const std::string& job, const std::optional<Store::Entry>& entry) override;
  void OnAllTaken() override { coordinator_->EndTakeover(now()); }
  void StandDown() override;
  void OnStored(const std::string& job, const std::optional<Error>& failure) override;

  // It stands still while the process is frozen, as RunningClock does.
  Time now() const { return schedule_.now() + clock_offset_; }
  void Run(const std::function<void()>& event);
  void CheckLease();
  void Redirect(server::StreamId stream);
  void Flush();
  void Trace(const std::string& what) const;

  int index_;
  World world_;
  Schedule& schedule_;
  Network& network_;

  int boot_ = 0;
  bool up_ = false;
  bool machine_down_ = false;
  bool frozen_ = false;
  Time clock_offset_{};
  Time paused_{};
  std::vector<std::function<void()>> backlog_;
  Filter hidden_from_;
  std::set<server::StreamId> connected_;  // The machine's sockets,
  std::set<server::StreamId> served_;     // and those that the coordinator has open.

  std::unique_ptr<StoreClient> store_client_;
  std::unique_ptr<server::Coordinator> coordinator_;
  uint64_t term_ = 0;
  bool lease_held_ = false;
  std::multimap<std::string, std::function<void()>> held_replies_;  // Until that job is stored.
};

}  // namespace gradcoord::sim
