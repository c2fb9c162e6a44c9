// A worker that does as it is told, for tests: one JSON command a line in, one JSON reply a line
// out, with callbacks as events in between. tests/e2e/puppets.py is the other end.
//
// A float64 crosses as a hexadecimal string, and a gradient as its bytes, so nothing is rounded.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "gradcoord/worker/job.h"

namespace gradcoord {
namespace {

using Json = nlohmann::json;
using Reply = absl::StatusOr<Json>;

void Print(Json line) {
  static std::mutex mutex;
  // The clock that Python's time.monotonic reads.
  line["at_s"] =
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  const std::lock_guard lock(mutex);
  std::cout << line.dump() << '\n' << std::flush;
}

std::string Text(const Json& value) { return value.get<std::string>(); }

double ReadNumber(const Json& value) { return std::strtod(Text(value).c_str(), nullptr); }

std::vector<double> ReadNumbers(const Json& values) {
  std::vector<double> numbers;
  for (const Json& value : values) numbers.push_back(ReadNumber(value));
  return numbers;
}

// Leaves the product's own default in place if the command does not give the field.
template <typename Value, typename Field>
void ReadIfGiven(const Json& object, const char* key, Field& field) {
  if (!object.contains(key)) return;
  if constexpr (std::is_same_v<Value, double>) {
    field = ReadNumber(object[key]);
  } else {
    field = object[key].get<Value>();
  }
}

Shard ReadShard(const Json& json) {
  Shard shard{Text(json.at("name")), json.at("shape").get<std::vector<int64_t>>()};
  ReadIfGiven<int>(json, "shard_rank", shard.shard_rank);
  ReadIfGiven<int>(json, "shard_world", shard.shard_world);
  ReadIfGiven<int>(json, "replicas", shard.replicas);
  ReadIfGiven<int64_t>(json, "elements", shard.elements);
  ReadIfGiven<bool>(json, "frozen", shard.frozen);
  return shard;
}

StepSettings ReadSettings(const Json& json) {
  const std::map<std::string, ReplicaCheck> checks = {
      {"error", ReplicaCheck::kError}, {"warn", ReplicaCheck::kWarn}, {"off", ReplicaCheck::kOff}};
  StepSettings settings;
  ReadIfGiven<double>(json, "max_norm", settings.max_norm);
  ReadIfGiven<double>(json, "epsilon", settings.epsilon);
  ReadIfGiven<double>(json, "loss_scale", settings.loss_scale);
  ReadIfGiven<int>(json, "loss_replicas", settings.loss_replicas);
  ReadIfGiven<int64_t>(json, "step", settings.step);
  ReadIfGiven<double>(json, "replica_tolerance", settings.replica_tolerance);
  if (json.contains("replica_check")) {
    settings.replica_check = checks.at(Text(json["replica_check"]));
  }
  return settings;
}

TensorView ReadView(const Json& json, std::vector<std::vector<char>>& buffers) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    if (Text(json.at("dtype")) != DTypeName(dtype)) continue;
    char* data = buffers.at(json.at("buffer").get<size_t>()).data();
    return {data + json.at("offset").get<size_t>() * ElementBytes(dtype),
            json.at("size").get<int64_t>(), dtype};
  }
  throw std::invalid_argument("unknown dtype in " + json.dump());
}

Json Write(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%a", value);
  return {{"float", text}};
}

Json Write(const std::string& text) { return text; }

template <typename Element>
Json Write(const std::vector<Element>& elements) {
  Json list = Json::array();
  for (const Element& element : elements) list.push_back(Write(element));
  return list;
}

Json Write(const Error& error) {
  return {{"kind", ErrorKindName(error.kind)}, {"message", error.message}, {"ranks", error.ranks}};
}

Json Write(const StepResult& result) {
  return {{"norm", Write(result.norm)},
          {"maximum", Write(result.maximum)},
          {"coefficient", Write(result.coefficient)},
          {"clipped", result.clipped},
          {"finite", result.finite},
          {"nonfinite_ranks", result.nonfinite_ranks},
          {"nonfinite_partition", result.nonfinite_partition},
          {"loss", Write(result.loss)},
          {"weight", Write(result.weight)},
          {"count", result.count},
          {"warning", result.warning}};
}

Reply ToReply(const absl::Status& status) { return status.ok() ? Reply(Json()) : Reply(status); }

template <typename Value>
Reply ToReply(const absl::StatusOr<Value>& value) {
  return value.ok() ? Reply(Write(*value)) : Reply(value.status());
}

class Puppet {
 public:
  // A command that makes no sense throws, which ends the process and so fails the test.
  void Obey(const Json& command) {
    buffers_.clear();
    for (const Json& hex : command.value("buffers", Json::array())) {
      const std::string bytes = absl::HexStringToBytes(Text(hex));
      buffers_.emplace_back(bytes.begin(), bytes.end());
    }
    const Reply reply = Call(Text(command.at("call")), command);
    Json line = {{"buffers", Json::array()}};
    if (reply.ok()) {
      line["value"] = *reply;
    } else if (const std::optional<Error> error = ErrorOf(reply.status())) {
      line["error"] = Write(*error);
    } else {
      throw std::logic_error("a status carries no Error: " + Describe(reply.status()));
    }
    for (const std::vector<char>& bytes : buffers_) {
      line["buffers"].push_back(absl::BytesToHexString({bytes.data(), bytes.size()}));
    }
    Print(std::move(line));
  }

