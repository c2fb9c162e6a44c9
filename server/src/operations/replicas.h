#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/wide_float.h"
#include "operations/operation.h"

namespace gradcoord::server {

// What the members say of their compared shards in an inquiry, and whether those are equal. A step
// owns it, and lends it the rest. Not thread-safe.
class Copies {
 public:
  struct Content {
    uint32_t order;
    std::array<float, sketch::kBuckets> direction;
  };

  struct Report {
    WideFloat squares;
    const Content* content;  // Null if unknown. Shards with the same bits share one.
  };

  Copies(const Layout& layout, const GroupContext& group, Reservation& memory)
      : layout_(layout), group_(group), memory_(memory), reports_(group.ranks.size()) {}

  std::optional<Error> Add(int member, const v1::ShardSums& sums);

  // Once all have been added: the copies that lie further apart than `tolerance`.
  std::optional<Error> Compare(WideFloat global_squares, double tolerance) const;

  // The first that differ at all, if the members say that none should.
  std::optional<Error> CompareBits() const;

 private:
  const Layout& layout_;
  const GroupContext& group_;
  Reservation& memory_;
  std::vector<std::vector<Report>> reports_;  // By member, then slot.
  // By checksum, mantissa and order. Most copies are equal, so this keeps each once.
  std::map<std::tuple<uint64_t, uint64_t, uint32_t>, Content> contents_;
  bool identical_ = true;
};

}  // namespace gradcoord::server
