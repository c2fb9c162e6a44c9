#include "takeover/stored_record.h"

#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

constexpr Time kWriteRetry = std::chrono::milliseconds(500);

}  // namespace

StoredRecord::StoredRecord(const std::string& job, CoordinatorContext& context,
                           const v1::JobHistory* history)
    : context_(context), history_(history) {
  record_.set_job(job);
}

v1::JobRecord& StoredRecord::Change() {
  ++version_;
  return record_;
}

void StoredRecord::End(Time ended_at) {
  ended_at_ = ended_at;
  Change().set_ended_unix_time_us(0);
}

void StoredRecord::Remove() {
  ++version_;
  removed_ = true;
}

void StoredRecord::WriteIfDue(Time now) {
  if (stored() || writing_version_ || !context_.has_lease || now < next_write_) return;
  writing_version_ = version_;
  Output::Write& write = context_.streams.output().writes.emplace_back(Output::Write{job()});
  if (removed_) return;
  v1::JobRecord& record = write.record.emplace(record_);
  write.age = now - ended_at_.value_or(now);
  if (history_ != nullptr) *record.mutable_history() = *history_;
  constexpr size_t kTimesBytes = 32;
  const auto fits = [&] {
    return !context_.max_record_bytes ||
           job().size() + record.ByteSizeLong() + kTimesBytes <= *context_.max_record_bytes;
  };
  if (ended_at_ && !fits()) {  // Of a post-mortem, the history is what counts.
    record.clear_members();
    record.clear_places();
    record.clear_holders();
  }
  if (!fits()) record.clear_history();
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
