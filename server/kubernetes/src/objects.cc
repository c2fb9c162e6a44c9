#include "objects.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/credentials/digest.h"

namespace gradcoord::server::kubernetes {
namespace {

constexpr uint64_t kFormat = 1;
constexpr size_t kHashDigits = 32;
constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();

std::string Annotation(const Json& object, const std::string& key) {
  return TextAt(object, "/metadata/annotations/gradcoord~1" + key);
}

template <typename Integer>
absl::Status ReadNumber(const Json& object, const std::string& key, Integer& number) {
  const std::string text = Annotation(object, key);
  if (absl::SimpleAtoi(text, &number) && !Trim(text).starts_with('-')) return absl::OkStatus();
  return absl::DataLossError("is corrupt: its annotation gradcoord/" + key + " is " + Quote(text) +
                             ", not a whole number");
}

absl::Status CheckFormat(const Json& object) {
  if (Annotation(object, "format").empty()) {
    return absl::DataLossError("was not written by gradcoord");
  }
  uint64_t format = 0;
  if (absl::Status status = ReadNumber(object, "format", format); !status.ok()) return status;
  if (format == kFormat) return absl::OkStatus();
  return absl::DataLossError("has format " + std::to_string(format) + ", and this release reads " +
                             std::to_string(kFormat));
}

Json Metadata(const std::string& store, const std::string& name, uint64_t term,
              const StoreVersion& version) {
  Json metadata = version.empty() ? Json::object() : Preconditions(version);
  metadata["name"] = name;
  metadata["labels"] = {{kStoreLabel, store}, {"app.kubernetes.io/managed-by", "gradcoord"}};
  Json& annotations = metadata["annotations"];
  annotations["gradcoord/format"] = std::to_string(kFormat);
  annotations["gradcoord/term"] = std::to_string(term);
  // The API server keeps the version if a write changes nothing.
  annotations["gradcoord/replaces"] = version;
  return metadata;
}

// The API server notes when each client last changed an object. Both of its times are cut to whole
// seconds.
Time AgeOf(const Json& object, absl::Time server_time) {
  const Json::json_pointer entries("/metadata/managedFields");
  if (!object.contains(entries) || object.at(entries).empty()) return {};
  absl::Time written = absl::InfinitePast();
  for (const Json& entry : object.at(entries)) {
    absl::Time time;
    if (!absl::ParseTime(absl::RFC3339_sec, TextAt(entry, "/time"), &time, nullptr)) return {};
    written = std::max(written, time);
  }
  const absl::Duration age = server_time - written - absl::Seconds(1);
  return absl::ToChronoMicroseconds(std::max(age, absl::ZeroDuration()));
}

}  // namespace

std::string ConfigMapName(const std::string& store, const std::string& job) {
  return store + "-job-" + credentials::Sha256Hex(job).substr(0, kHashDigits);
}

StoreVersion VersionOf(const Json& object) {
  return TextAt(object, "/metadata/uid") + "/" + TextAt(object, "/metadata/resourceVersion");
}

Json Preconditions(const StoreVersion& version) {
  const size_t slash = version.find('/');
  return {{"uid", version.substr(0, slash)}, {"resourceVersion", version.substr(slash + 1)}};
}

Json ToLease(const std::string& store, const Lease& lease) {
  Json metadata = Metadata(store, store, lease.term, lease.version);
  Json& annotations = metadata["annotations"];
  annotations["gradcoord/store-id"] = std::to_string(lease.store);
  annotations["gradcoord/address"] = lease.address;
  annotations["gradcoord/duration-us"] = std::to_string(lease.duration.count());
  // All but the holder are for people, and too coarse to read back.
  const int64_t seconds = std::chrono::ceil<std::chrono::seconds>(lease.duration).count();
  const Json spec = {
      {"holderIdentity", lease.holder},
      {"leaseDurationSeconds", std::clamp<int64_t>(seconds, 1, kInt32Max)},
      {"leaseTransitions", std::min<uint64_t>(lease.term, kInt32Max)},
      {"renewTime", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone())}};
  return {{"apiVersion", "coordination.k8s.io/v1"},
          {"kind", "Lease"},
          {"metadata", metadata},
          {"spec", spec}};
}

Json ToConfigMap(const std::string& store, const StoredJob& job) {
  Json metadata = Metadata(store, ConfigMapName(store, job.job), job.term, job.version);
  metadata["annotations"]["gradcoord/job"] = Printable(job.job, limits::kNameBytes);  // For people.
  const Json data = {{"job", absl::Base64Escape(job.job)},
                     {"record", absl::Base64Escape(job.record)}};
  return {
      {"apiVersion", "v1"}, {"kind", "ConfigMap"}, {"metadata", metadata}, {"binaryData", data}};
}

Json ToDamaged(const std::string& store, const Json& object) {
  Json copy = {{"apiVersion", "v1"}, {"kind", "ConfigMap"}};
  for (const char* part : {"/data", "/binaryData", "/metadata/annotations"}) {
    const Json::json_pointer pointer(part);
    if (object.contains(pointer)) copy[pointer] = object.at(pointer);
  }
  copy["metadata"]["name"] =
      store + "-damaged-" + credentials::Sha256Hex(VersionOf(object)).substr(0, kHashDigits);
  copy["metadata"]["labels"] = {{"gradcoord/damaged", store}};
  return copy;
}

absl::StatusOr<Lease> FromLease(const Json& object, absl::Time server_time) {
  Lease lease;
  Time::rep microseconds = 0;
  absl::Status status = CheckFormat(object);
  status.Update(ReadNumber(object, "store-id", lease.store));
  status.Update(ReadNumber(object, "term", lease.term));
  status.Update(ReadNumber(object, "duration-us", microseconds));
  if (!status.ok()) {
    return absl::DataLossError(
        std::string{status.message()} +
        ". Delete it, give the store another name, or run the release that wrote it");
  }
  lease.holder = TextAt(object, "/spec/holderIdentity");
  lease.address = Annotation(object, "address");
  lease.duration = Time(microseconds);
  lease.version = VersionOf(object);
  lease.age = AgeOf(object, server_time);
  return lease;
}

absl::StatusOr<StoredJob> FromConfigMap(const std::string& store, const Json& object) {
  StoredJob job;
  absl::Status status = CheckFormat(object);
  status.Update(ReadNumber(object, "term", job.term));
  if (!status.ok()) return status;
  if (!absl::Base64Unescape(TextAt(object, "/binaryData/job"), &job.job) ||
      ConfigMapName(store, job.job) != TextAt(object, "/metadata/name")) {
    return absl::DataLossError("is corrupt: its name is not that of the job in it");
  }
  if (!object.contains(Json::json_pointer("/binaryData/record")) ||
      !absl::Base64Unescape(TextAt(object, "/binaryData/record"), &job.record)) {
    return absl::DataLossError("is corrupt: it holds no record");
  }
  job.version = VersionOf(object);
  return job;
}

}  // namespace gradcoord::server::kubernetes
