#include "channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::client {
namespace {

std::string UriOf(const Address& ip) {
  std::string uri = (ip.host.find(':') == std::string::npos ? "ipv4:" : "ipv6:") + ip.ToString();
  if (const size_t zone = uri.find('%'); zone != std::string::npos) uri.insert(zone + 1, "25");
  return uri;
}

}  // namespace

std::unique_ptr<v1::Coordinator::Stub> Dial(const Search& search, const Address& ip,
                                            grpc::ClientContext& context) {
  const Secrets& secrets = search.secrets();
  if (!secrets.token.empty() && !secrets.WithholdsToken(ip.host)) {
    context.AddMetadata("authorization", "Bearer " + secrets.token);
  }
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetMaxReceiveMessageSize(limits::kReplyBytes);
  if (secrets.tls()) {
    arguments.SetSslTargetNameOverride(search.name());
  } else {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, search.target().address.ToString());
  }
  const auto credentials = secrets.tls()
                               ? grpc::SslCredentials({secrets.ca, secrets.key, secrets.chain})
                               : grpc::InsecureChannelCredentials();
  return v1::Coordinator::NewStub(grpc::CreateCustomChannel(UriOf(ip), credentials, arguments));
}

gpr_timespec After(Time timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(timeout.count(), GPR_TIMESPAN));
}

// gRPC's messages are long chains of causes that end in the one that matters.
std::string Cause(const grpc::Status& status) {
  const std::string& message = status.error_message();
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) return "it is not a coordinator";
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) return "it did not answer";
  const size_t colon = message.rfind(": ");
  const std::string last = colon == std::string::npos ? message : message.substr(colon + 2);
  return last.empty() ? "it closed the stream" : Printable(last, limits::kReasonBytes);
}

bool MayBeTls(const grpc::Status& status) {
  return status.error_code() == grpc::StatusCode::UNAVAILABLE &&
         status.error_message().find("Connection refused") == std::string::npos;
}

bool IsRefusal(const grpc::Status& status) {
  return status.error_code() == grpc::StatusCode::UNAUTHENTICATED ||
         status.error_code() == grpc::StatusCode::PERMISSION_DENIED;
}

Error Refused(const Address& address, const grpc::Status& status, bool token_withheld) {
  if (token_withheld) {
    return {ErrorKind::kAuth,
            "the coordinator at " + address.ToString() +
                " wants a token, which was not sent because it would cross the network "
                "unencrypted. Start the coordinator with --tls-cert and --tls-key and set "
                "GRADCOORD_TLS_CA, or set GRADCOORD_ALLOW_PLAINTEXT_TOKEN=1 to accept that."};
  }
  const std::string& reason = status.error_message();
  const bool certificate = reason.starts_with("it has no client certificate") ||
                           reason.starts_with("its client certificate");
  return {ErrorKind::kAuth,
          "the coordinator at " + address.ToString() +
              " refused this call: " + Printable(reason, limits::kReasonBytes) +
              (certificate ? ". Give one that its client CA signed, in GRADCOORD_TLS_CERT and "
                             "GRADCOORD_TLS_KEY."
                           : ". Give its token as `token`, or in GRADCOORD_TOKEN.")};
}

Error Refused(const Address& address, const Trouble& trouble) {
  return {ErrorKind::kAuth, "cannot connect to the coordinator at " + address.ToString() + ": " +
                                trouble.cause + ". " + trouble.advice};
}

}  // namespace gradcoord::client
