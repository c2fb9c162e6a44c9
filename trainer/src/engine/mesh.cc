#include "engine/mesh.h"

#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>

#include <chrono>
#include <stdexcept>
#include <utility>
#include <vector>

namespace gradcoord::trainer {
namespace {

// A last resort, for a rank that is alive but stuck. The coordinator reports the dead and the
// frozen long before.
constexpr std::chrono::minutes kTransferTimeout{10};

// Gloo keeps a mesh's transport to itself until it has connected, but the breaker needs it while
// it connects. This device lends it out.
class LendingDevice : public gloo::transport::Device {
 public:
  explicit LendingDevice(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  std::string str() const override { return device_->str(); }
  const std::string& getPCIBusID() const override { return device_->getPCIBusID(); }
  std::shared_ptr<gloo::transport::Context> createContext(int rank, int size) override {
    return created_ = device_->createContext(rank, size);
  }

  // The transport created since the last call, or null.
  std::shared_ptr<gloo::transport::Context> TakeCreated() { return std::move(created_); }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<gloo::transport::Context> created_;
};

class MeshStore : public gloo::rendezvous::Store {
 public:
  MeshStore(const std::string& name, const KeyStore& keys, LendingDevice& device, Breaker& breaker)
      : prefix_("gloo/" + name + "/"), keys_(keys), device_(device), breaker_(breaker) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    // Gloo publishes its pairs' addresses after it has made them all, and before it waits on any.
    if (auto mesh = device_.TakeCreated(); mesh && !breaker_.Guard(std::move(mesh))) {
      throw std::runtime_error("interrupted");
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
  static void ThrowIfFailed(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(std::string{status.message()});
  }

  std::string prefix_;
  const KeyStore& keys_;
  LendingDevice& device_;
  Breaker& breaker_;
};

}  // namespace

std::shared_ptr<gloo::Context> ConnectMesh(const std::string& name, int rank, int size,
                                           std::shared_ptr<gloo::transport::Device> device,
                                           const KeyStore& keys, Breaker& breaker) {
  const auto lender = std::make_shared<LendingDevice>(std::move(device));
  const auto store = std::make_shared<MeshStore>(name, keys, *lender, breaker);
  auto mesh = std::make_shared<gloo::rendezvous::Context>(rank, size);
  mesh->setTimeout(kTransferTimeout);
  std::shared_ptr<gloo::transport::Device> as_device = lender;
#ifdef GLOO_SHARED_STORE
  // The mesh keeps the store, but reads it again only for a lazy device, which this is not.
  mesh->connectFullMesh(store, as_device);
#else
  mesh->connectFullMesh(*store, as_device);
#endif
  return mesh;
}

}  // namespace gradcoord::trainer
