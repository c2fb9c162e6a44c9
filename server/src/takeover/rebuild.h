#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "operations/operation.h"
#include "takeover/recovery.h"

// Turns what a group's members replayed back into the layouts and results that the last coordinator
// had.
namespace gradcoord::server {

// The unbroken run of rounds that ends with the last that any member knows, by sequence. Each has
// one result for all members, or one for each.
using RebuiltRounds = std::map<uint64_t, std::vector<v1::Result>>;

// Also declares the group's layouts again, under their old ids.
RebuiltRounds Rebuild(const RecalledGroup& recalled, GroupContext& group);

}  // namespace gradcoord::server
