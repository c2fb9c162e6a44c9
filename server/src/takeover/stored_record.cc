#include "takeover/stored_record.h"

#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

constexpr Time kWriteRetry = std::chrono::milliseconds(500);

}  // namespace

StoredRecord::StoredRecord(const std::string& job, CoordinatorContext& context)
    : context_(context) {
  record_.set_job(job);
}

v1::JobRecord& StoredRecord::Change() {
  ++version_;
  return record_;
}

void StoredRecord::Remove() {
  ++version_;
  removed_ = true;
}

void StoredRecord::WriteIfDue(Time now) {
  if (stored() || writing_version_ || !context_.has_lease || now < next_write_) return;
  writing_version_ = version_;
  context_.streams.output().writes.push_back(
      {job(), removed_ ? std::nullopt : std::optional(record_)});
}

bool StoredRecord::OnStored(const std::optional<Error>& failure, Time now) {
  const std::optional<uint64_t> version = std::exchange(writing_version_, std::nullopt);
  if (!version) return false;
  if (failure && failure != failure_) {
    const std::string held_up = " cannot be stored, so no epoch forms until it can: ";
    context_.streams.Warn(job(), record_.epoch(),
                          {failure->kind, "job " + Quote(job()) + held_up + failure->message});
  }
  failure_ = failure;
  if (failure) {
    next_write_ = now + kWriteRetry;
  } else {
    stored_version_ = *version;
  }
  return true;
}

}  // namespace gradcoord::server
