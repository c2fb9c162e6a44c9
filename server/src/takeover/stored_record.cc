#include "takeover/stored_record.h"

#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

constexpr Time kWriteRetry = std::chrono::milliseconds(500);

}  // namespace

StoredRecord::StoredRecord(const std::string& job, const StoreState& store, Streams& streams)
    : store_(store), streams_(streams) {
  record_.set_job(job);
}

void StoredRecord::Load(v1::JobRecord record) { record_ = std::move(record); }

void StoredRecord::Replace(v1::JobRecord record) {
  record_ = std::move(record);
  CountChange();
}

void StoredRecord::SetState(int rank, v1::JobRecord::Member::State state) {
  record_.mutable_members(rank)->set_state(state);
  CountChange();
}

void StoredRecord::Remove() {
  removed_ = true;
  CountChange();
}

void StoredRecord::WriteIfDue(Time now) {
  if (stored() || writing_version_ || !store_.has_lease || now < next_write_) return;
  writing_version_ = version_;
  streams_.output().writes.push_back({job(), removed_ ? std::nullopt : std::optional(record_)});
}

bool StoredRecord::OnStored(const std::optional<std::string>& failure, Time now) {
  const std::optional<uint64_t> version = std::exchange(writing_version_, std::nullopt);
  if (!version) return false;
  if (failure && failure != failure_) {
    streams_.Warn(job(), record_.epoch(),
                  {ErrorKind::kUnavailable, "job " + Quote(job()) + " cannot be stored, so no " +
                                                "epoch forms until it can: " + *failure});
  }
  failure_ = failure;
  if (failure) {
    next_write_ = now + kWriteRetry;
  } else {
    stored_version_ = *version;
  }
  return true;
}

void StoredRecord::CountChange() {
  ++version_;
  if (!store_.leadership) stored_version_ = version_;
}

}  // namespace gradcoord::server
