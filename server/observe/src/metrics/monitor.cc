#include "gradcoord/observe/monitor.h"

#include "metrics/coordinator_log.h"

namespace gradcoord::observe {

Monitor::Monitor() : log_(std::make_unique<CoordinatorLog>(std::chrono::system_clock::now())) {}

Monitor::~Monitor() = default;

void Monitor::OnEvents(std::span<const server::Event> events) {
  if (!events.empty()) log_->Record(events, std::chrono::system_clock::now());
}

void Monitor::OnRole(Role role, uint64_t term) { log_->SetRole(role, term); }

void Monitor::OnStoreWrite(bool ok, Time duration) { log_->RecordStoreWrite(ok, duration); }

}  // namespace gradcoord::observe
