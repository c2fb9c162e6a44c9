#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "gradcoord/server/observer.h"

namespace gradcoord::observe {

class CoordinatorLog;

// Keeps what the metrics and the status page show, in bounded memory. Thread-safe: a reader holds a
// lock only to copy a few kilobytes, so none can hold up a round. The server shares ownership of
// it, as its observer.
class Monitor final : public server::Observer {
 public:
  Monitor();
  ~Monitor() override;

  void OnEvents(std::span<const server::Event> events) override;
  void OnRole(Role role, uint64_t term) override;
  void OnStoreWrite(bool ok, Time duration) override;

  const CoordinatorLog& log() const { return *log_; }

 private:
  std::unique_ptr<CoordinatorLog> log_;
};

}  // namespace gradcoord::observe