 private:
  Reply Call(const std::string& call, const Json& command) {
    if (call == "connect") return Join(command);
    if (!job_) throw std::logic_error(call + " came before connect");
    if (call == "group") return OpenGroup(command);
    if (call == "measure" || call == "clip" || call == "finish_step") return Step(call, command);
    if (call == "set_key") {
      return ToReply(job_->SetKey(Text(command.at("key")), Text(command.at("value"))));
    }
    if (call == "get_key") {
      const std::chrono::milliseconds timeout(command.at("timeout_ms").get<int64_t>());
      return ToReply(job_->GetKey(Text(command.at("key")), timeout));
    }
    if (call == "rejoin") {
      const absl::Status status = command.contains("progress")
                                      ? job_->Rejoin(command["progress"].get<uint64_t>())
                                      : job_->Rejoin();
      return status.ok() ? Reply(Json(job_->epoch())) : Reply(status);
    }
    if (call == "about") {
      return Json{{"epoch", job_->epoch()},           {"rank", job_->rank()},
                  {"world_size", job_->world_size()}, {"holders", job_->holders()},
                  {"progress", job_->progress()},     {"ending", job_->ending()}};
    }
    if (call == "close") {
      job_->Close();
      return Json();
    }
    const bool named = command.contains("group");
    return CallGroup(named ? groups_.at(Text(command["group"])) : *job_, call, command);
  }

  Reply CallGroup(Group& group, const std::string& call, const Json& command) {
    const std::map<std::string, Reduction> reductions = {
        {"sum", Reduction::kSum}, {"max", Reduction::kMax}, {"min", Reduction::kMin}};
    const std::string tag = command.value("tag", "");
    if (call == "all_reduce") {
      const Reduction reduction = reductions.at(command.value("reduction", "sum"));
      return ToReply(group.AllReduce(ReadNumbers(command.at("values")), reduction, tag));
    }
    if (call == "all_gather") {
      return ToReply(group.AllGather(ReadNumbers(command.at("values")), tag));
    }
    if (call == "barrier") return ToReply(group.Barrier(tag));
    if (call == "abort") return ToReply(group.Abort(Text(command.at("reason"))));
    if (call != "declare") throw std::invalid_argument("unknown call " + call);

    std::vector<Shard> shards;
    for (const Json& shard : command.at("shards")) shards.push_back(ReadShard(shard));
    absl::StatusOr<Layout> layout = group.Declare(std::move(shards));
    if (!layout.ok()) return layout.status();
    layouts_.insert_or_assign(command.value("layout", ""), *std::move(layout));
    return Json();
  }

  Reply Join(const Json& command) {
    layouts_.clear();
    groups_.clear();
    job_.reset();
    JobOptions options{Text(command.at("address")), Text(command.at("job"))};
    ReadIfGiven<int>(command, "rank", options.rank);
    ReadIfGiven<int>(command, "world_size", options.world_size);
    ReadIfGiven<int>(command, "min_workers", options.min_workers);
    ReadIfGiven<int>(command, "max_workers", options.max_workers);
    ReadIfGiven<std::string>(command, "token", options.token);
    if (command.contains("timeout_ms")) {
      options.timeout = std::chrono::milliseconds(command["timeout_ms"].get<int64_t>());
    }
    options.on_failure = [](const Error& error) { Print({{"failure", Write(error)}}); };
    options.on_warning = [](const StallWarning& warning) { Print({{"warning", warning.message}}); };
    options.on_waiting = [](const std::string& what) { Print({{"waiting_for", what}}); };
    absl::StatusOr<Job> job = Connect(std::move(options));
    if (!job.ok()) return job.status();
    return Json(job_.emplace(*std::move(job)).epoch());
  }

  Reply OpenGroup(const Json& command) {
    const std::string name = Text(command.at("name"));
    const absl::StatusOr<Group> group =
        job_->OpenGroup(name, command.at("ranks").get<std::vector<int>>());
    if (!group.ok()) return group.status();
    groups_.insert_or_assign(name, *group);
    return Json{{"rank", group->rank()}, {"world_size", group->world_size()}};
  }

  Reply Step(const std::string& call, const Json& command) {
    std::vector<Gradient> gradients;
    for (const Json& json : command.at("gradients")) {
      gradients.push_back(
          {json.at("name").get_ref<const std::string&>(), ReadView(json.at("values"), buffers_)});
      if (json.contains("out")) gradients.back().out = ReadView(json["out"], buffers_);
    }
    Layout& layout = layouts_.at(command.value("layout", ""));
    const StepSettings settings = ReadSettings(command);
    if (call == "measure") return ToReply(layout.Measure(gradients, settings));
    if (call == "clip") return ToReply(layout.Clip(gradients, settings));
    LocalLoss loss;
    ReadIfGiven<double>(command, "loss_sum", loss.loss_sum);
    ReadIfGiven<double>(command, "weight", loss.weight);
    ReadIfGiven<int64_t>(command, "count", loss.count);
    return ToReply(layout.FinishStep(gradients, loss, settings));
  }

  std::optional<Job> job_;
  std::map<std::string, Group> groups_;
  std::map<std::string, Layout> layouts_;
  std::vector<std::vector<char>> buffers_;  // Of the current command, each its own allocation.
};

}  // namespace
}  // namespace gradcoord

int main() {
  gradcoord::Puppet puppet;
  for (std::string line; std::getline(std::cin, line);) puppet.Obey(nlohmann::json::parse(line));
}
