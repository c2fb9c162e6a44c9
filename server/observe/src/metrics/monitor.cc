#include "gradcoord/observe/monitor.h"

#include "metrics/ledger.h"

namespace gradcoord::observe {

Monitor::Monitor() : ledger_(std::make_unique<Ledger>(std::chrono::system_clock::now())) {}

Monitor::~Monitor() = default;

void Monitor::OnEvents(std::span<const server::Event> events) {
  if (!events.empty()) ledger_->Record(events, std::chrono::system_clock::now());
}

void Monitor::OnRole(Role role, uint64_t term) { ledger_->SetRole(role, term); }

void Monitor::OnStoreWrite(bool ok, Time duration) { ledger_->RecordStoreWrite(ok, duration); }

}  // namespace gradcoord::observe
