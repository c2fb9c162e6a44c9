// Usage: store_puppet NAME NAMESPACE CREDENTIALS
//
// Makes one call on a Kubernetes store for each JSON line that it reads, and prints the outcome as
// a JSON line. The first line is that of opening the store. Job names and records are in base64.

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/escaping.h"
#include "gradcoord/core/check.h"
#include "gradcoord/server/kubernetes_store.h"

namespace gradcoord::server {
namespace {

using Json = nlohmann::json;

std::string Bytes(const Json& call, const char* key) {
  std::string bytes;
  GRADCOORD_CHECK(absl::Base64Unescape(call.value(key, ""), &bytes));
  return bytes;
}

Json Show(const StoreVersion& version) { return version; }

Json Show(const Lease& lease) {
  return {{"store", lease.store},
          {"term", lease.term},
          {"holder", lease.holder},
          {"address", lease.address},
          {"duration_us", lease.duration.count()},
          {"version", lease.version},
          {"age_us", lease.age.count()}};
}

Json Show(const StoredJob& job) {
  return {{"job", absl::Base64Escape(job.job)},
          {"term", job.term},
          {"record", absl::Base64Escape(job.record)},
          {"version", job.version}};
}

Json Show(const JobPage& page) {
  Json shown = {{"jobs", Json::array()}, {"damaged", Json::array()}, {"next", page.next}};
  for (const StoredJob& job : page.jobs) shown["jobs"].push_back(Show(job));
  for (const DamagedRecord& record : page.damaged) {
    shown["damaged"].push_back({{"key", record.key}, {"problem", record.problem}});
  }
  return shown;
}

Json Outcome(const absl::Status& status) {
  return {{"code", absl::StatusCodeToString(status.code())},
          {"message", std::string{status.message()}}};
}

template <typename Value>
Json Outcome(const absl::StatusOr<Value>& value) {
  Json outcome = Outcome(value.status());
  if (value.ok()) outcome["value"] = Show(*value);
  return outcome;
}

Json Perform(Store& store, const Json& call) {
  const std::string verb = call.at("verb");
  const StoreVersion version = call.value("version", "");
  const auto term = call.value<uint64_t>("term", 0);
  if (verb == "read_lease") return Outcome(store.ReadLease());
  if (verb == "swap_lease") {
    return Outcome(store.SwapLease({.store = call.value<uint64_t>("store", 0),
                                    .term = term,
                                    .holder = call.value("holder", ""),
                                    .address = call.value("address", ""),
                                    .duration = Time(call.value<int64_t>("duration_us", 0)),
                                    .version = version}));
  }
  if (verb == "list_jobs") return Outcome(store.ListJobs(call.value("position", "")));
  if (verb == "set_aside") return Outcome(store.SetAside({call.at("key"), "", version}));
  const std::string job = Bytes(call, "job");
  if (verb == "read_job") return Outcome(store.ReadJob(job));
  if (verb == "remove_job") return Outcome(store.RemoveJob(job, version));
  GRADCOORD_CHECK(verb == "swap_job");
  return Outcome(store.SwapJob({job, term, Bytes(call, "record"), version}));
}

}  // namespace
}  // namespace gradcoord::server

int main(int argc, char** argv) try {
  namespace server = gradcoord::server;
  if (argc != 4) return 2;
  std::signal(SIGPIPE, SIG_IGN);
  std::cout << std::unitbuf;
  const auto store = server::OpenKubernetesStore({argv[1], argv[2], argv[3]});
  std::cout << server::Outcome(store.status()) << '\n';
  for (std::string line; store.ok() && std::getline(std::cin, line);) {
    std::cout << server::Perform(**store, server::Json::parse(line)) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
