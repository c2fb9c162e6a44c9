#include "gradcoord/client/fetch_status.h"

#include <algorithm>
#include <list>
#include <random>
#include <utility>

#include "channel.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/grpc_fork.h"

namespace gradcoord::client {
namespace {

using Clock = std::chrono::steady_clock;

// Asks all the addresses at once, so that a frozen one delays nothing.
template <typename Request, typename Reply, auto kMethod>
class Query {
 public:
  Query(const std::vector<Address>& addresses, Secrets secrets, Request request)
      : secrets_(std::move(secrets)), request_(std::move(request)) {
    for (const Address& address : addresses) Ask({address, address});
  }

  ~Query() {
    for (Call& call : calls_) call.context.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

  absl::StatusOr<Reply> Run(Time timeout) {
    const Clock::time_point deadline = Clock::now() + timeout;
    while (Clock::now() < deadline) {
      for (Search& search : searches_) {
        while (const std::optional<Address> ip = search.Next()) Start(search, *ip);
      }
      if (std::ranges::all_of(searches_, &Search::failed)) break;
      const bool busy = std::ranges::any_of(searches_, &Search::busy);
      const Time wait =
          busy ? Search::kPollInterval : std::chrono::ceil<Time>(deadline - Clock::now());
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, After(wait)) != grpc::CompletionQueue::GOT_EVENT) continue;
      Call& call = *static_cast<Call*>(tag);
      Search& search = *call.search;
      if (call.status.ok() && !call.reply.standby()) return std::move(call.reply);
      if (IsRefusal(call.status)) {
        const bool withheld = secrets_.WithholdsToken(call.ip.host);
        return ToStatus(Refused(search.target().address, call.status, withheld));
      }
      if (call.status.error_code() == grpc::StatusCode::UNIMPLEMENTED &&
          std::is_same_v<Request, v1::DrainRequest>) {
        return ToStatus({ErrorKind::kUnavailable, "the coordinator is too old to drain workers"});
      }
      if (call.status.ok()) Follow(call);
      search.OnFailed(call.ip, Cause(call.status), MayBeTls(call.status));
    }
    return Failure();
  }

 private:
  struct Call {
    Search* search;
    Address ip;
    std::unique_ptr<v1::Coordinator::Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Reply>> reader;
    Reply reply;
    grpc::Status status;
  };

  void Ask(const Route::Target& target) {
    searches_.emplace_back(target, secrets_, resolvers_.emplace_back());
  }

  void Start(Search& search, const Address& ip) {
    Call& call = calls_.emplace_back();
    call.search = &search;
    call.ip = ip;
    call.stub = Dial(search, ip, call.context);
    call.reader = (*call.stub.*kMethod)(&call.context, request_, &queue_);
    call.reader->Finish(&call.reply, &call.status, &call);
  }

  // Each leader is asked once, so standbys that name each other do not go round for ever.
  void Follow(const Call& call) {
    standby_ = call.reply;
    const std::optional<Address> leader = ParseAddress(call.reply.leader());
    if (!leader || searches_.size() >= 2 * limits::kAddresses) return;
    const auto asked = [&](const Search& search) {
      return search.target().address.ToString() == leader->ToString();
    };
    if (std::ranges::none_of(searches_, asked)) Ask({*leader, call.search->target().given});
  }

  absl::StatusOr<Reply> Failure() const {
    std::string places;
    for (const Search& search : searches_) {
      const Address& address = search.target().address;
      if (!search.trouble().advice.empty()) return ToStatus(Refused(address, search.trouble()));
      places +=
          (places.empty() ? "" : "; nor at ") + address.ToString() + ": " + search.trouble().cause;
    }
    if (standby_) return *standby_;
    return ToStatus({ErrorKind::kUnavailable,
                     "no coordinator at " + places +
                         ". Check the address, and that `gradcoord serve` runs there."});
  }

  const Secrets secrets_;
  const Request request_;
  std::list<Resolver> resolvers_;  // One for each search.
  std::list<Search> searches_;
  grpc::CompletionQueue queue_;
  std::list<Call> calls_;
  std::optional<Reply> standby_;
};

template <typename Reply, auto kMethod, typename Request>
absl::StatusOr<Reply> AskLeader(const JobOptions& options, Request request) {
  std::vector<Address> addresses;
  std::optional<std::string> problem = ParseAddresses(options.address, addresses);
  if (!problem && !options.job.empty()) problem = CheckMember(options.job, 0, 1);
  if (problem) return ToStatus({ErrorKind::kArgument, *problem});
  absl::StatusOr<Secrets> secrets = ReadSecrets(options);
  if (!secrets.ok()) return ToStatus({ErrorKind::kAuth, std::string{secrets.status().message()}});
  if ((problem = proto::CheckGrpcAfterFork())) return ToStatus({ErrorKind::kUnavailable, *problem});
  const proto::GrpcUse use;
  const Time timeout =
      std::clamp<std::chrono::milliseconds>(options.timeout, {}, std::chrono::hours(24 * 365));
  request.set_job(options.job);
  return Query<Request, Reply, kMethod>(addresses, *std::move(secrets), request).Run(timeout);
}

}  // namespace

absl::StatusOr<v1::StatusReply> FetchStatus(const JobOptions& options, bool stacks) {
  v1::StatusRequest request;
  request.set_stacks(stacks);
  return AskLeader<v1::StatusReply, &v1::Coordinator::Stub::AsyncGetStatus>(options, request);
}

absl::StatusOr<v1::DrainReply> Drain(const JobOptions& options, v1::DrainRequest request) {
  std::random_device random;
  request.set_id(std::uniform_int_distribution<uint64_t>(1)(random));
  auto reply = AskLeader<v1::DrainReply, &v1::Coordinator::Stub::AsyncDrain>(options, request);
  if (reply.ok() && reply->has_error()) return ToStatus(proto::Decode(reply->error()));
  if (!reply.ok() || !reply->standby()) return reply;
  return ToStatus({ErrorKind::kUnavailable, "only a standby answered, and it cannot change a job"});
}

}  // namespace gradcoord::client
