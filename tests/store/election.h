#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <memory>
#include <string>

#include "faulty_store.h"
#include "gradcoord/server/elector.h"

namespace gradcoord::server {

using Fault = FaultyStore::Fault;

// Two coordinators on one store, with no threads and a clock that the test moves.
class Election : public testing::Test {
 protected:
  static constexpr Time kDuration = std::chrono::seconds(5);

  struct Candidate {
    Candidate(Election& test, const std::string& address, Time skew)
        : store(test.shelf_),
          elector(store, address, kDuration, [&test, skew] { return test.now_ + skew; }) {}

    bool leading() const { return elector.standing().leading; }
    uint64_t term() const { return elector.standing().term; }
    bool holds() const { return elector.Holds(term()); }

    FaultyStore store;
    Elector elector;
  };

  void LetLeaseRunOutFor(Candidate& standby) {
    standby.elector.Step();
    now_ += kDuration;
    standby.elector.Step();
  }

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  Time now_{};
  Candidate a_{*this, "a:1", std::chrono::hours(1000)};
  Candidate b_{*this, "b:1", std::chrono::hours(1)};
};

}  // namespace gradcoord::server
