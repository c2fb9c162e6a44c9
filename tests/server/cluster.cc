#include "server/cluster.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

Worker::Worker(Cluster& cluster, const v1::Join& identity, Time timeout)
    : rank(identity.rank()),
      reporter(cluster.watched, [&cluster] { return cluster.now(); }),
      session(identity, "coordinator:7000", timeout, {}, false, &reporter),
      cluster_(cluster) {}

void Worker::Join(std::optional<uint64_t> progress) {
  session.Join(cluster_.now_, progress);
  Begin();
}

void Worker::Call(v1::Contribution contribution, const std::string& group,
                  client::ShardSumSource shard_sums) {
  contribution.mutable_round()->set_group(group);
  session.Contribute(std::move(contribution), std::move(shard_sums), cluster_.now_);
  Begin();
}

void Worker::Open(const std::string& group, const std::vector<int>& ranks) {
  v1::Contribution contribution;
  contribution.mutable_open_group()->mutable_ranks()->Assign(ranks.begin(), ranks.end());
  Call(contribution, group);
}

void Worker::Declare(std::vector<Shard> shards) {
  shards_ = std::move(shards);
  v1::Contribution contribution;
  v1::Declare& declare = *contribution.mutable_declare();
  for (const Shard& shard : shards_) proto::Encode(shard, *declare.add_shards());
  Call(std::move(contribution));
}

