#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <utility>

#include "gradcoord/v1/record.pb.h"

namespace gradcoord::server {

// A bound on the bytes of a job's name and record, whichever of its workers an epoch takes and
// whatever becomes of them. It is kept as they come and go, so that a Join costs little. Workers
// owns it. Not thread-safe.
class RecordSize {
 public:
  using Place = std::pair<std::string, std::string>;  // A host and a machine.

  explicit RecordSize(const std::string& job) : bytes_(kHeadBytes + 2 * job.size()) {}

  void Add(const Place& place) {
    if (places_[place]++ == 0) bytes_ += BytesOf(place);
  }

  void Remove(const Place& place) {
    if (--places_[place] > 0) return;
    places_.erase(place);
    bytes_ -= BytesOf(place);
  }

  // Of so many `workers`, at `place` and the places so far.
  size_t With(const Place& place, size_t workers) const {
    return bytes_ + (places_.contains(place) ? 0 : BytesOf(place)) + kMemberBytes * workers;
  }

 private:
  // The longest encodings. A member's includes half a range of holders.
  static constexpr size_t kHeadBytes = 64;
  static constexpr size_t kMemberBytes = 33;
  static constexpr size_t kPlaceBytes = 9;

  static size_t BytesOf(const Place& place) {
    return kPlaceBytes + place.first.size() + place.second.size();
  }

  size_t bytes_;                 // Of all but the members.
  std::map<Place, int> places_;  // How many workers each has.
};

// What a record's lists of drained workers add to that bound.
inline size_t DrainedBytes(const v1::JobRecord& record) {
  constexpr size_t kEntryBytes = 12;
  size_t bytes = kEntryBytes * record.drained_size();
  for (const std::string& host : record.drained_hosts()) bytes += kEntryBytes + host.size();
  return bytes;
}

}  // namespace gradcoord::server
