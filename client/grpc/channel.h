#pragma once

#include <memory>
#include <string>

#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/coordinator.grpc.pb.h"
#include "search.h"

// What the stream and the status call share.
namespace gradcoord::client {

// A channel of its own to one address of `search`, so that gRPC's backoff never delays a retry.
// Puts the token in `context`, unless it is withheld from `ip`.
std::unique_ptr<v1::Coordinator::Stub> Dial(const Search& search, const Address& ip,
                                            grpc::ClientContext& context);

gpr_timespec After(Time timeout);

// Why a call ended, in a few words.
std::string Cause(const grpc::Status& status);

// Whether something listened, and yet no connection came of it.
bool MayBeTls(const grpc::Status& status);

// Whether the coordinator turned the caller's credentials down.
bool IsRefusal(const grpc::Status& status);

// The AuthError for such a status, or for a trouble that has advice.
Error Refused(const Address& address, const grpc::Status& status, bool token_withheld);
Error Refused(const Address& address, const Trouble& trouble);

}  // namespace gradcoord::client
