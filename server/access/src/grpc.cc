#include "gradcoord/access/grpc.h"

#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

#include "gradcoord/credentials/pem.h"

namespace gradcoord::access {
namespace {

// Hands gRPC the gate's pair before each handshake. gRPC's own file watcher reads the key and the
// certificate apart, and would serve a pair that is half rotated.
class Fetcher {
 public:
  explicit Fetcher(std::shared_ptr<const Gate> gate) : gate_(std::move(gate)) {}

  grpc_server_credentials* MakeCredentials() {
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            gate_->wants_certificate() ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY
                                       : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
            &Fetch, this));
  }

 private:
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* fetcher, grpc_ssl_server_certificate_config** config) {
    Fetcher& self = *static_cast<Fetcher*>(fetcher);
    const std::lock_guard lock(self.mutex_);
    const TlsFiles files = self.gate_->tls_files();
    if (std::exchange(self.given_, files) == files) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const std::string& chain = files.pair->chain.pem;
    const grpc_ssl_pem_key_cert_pair pair{files.pair->key_pem.c_str(), chain.c_str()};
    // gRPC insists on roots. It only names them to a client that has certificates to choose from.
    const std::string& roots = files.client_ca ? files.client_ca->pem : chain;
    *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<const Gate> gate_;
  std::mutex mutex_;
  TlsFiles given_;
};

// The C++ API has no fetcher. Its base class is abstract in gRPC 1.51, and in later releases owns
// the C credentials.
template <typename Base, bool kAbstract = std::is_abstract_v<Base>>
class RotatingCredentials final : public Base {
 public:
  explicit RotatingCredentials(std::shared_ptr<const Gate> gate)
      : fetcher_(std::move(gate)), credentials_(fetcher_.MakeCredentials()) {}
  ~RotatingCredentials() override { grpc_server_credentials_release(credentials_); }

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), credentials_);
  }

  Fetcher fetcher_;
  grpc_server_credentials* credentials_;
};

template <typename Base>
class RotatingCredentials<Base, false> final : private Fetcher, public Base {
 public:
  explicit RotatingCredentials(std::shared_ptr<const Gate> gate)
      : Fetcher(std::move(gate)), Base(MakeCredentials()) {}
};

// The caller's own certificate, and then the others that it showed.
std::string ChainOf(const grpc::ServerContextBase& context) {
  const std::shared_ptr<const grpc::AuthContext> peer = context.auth_context();
  std::string chain;
  for (const char* name :
       {GRPC_X509_PEM_CERT_PROPERTY_NAME, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME}) {
    if (!peer) break;
    const std::vector<grpc::string_ref> values = peer->FindPropertyValues(name);
    if (values.empty()) break;
    chain.append(values[0].data(), values[0].size());
  }
  return chain;
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> Credentials(std::shared_ptr<const Gate> gate) {
  if (!gate->tls()) return grpc::InsecureServerCredentials();
  return std::make_shared<RotatingCredentials<grpc::ServerCredentials>>(std::move(gate));
}

absl::StatusOr<Pass> Admit(const Gate& gate, const grpc::ServerContextBase& context) {
  if (gate.wants_certificate()) {
    if (absl::Status status = gate.CheckCertificate(ChainOf(context)); !status.ok()) return status;
  }
  const auto& metadata = context.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return gate.Admit("");
  return gate.Admit({header->second.data(), header->second.size()});
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string{status.message()}};
}

}  // namespace gradcoord::access
