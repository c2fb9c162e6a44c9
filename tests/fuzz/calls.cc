#include "calls.h"

#include <bit>
#include <limits>

#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/repeated.h"

namespace gradcoord::fuzz {
namespace {

double ReadNumber(Input& input) {
  if (!input.OneIn(8)) return input.Pick({1.0, 2.0, 0.5, 1e308, 5e-324});
  return input.OneIn(2) ? std::bit_cast<double>(input.Word())
                        : std::numeric_limits<double>::infinity();
}

void ReadValues(Input& input, google::protobuf::RepeatedField<double>& values) {
  for (int count = input.Below(3); count > 0; --count) values.Add(ReadNumber(input));
  if (input.OneIn(64)) proto::Pad(&values, input.Pick({100, 4097}), 1);
}

void ReadSum(Input& input, v1::ExactSum& sum) {
  sum.set_negative(input.OneIn(32));
  sum.set_first_limb(input.OneIn(4) ? input.Below(71) : 34);
  for (int count = input.Below(3); count > 0; --count) sum.add_limbs(input.Word());
}

std::string ReadName(Input& input) {
  if (input.OneIn(16)) return std::string(input.Pick({0, 256, 257, 1025}), '\n');
  return input.Pick({"a", "b", "w0"});
}

void ReadLoss(Input& input, v1::Loss& loss) {
  ReadSum(input, *loss.mutable_sum());
  ReadSum(input, *loss.mutable_weight());
  for (int count = input.OneIn(32) ? 65 : input.Pick({0, 0, 0, 1, 2}); count > 0; --count) {
    v1::Loss::Term& term = *loss.add_terms();
    term.set_name(count > 2 ? std::to_string(count) : ReadName(input));
    if (count > 2) continue;
    ReadSum(input, *term.mutable_sum());
    ReadSum(input, *term.mutable_weight());
    term.set_nonfinite(ReadNumber(input));
  }
  if (!input.OneIn(4)) return;
  loss.set_nonfinite(ReadNumber(input));
  loss.set_count(static_cast<int64_t>(input.Word() >> input.Below(2)));
  loss.set_microbatches(static_cast<int64_t>(input.Word() >> input.Below(2)));
}

void ReadDeclare(Input& input, const Caller& caller, v1::Declare& declare) {
  const int rank = caller.rank;
  const int size = caller.world_size;
  for (int index = input.Below(3); index >= 0; --index) {
    const std::string name = "w" + std::to_string(index);
    const Shard copied{name, {6}, 0, 1, size};
    const Shard split{name, {6}, rank, size};
    const Shard mixed =
        rank == 0 ? Shard{name, {6}, 0, 1, 2} : Shard{name, {6}, rank - 1, size - 1, 2};
    Shard shard = input.Pick({copied, copied, split, mixed});
    // Read by every rank, and obeyed by at most one.
    const bool odd = input.Below(16) == rank;
    const int field = input.Below(7);
    const int value = input.Pick({0, 1, 2, 3, 65536, -1});
    if (odd && field == 0) continue;
    if (odd && field == 1) shard.shard_rank = value;
    if (odd && field == 2) shard.shard_world = value;
    if (odd && field == 3) shard.replicas = value;
    if (odd && field == 4) shard.elements = value;
    if (odd && field == 5) shard.shape.push_back(value);
    if (odd && field == 6) shard.frozen = true;
    proto::Encode(shard, *declare.add_shards());
  }
}

void ReadSums(Input& input, google::protobuf::RepeatedField<double>& sums) {
  proto::Pad(&sums, input.OneIn(32) ? 3 : sketch::kBuckets);
  sums[input.Below(3)] = ReadNumber(input);
}

void ReadChecks(Input& input, v1::Step& step) {
  step.set_checksum(input.Below(2));
  step.add_unused(input.Below(2));
  if (!input.OneIn(32)) step.add_unused_holders(input.Below(4));
  v1::Balance& balance = *step.mutable_balance();
  balance.set_sets(~uint32_t{0});
  balance.set_terms(input.Word());
  balance.set_warn(input.OneIn(2));
  v1::Balance::Total& total = *balance.add_totals();
  total.set_set(input.OneIn(32) ? sketch::kBalanceSets : sketch::BalanceSetOf("w0"));
  total.set_variance(ReadNumber(input));
  ReadSums(input, *total.mutable_gap());
}

void ReadReports(Input& input, const Caller& caller, v1::Step& step) {
  step.mutable_work()->set_role(input.Below(4) == caller.rank ? 1 : 0);
  for (int count = input.Below(12); count > 0; --count) {
    step.mutable_work()->add_phase_us(input.Word() >> caller.rank);
  }
  if (input.OneIn(2)) step.set_number(static_cast<int64_t>(input.Word() >> input.Below(2)));
  step.set_rehearsal(input.OneIn(8));
  if (input.OneIn(2)) return;
  v1::Origin& origin = *step.mutable_origin();
  origin.add_ranks(input.Pick({0, 99, -1}));
  origin.set_microbatch(static_cast<int64_t>(input.Word()));
  origin.set_parameter(std::string(input.Pick({0, 2, 300, 5000}), '\n'));
  origin.set_place(static_cast<v1::Origin::Place>(input.Below(6) - 1));
  origin.set_depth(static_cast<uint32_t>(input.Word()) + input.Below(2) * caller.rank);
}

void ReadWeights(Input& input, const Caller& caller, v1::Weights& weights) {
  for (int count = input.Pick({1, 2, 2, 0, 65}); count > 0; --count) {
    v1::Weights::Term& term = *weights.add_terms();
    term.set_name(count > 2 ? std::to_string(count) : ReadName(input));
    term.set_weight(count > 2 ? 1 : ReadNumber(input));
    if (count == 1 && input.Below(8) == caller.rank) term.set_name("odd");
  }
}

void ReadMatches(Input& input, const Caller& caller, v1::Matches& matches) {
  const auto pattern = [&] {
    return input.OneIn(16) ? input.Word() : input.Below(2) + caller.rank;
  };
  matches.add_patterns(static_cast<uint32_t>(pattern()));
  for (int count = input.Below(3); count > 0; --count) {
    v1::Matches::Partition& partition = *matches.add_partitions();
    partition.set_name(ReadName(input));
    partition.add_patterns(static_cast<uint32_t>(pattern()));
  }
}

void ReadGroups(Input& input, const Caller& caller, v1::Step& step) {
  v1::GroupSums& groups = *step.mutable_groups();
  groups.set_fingerprint(input.Below(32) == caller.rank ? 1 : 0);
  groups.set_norms(input.OneIn(16) ? static_cast<uint32_t>(input.Word()) : input.Below(3));
  ReadValues(input, *groups.mutable_limits());
  for (int count = input.Below(3); count > 0; --count) {
    v1::GroupSums::Sum& sum = *groups.add_sums();
    sum.set_group(input.Pick({0, 0, 1, 3, -1}));
    sum.set_replicas(input.OneIn(8) ? input.Below(3) : step.squares(0).replicas());
    ReadSum(input, *sum.mutable_squares());
    if (input.OneIn(8)) sum.set_nonfinite(ReadNumber(input));
  }
  step.set_veto(input.Below(32) == caller.rank);
}

void ReadSpikes(Input& input, const Caller& caller, v1::Step& step) {
  v1::SkipSpikes& skip = *step.mutable_settings()->mutable_skip();
  skip.set_window(input.OneIn(8) ? input.Pick({1024, 1025, 3, -1}) : 4);
  skip.set_sigmas(ReadNumber(input));
  skip.set_patience(input.OneIn(8) ? input.Pick({0, 1, -1}) : 8);
  v1::SpikeHistory& history = *step.mutable_spikes();
  const int count = input.OneIn(8) ? input.Pick({0, 1024, 1025}) : 4;
  history.set_steps(input.OneIn(8) ? static_cast<int64_t>(input.Word() >> input.Below(2))
                                   : count + caller.rank);
  proto::Pad(history.mutable_norms(), count, input.OneIn(2) ? 5e-324 : ReadNumber(input));
  proto::Pad(history.mutable_skipped(), input.OneIn(32) ? 1 : count, input.OneIn(8));
}

void ReadStep(Input& input, const Caller& caller, v1::Step& step) {
  step.set_mode(input.Pick({v1::STEP_MODE_FINISH, v1::STEP_MODE_CLIP, v1::STEP_MODE_MEASURE}));
  step.set_layout(caller.layout.layout());
  StepSettings settings;
  if (input.OneIn(3)) {
    settings = {.max_norm = ReadNumber(input),
                .epsilon = ReadNumber(input),
                .loss_scale = ReadNumber(input),
                .loss_replicas = input.Pick({1, 1, 2, 4}),
                .replica_check = static_cast<ReplicaCheck>(input.Below(4)),
                .replica_tolerance = ReadNumber(input)};
  }
  proto::Encode(settings, *step.mutable_settings());
  if (input.OneIn(8)) step.mutable_settings()->set_divisor(static_cast<int64_t>(input.Word()));
  v1::Step::Squares& squares = *step.add_squares();
  squares.set_replicas(input.Pick({caller.world_size, caller.world_size, 1, 2}));
  ReadSum(input, *squares.mutable_sum());
  step.set_maximum(ReadNumber(input));
  step.set_nonfinite_partition("w0");
  step.set_sketch(input.Word());
  if (input.OneIn(2)) ReadChecks(input, step);
  if (input.OneIn(2)) ReadReports(input, caller, step);
  if (input.OneIn(4)) ReadGroups(input, caller, step);
  if (input.OneIn(3)) ReadSpikes(input, caller, step);
  ReadLoss(input, *step.mutable_loss());
}

void ReadScope(Input& input, const Caller& caller, v1::AgreeScope& scope) {
  for (int index = 0, count = input.Below(4); index < count; ++index) {
    v1::AgreeScope::Record& record = *scope.add_records();
    record.set_kind(input.Below(32) == caller.rank ? "all_to_all" : "all_gather");
    record.set_needed(input.Below(4) == caller.rank);
    if (input.OneIn(2)) record.add_inputs(index - input.Pick({1, 1, 2, 0}));
  }
}

}  // namespace

void ReadCall(Input& input, const Caller& caller, v1::Contribution& contribution) {
  if (input.OneIn(16)) contribution.set_tag(std::string(input.Pick({1, 256, 257}), '\x01'));
  switch (input.Below(20)) {
    case 0:
      contribution.mutable_barrier();
      return;
    case 1:
      contribution.mutable_all_reduce()->set_reduction(static_cast<v1::Reduction>(input.Below(5)));
      return ReadValues(input, *contribution.mutable_all_reduce()->mutable_values());
    case 2:
      return ReadValues(input, *contribution.mutable_all_gather()->mutable_values());
    case 3:
      return ReadFailure(input, *contribution.mutable_failure());
    case 4:
      return ReadLoss(input, *contribution.mutable_complete_loss()->mutable_loss());
    case 5:
      return ReadScope(input, caller, *contribution.mutable_agree_scope());
    case 6:
    case 7:
      return ReadDeclare(input, caller, *contribution.mutable_declare());
    case 8:
      return ReadWeights(input, caller, *contribution.mutable_announce_weights());
    case 9:
      return ReadMatches(input, caller, *contribution.mutable_match_groups());
    default:
      if (caller.layout.layout() == 0 && !input.OneIn(8)) {
        return ReadDeclare(input, caller, *contribution.mutable_declare());
      }
      return ReadStep(input, caller, *contribution.mutable_step());
  }
}

void ReadFailure(Input& input, v1::Failure& failure) {
  failure.set_kind(static_cast<v1::ErrorKind>(input.OneIn(2) ? input.Below(16) : 0));
  failure.set_reason(std::string(input.Pick({0, 8, 3000}), input.Pick({'.', '\n'})));
  failure.set_source(static_cast<v1::Failure::Source>(input.Below(4)));
}

void ReadHeartbeat(Input& input, const Caller& caller, v1::Heartbeat& heartbeat) {
  if (input.OneIn(2)) heartbeat.set_stack(std::string(input.Pick({0, 9, 4096, 4097}), '\x01'));
  v1::Progress& progress = *heartbeat.mutable_progress();
  progress.set_step(static_cast<int64_t>(input.Word()));
  progress.set_phase(static_cast<v1::Phase>(input.Below(12) - 1));
  progress.set_phase_us(static_cast<int64_t>(input.Word() >> input.Below(2)));
  progress.set_moves(input.Below(2));
  for (int group = input.Pick({0, 1, 1, 200}); group > 0; --group) {
    (*progress.mutable_entered())[std::to_string(group)] = caller.rank;
  }
  const bool is_behind = input.Below(5) == caller.rank;
  const bool is_odd = input.Below(8) == caller.rank;
  v1::EngineWait& wait = *progress.mutable_wait();
  wait.set_group(input.Pick({"1", "", "\n"}));
  for (int count = input.Below(3); count > 0; --count) wait.add_ranks(input.Below(6) - 1);
  if (input.OneIn(16)) proto::Pad(wait.mutable_ranks(), input.Pick({1024, 17000}), 1);
  wait.set_number(input.Word());
  wait.set_call(is_odd ? std::string(300, '\x01') : "all_reduce");
  wait.set_between_steps(input.OneIn(4));
  if (is_behind) progress.clear_wait();
}

void ReadShardSums(Input& input, const Caller& caller, v1::ShardSums& sums) {
  for (int i = input.OneIn(32) ? -1 : 0; i < caller.layout.sketch_weights_size(); ++i) {
    sums.add_mantissas(input.Word());
    sums.add_exponents(input.OneIn(4) ? input.Pick({-4096, -2000, 2000, 4096, 4097}) : 0);
  }
  if (input.OneIn(2)) return;
  for (int i = 0; i < sums.mantissas_size(); ++i) {
    sums.add_checksums(input.Below(4));
    sums.add_orders(input.Below(2));
    proto::Pad(sums.mutable_directions(), (i + 1) * sketch::kBuckets, ReadNumber(input));
  }
  sums.set_identical(input.OneIn(2));
  sums.set_balances_left_out(input.OneIn(32));
  v1::PartitionBalance& part = *sums.add_balances();
  part.set_name("w0");
  part.set_variance(ReadNumber(input));
  part.set_other_ratio(ReadNumber(input));
  ReadSums(input, *part.mutable_produced());
  ReadSums(input, *part.mutable_arrived());
}

}  // namespace gradcoord::fuzz