void Worker::Step(const std::vector<std::vector<double>>& gradients, const StepSettings& settings) {
  v1::Contribution contribution;
  v1::Step& step = *contribution.mutable_step();
  step.set_mode(v1::STEP_MODE_MEASURE);
  step.set_layout(layout_.layout());
  proto::Encode(settings, *step.mutable_settings());
  GradientTotals totals;
  v1::ShardSums sums;
  for (size_t i = 0; i < gradients.size(); ++i) {
    ExactSum squares;
    for (const double value : gradients[i]) {
      step.set_maximum(Maximum(step.maximum(), std::abs(value)));
      std::isfinite(value) ? squares.AddSquare(value)
                           : step.set_nonfinite_partition(shards_[i].name);
    }
    totals.SquaresFor(shards_[i].replicas).Add(squares);
    if (!IsCompared(shards_[i])) continue;
    const uint64_t weight = layout_.sketch_weights(sums.mantissas_size());
    step.set_sketch(sketch::Add(step.sketch(), sketch::Multiply(weight, sketch::Residue(squares))));
    sums.add_mantissas(squares.Magnitude().mantissa());
    sums.add_exponents(squares.Magnitude().exponent());
  }
  for (const CopiedSum& term : totals.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
  Call(std::move(contribution), "", [this, sums](v1::ShardSums& out) {
    ++inquiries;
    out.MergeFrom(sums);
  });
}

void Worker::Finish(const std::function<void(v1::Step&)>& edit) {
  v1::Contribution contribution;
  v1::Step& step = *contribution.mutable_step();
  step.set_mode(v1::STEP_MODE_FINISH);
  step.set_layout(layout_.layout());
  step.mutable_work();
  proto::Encode(StepSettings(), *step.mutable_settings());
  LossTotals loss;
  loss.Add(1.0, 1.0, 1);
  proto::Encode(loss, *step.mutable_loss());
  if (edit) edit(step);
  Call(std::move(contribution));
}

void Worker::SetKey(const std::string& key, const std::string& value) {
  session.RequestKey(key, value, {}, cluster_.now_);
  Begin();
}

void Worker::GetKey(const std::string& key, Time timeout) {
  session.RequestKey(key, std::nullopt, timeout, cluster_.now_);
  Begin();
}

void Worker::Leave(std::optional<v1::Failure> failure) {
  session.Leave(cluster_.now_, std::move(failure));
  Begin();
}

std::vector<v1::CoordinatorMessage> Worker::Inject(const v1::WorkerMessage& message) {
  cluster_.coordinator.OnMessage(stream_.value(), message, cluster_.now_);
  cluster_.Route();
  std::vector<v1::CoordinatorMessage> replies;
  replies.reserve(inbox_.size());
  for (const server::Message& reply : inbox_) replies.push_back(*reply);
  cluster_.Settle();
  return replies;
}

void Worker::BreakStream() {
  cluster_.coordinator.OnClose(*std::exchange(stream_, std::nullopt), cluster_.now_);
  inbox_.clear();
  session.OnStreamClosed("connection reset", cluster_.now_);
  cluster_.ready_.push_back(this);
  cluster_.Settle();
}

void Worker::Kill() {
  frozen = true;
  if (stream_) BreakStream();
}

std::vector<double> Worker::values() const {
  if (!ok()) return {};
  return {answer->result.values().values().begin(), answer->result.values().values().end()};
}

std::vector<int> Worker::holders() const {
  std::vector<int> ranks;
  for (const v1::RankRange& range : joined().holders()) {
    for (int holder = range.first(); holder <= range.last(); ++holder) ranks.push_back(holder);
  }
  return ranks;
}

void Worker::Begin() {
  answer.reset();
  cluster_.ready_.push_back(this);
  cluster_.Settle();
}

// Handles at most one message, and returns whether there may be more to do.
bool Worker::Pump() {
  using Kind = client::Session::Action::Kind;
  if (frozen) return false;
  const Time now = cluster_.now_;
  if (!inbox_.empty()) {
    session.OnMessage(*inbox_.front(), now);
    inbox_.pop_front();
  }
  session.OnTick(now);
  const client::Session::Output output = std::exchange(session.output(), {});
  for (const auto& [kind, message] : output.actions) {
    if (kind == Kind::kOpen) {
      ++streams_opened;
      if (unreachable) {
        session.OnStreamClosed("connection refused", now);
        break;
      }
      stream_ = ++cluster_.last_id_;
      cluster_.streams_[*stream_] = this;
      cluster_.coordinator.OnOpen(*stream_, now);
    } else if (kind == Kind::kClose) {
      cluster_.coordinator.OnClose(*std::exchange(stream_, std::nullopt), now);
      inbox_.clear();
    } else {
      if (message->has_contribution()) last_call = *message;
      if (message->has_heartbeat()) last_heartbeat = message->heartbeat();
      cluster_.coordinator.OnMessage(*stream_, *message, now);
    }
  }
  failures.insert(failures.end(), output.failures.begin(), output.failures.end());
  warnings.insert(warnings.end(), output.warnings.begin(), output.warnings.end());
  looks.insert(looks.end(), output.looks.begin(), output.looks.end());
  if (auto taken = session.TakeAnswer()) answer.emplace(*taken);
  if (answer && answer->result.has_declared()) layout_ = answer->result.declared();
  return !inbox_.empty();
}

Cluster::Cluster(const server::Config& config, bool stored, std::optional<size_t> max_record_bytes)
    : coordinator(config), config_(config), max_record_bytes_(max_record_bytes) {
  if (stored) leadership_.emplace().set_store(7);
  Boot();
}

void Cluster::Boot() {
  std::destroy_at(&coordinator);
  if (leadership_) leadership_->set_term(leadership_->term() + 1);
  std::construct_at(&coordinator, config_, leadership_, max_record_bytes_);
  for (const auto& [name, record] : store)
    EXPECT_EQ(coordinator.Restore(record, now_), std::nullopt);
}

void Cluster::Restart() {
  Boot();
  for (const auto& [stream, worker] : std::exchange(streams_, {})) {
    if (worker->stream_ != stream) continue;
    worker->stream_.reset();
    worker->inbox_.clear();
    worker->deaf = false;
    worker->session.OnStreamClosed("connection reset", now_);
    ready_.push_back(worker);
  }
  Settle();
}

Worker& Cluster::AddToPool(int min_workers, int max_workers, const std::string& name,
                           int multiple_of) {
  v1::Join identity = Identity(0, 0, name);
  identity.set_min_workers(min_workers);
  identity.set_max_workers(max_workers);
  identity.set_multiple_of(multiple_of);
  return Add(identity, std::chrono::hours(1));
}

v1::Join Cluster::Identity(int rank, int world_size, const std::string& name) {
  v1::Join join;
  join.set_job(name);
  join.set_rank(rank);
  join.set_world_size(world_size);
  join.set_incarnation(++last_id_);
  join.set_host("node" + std::to_string(rank));
  join.set_pid(100 + rank);
  return join;
}

Job& Cluster::Start(int world_size, const std::string& name, const std::string& host) {
  Job& job = jobs_.emplace_back();
  for (int rank = 0; rank < world_size; ++rank) {
    v1::Join identity = Identity(rank, world_size, name);
    identity.set_host(host + std::to_string(rank));
    job.emplace_back(*this, identity, minutes(5)).Join();
  }
  EXPECT_TRUE(AllOk(job));
  return job;
}

Job& Cluster::StartWithLayout(int world_size) {
  Job& job = Start(world_size);
  for (Worker& worker : job) worker.Declare({{"w", {world_size}, worker.rank, world_size}});
  return job;
}

Worker& Cluster::Add(const v1::Join& identity, Time timeout) {
  Worker& worker = jobs_.emplace_back().emplace_back(*this, identity, timeout);
  worker.Join();
  return worker;
}

Worker& Cluster::Add(int rank, int world_size, const std::string& name) {
  return Add(Identity(rank, world_size, name));
}

std::vector<v1::CoordinatorMessage> Cluster::SendOnNewStream(const v1::WorkerMessage& message) {
  const server::StreamId stream = ++last_id_;
  coordinator.OnOpen(stream, now_);
  coordinator.OnMessage(stream, message, now_);
  std::vector<v1::CoordinatorMessage> replies;
  for (const server::Output::Send& send : coordinator.output().sends) {
    if (send.stream == stream) replies.push_back(*send.message);
  }
  Settle();
  return replies;
}

void Cluster::Wait(Time duration, Time tick) {
  for (const Time end = now_ + duration; now_ < end;) {
    now_ += tick;
    for (Job& job : jobs_) {
      for (Worker& worker : job) ready_.push_back(&worker);
    }
    Settle();
    coordinator.OnTick(now_);
    Settle();
  }
}

v1::JobStatus Cluster::Status(const std::string& name) const {
  v1::StatusRequest request;
  request.set_job(name);
  const v1::StatusReply reply = coordinator.Status(request, now_);
  return reply.jobs().empty() ? v1::JobStatus() : reply.jobs(0);
}

void Cluster::Route() {
  while (!coordinator.output().writes.empty()) {
    for (const auto& [job, record, age] : std::exchange(coordinator.output().writes, {})) {
      ++writes;
      if (!store_failure && record) store[job] = *record;
      if (!store_failure && !record) store.erase(job);
      coordinator.OnStored(job, store_failure, now_);
    }
  }
  const server::Output output = std::exchange(coordinator.output(), {});
  events.insert(events.end(), output.events.begin(), output.events.end());
  for (const auto& [stream, message] : output.sends) {
    const auto found = streams_.find(stream);
    if (found == streams_.end() || found->second->stream_ != stream || found->second->deaf) {
      continue;
    }
    found->second->inbox_.push_back(message);
    ready_.push_back(found->second);
  }
}

void Cluster::Settle() {
  for (Route(); !ready_.empty(); Route()) {
    Worker* worker = ready_.front();
    ready_.pop_front();
    if (worker->Pump()) ready_.push_back(worker);
  }
}

v1::Contribution Barrier(const std::string& tag) {
  v1::Contribution contribution;
  contribution.mutable_barrier();
  contribution.set_tag(tag);
  return contribution;
}

v1::Contribution Sum(const std::vector<double>& values, const std::string& tag) {
  v1::Contribution contribution;
  contribution.mutable_all_reduce()->set_reduction(v1::REDUCTION_SUM);
  contribution.mutable_all_reduce()->mutable_values()->Assign(values.begin(), values.end());
  contribution.set_tag(tag);
  return contribution;
}

v1::Contribution Max(const std::vector<double>& values) {
  v1::Contribution contribution = Sum(values);
  contribution.mutable_all_reduce()->set_reduction(v1::REDUCTION_MAX);
  return contribution;
}

v1::Contribution Gather(const std::vector<double>& values) {
  v1::Contribution contribution;
  contribution.mutable_all_gather()->mutable_values()->Assign(values.begin(), values.end());
  return contribution;
}

v1::Contribution Abort(const std::string& reason) {
  v1::Contribution contribution;
  proto::SetFailure(contribution, ErrorKind::kArgument, reason);
  return contribution;
}

AssertionResult Is(const Error& error, const Expected& expected) {
  const auto wrong = [&](const std::string& what) {
    return AssertionFailure() << "expected " << what << ", but got " << ErrorKindName(error.kind)
                              << " for " << FormatRanks(error.ranks) << ": " << error.message;
  };
  if (error.kind != expected.kind) return wrong(ErrorKindName(expected.kind));
  if (error.ranks != expected.ranks) return wrong(FormatRanks(expected.ranks));
  if (error.message.size() > limits::kErrorBytes) return wrong("a message that fits a screen");
  for (const std::string& fact : expected.facts) {
    if (error.message.find(fact) == std::string::npos) return wrong(Quote(fact));
  }
  return AssertionSuccess();
}

AssertionResult Is(const v1::Error& error, const Expected& expected) {
  return Is(proto::Decode(error), expected);
}

AssertionResult Failed(const Worker& worker, const Expected& expected) {
  if (worker.waiting()) return AssertionFailure() << "rank " << worker.rank << " still waits";
  if (worker.ok()) return AssertionFailure() << "rank " << worker.rank << " got no error";
  return Is(*worker.answer->error, expected);
}

AssertionResult AllFailed(const Job& job, const Expected& expected) {
  AssertionResult first = Failed(job[0], expected);
  if (!first) return first;
  for (const Worker& worker : job) {
    if (worker.waiting() || worker.answer->error != job[0].answer->error) {
      return AssertionFailure() << "rank " << worker.rank << " did not get rank 0's error";
    }
  }
  return first;
}

AssertionResult AllOk(const Job& job) {
  for (const Worker& worker : job) {
    if (worker.ok()) continue;
    return AssertionFailure() << "rank " << worker.rank << ": "
                              << (worker.waiting() ? "still waits" : worker.answer->error->message);
  }
  return AssertionSuccess();
}

AssertionResult CarriesOn(Job& job) {
  for (Worker& worker : job) worker.Call(Sum({1}));
  AssertionResult ok = AllOk(job);
  if (!ok || job[0].values() == std::vector{static_cast<double>(job.size())}) return ok;
  return AssertionFailure() << "the sum is wrong";
}

}  // namespace gradcoord::test
