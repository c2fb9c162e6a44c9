#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "calls.h"
#include "gradcoord/client/memory.h"
#include "gradcoord/server/coordinator.h"

namespace gradcoord::fuzz {

// Follows the protocol just far enough that its messages are about the present.
struct Actor {
  std::string job;
  int rank;
  int world_size;
  uint64_t incarnation;
  bool elastic = false;
  std::optional<server::StreamId> stream;
  uint64_t attempts = 0;
  uint64_t epoch = 0;
  uint64_t run = 0;
  std::map<std::string, uint64_t> entered;  // By group.
  std::map<std::string, v1::Declared> layouts;
  client::Memory memory;
  std::shared_ptr<const v1::WorkerMessage> last;  // Its last contribution or key request.
  v1::WorkerMessage heartbeat;                    // Its last, which it repeats as time passes.
  std::optional<double> sum;

  // What it has been asked, and has yet to answer.
  std::optional<v1::RoundId> inquiry;
  std::optional<uint64_t> receipt;
  bool recalled = false;

  v1::WorkerMessage Join(bool resume, std::optional<uint64_t> progress = {});
  void NextRound(const std::string& group, v1::Contribution& contribution);
  void ReadContribution(Input& input, v1::Contribution& contribution);
  v1::WorkerMessage ReadShardSums(Input& input);
  // What it remembers, now and then wrongly.
  v1::WorkerMessage ReadReplay(Input& input);

  void Receive(const v1::CoordinatorMessage& message);
};

// Usually leaves the record as it is.
void Spoil(Input& input, v1::JobRecord& record);

}  // namespace gradcoord::fuzz
