#include "engine/meshes.h"

#include <gloo/common/error.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <chrono>
#include <condition_variable>
#include <stdexcept>
#include <utility>

namespace gradcoord::trainer {
namespace {

// A last resort, for a rank that is alive but stuck. The coordinator reports the dead and the
// frozen long before.
constexpr std::chrono::minutes kTransferTimeout{10};

// Gloo has no call for this, and closing a pair wakes nobody. But when a wait on an unbound buffer
// times out it fails every pair of the mesh, so this waits for a message that nobody sends.
void Break(gloo::transport::Context& mesh) {
  char unused = 0;
  try {
    mesh.createUnboundBuffer(&unused, sizeof unused)->waitRecv(std::chrono::milliseconds(1));
  } catch (const gloo::IoException&) {
    // The timeout that was asked for.
  }
}

void ThrowIfFailed(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string{status.message()});
}

}  // namespace

// The store through which one mesh connects. Gloo keeps a mesh's transport to itself until it has
// connected, but it must be breakable meanwhile. So this is also the device that makes it.
class Meshes::Rendezvous : public gloo::rendezvous::Store, public gloo::transport::Device {
 public:
  Rendezvous(Meshes& meshes, const std::string& name, const KeyStore& keys)
      : meshes_(meshes), prefix_("gloo/" + name + "/"), keys_(keys) {}

  std::string str() const override { return meshes_.device_->str(); }
  const std::string& getPCIBusID() const override { return meshes_.device_->getPCIBusID(); }
  std::shared_ptr<gloo::transport::Context> createContext(int rank, int size) override {
    return created_ = meshes_.device_->createContext(rank, size);
  }

  void set(const std::string& key, const std::vector<char>& data) override {
    // Gloo publishes its pairs' addresses after it has made them all, and before it waits on any.
    if (created_) {
      const std::lock_guard lock(meshes_.mutex_);
      if (meshes_.broken_) throw std::runtime_error("interrupted");
      meshes_.transports_.push_back(std::move(created_));
    }
    ThrowIfFailed(keys_.set(prefix_ + key, std::string(data.begin(), data.end())));
  }

  std::vector<char> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = keys_.get(prefix_ + key);
    ThrowIfFailed(value.status());
    return {value->begin(), value->end()};
  }

  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Meshes& meshes_;
  std::string prefix_;
  const KeyStore& keys_;
  std::shared_ptr<gloo::transport::Context> created_;
};

Meshes::Meshes(const EngineOptions& options)
    : device_(gloo::transport::tcp::CreateDevice(options.host.c_str())),
      breaker_(std::bind_front(&Meshes::BreakWhenStopped, this), options.timeout),
      on_failure_(options.failure, [this] { breaker_.request_stop(); }) {}

std::shared_ptr<gloo::Context> Meshes::Connect(const std::string& name, int rank, int size,
                                               const KeyStore& keys) {
  const auto rendezvous = std::make_shared<Rendezvous>(*this, name, keys);
  std::shared_ptr<gloo::transport::Device> device = rendezvous;
  auto mesh = std::make_shared<gloo::rendezvous::Context>(rank, size);
  mesh->setTimeout(kTransferTimeout);
  // The mesh keeps both, but calls them again only for a lazy device, which this is not.
#ifdef GLOO_SHARED_STORE
  mesh->connectFullMesh(rendezvous, device);
#else
  mesh->connectFullMesh(*rendezvous, device);
#endif
  return mesh;
}

void Meshes::BreakWhenStopped(const std::stop_token& stop,
                              std::chrono::milliseconds connect_timeout) {
  const auto never = [] { return false; };
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex_);
  sleeper.wait_for(lock, stop, connect_timeout, never);
  if (connected_) sleeper.wait(lock, stop, never);
  broken_ = true;
  lock.unlock();
  for (const auto& transport : transports_) Break(*transport);
}

}  // namespace gradcoord::trainer
