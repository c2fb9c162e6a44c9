#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace gradcoord::worker {

struct Context;

// Where a handle's rounds go. Not part of the public interface.
struct Channel {
  std::shared_ptr<Context> context;
  int rank;                       // The caller's place among the members,
  int world_size;                 // and their number.
  std::string group;              // Empty for the whole job.
  std::optional<uint64_t> epoch;  // The epoch that the handle ends with, if it does.
};

}  // namespace gradcoord::worker
