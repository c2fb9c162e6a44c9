#include "ledger.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "sim/answers.h"

namespace gradcoord::sim {
namespace {

using std::to_string;

bool IsHolder(const v1::Joined& joined, int rank) {
  return std::any_of(joined.holders().begin(), joined.holders().end(),
                     [&](const auto& run) { return run.first() <= rank && rank <= run.last(); });
}

}  // namespace

bool Ledger::Untroubled(const Account& account) const {
  const Epoch& epoch = epochs_.at(account.formation);
  return !site_.excused() &&
         std::none_of(epoch.members.begin(), epoch.members.end(),
                      [](const auto& member) { return member.second->may_blame; });
}

void Ledger::OnAnnounced(Account& account, const Roster& roster, int rank, uint64_t term) {
  const auto [entry, added] = epochs_.try_emplace(roster.formation);
  Epoch& epoch = entry->second;
  if (added) Open(epoch, roster);
  if (!epoch.members.emplace(rank, &account).second) return;

  const int size = roster.joined.world_size();
  if (size < course_.min_workers || size > course_.max_workers || size % course_.multiple_of != 0) {
    Violate(account, "is in an epoch of " + to_string(size));
  }
  const bool survivor = IsSurvivor(account, term);
  account.announced = roster.formation;
  CheckDrains(account, epoch, rank, survivor && account.formation + 1 == roster.formation);
  if (survivor && account.formation + 1 != roster.formation && !site_.excused()) {
    if (MayBeDrained(account.host)) return CheckHolder(account, epoch, rank, false, term);
    // Only to make the size fit, and never for a worker that had no state.
    const v1::Joined& without = epochs_.at(account.formation + 1).roster->joined;
    if (course_.multiple_of > 1 &&
        (!account.state || IsHolder(without, without.world_size() - 1))) {
      schedule_.Count("outcome: a survivor became a spare");
      return CheckHolder(account, epoch, rank, false, term);
    }
    return Violate(account, "was left out of an epoch");
  }
  const bool direct = survivor && account.formation + 1 == roster.formation;
  CheckHolder(account, epoch, rank, direct, term);
  if (direct) CheckAgreement(account, epoch);
}

void Ledger::OnJoined(Account& account, const Roster& roster, int rank) {
  account.formation = roster.formation;
  account.rank = rank;
  account.term = 0;
  account.evicted = account.ending = false;
  if (epochs_.at(roster.formation).from_checkpoint) {
    account.state = epochs_.at(roster.formation).start;
  } else if (!IsHolder(roster.joined, rank)) {
    account.state.reset();
  }
}

void Ledger::OnCall(const Account& account, int index, bool leaving) {
  Round& round = epochs_.at(account.formation).rounds[index];
  ++round.callers;
  round.leaving = round.leaving || leaving;
  for (const Account* other : arrived_) {
    if (other->announced == 0) round.newcomers.insert(other);
  }
  for (const auto& [rank, member] : epochs_.at(account.formation).members) {
    round.draining = round.draining || DrainedIn(*member);
  }
}

void Ledger::OnDrain(const std::string& host, uint64_t epoch, bool stored) {
  std::optional<uint64_t>& since = drains_[host];
  if (stored && !since) since = epoch;
}

void Ledger::OnResult(Account& account, int index, const test::Answer& answer, uint64_t term) {
  Epoch& epoch = epochs_.at(account.formation);
  const auto violate = [&](const std::string& what) {
    Violate(account,
            "call " + to_string(index) + " " + what + ": " + answer.result.ShortDebugString());
  };
  if (!IsRight(epoch.plan, account.formation, index, account.rank, answer)) violate("is wrong");
  const Op op = epoch.plan.program[index].op;
  if (op < Op::kOpen) return;
  Round& round = epoch.rounds[index];
  if (round.callers != epoch.plan.Members(index).size()) violate("ended before all had made it");
  if (!round.heard.empty() && round.answer != Shared(answer)) violate("has two answers");
  if (!round.heard.empty() && round.heard.begin()->second != term) {
    schedule_.Count("outcome: a result outlived its coordinator");
    for (const auto& [rank, from] : round.heard) {
      if (from != term && epoch.members.at(rank)->harm_ends == Time::max()) {
        schedule_.Count("outcome: a result outlived its coordinator and a rank that had it");
      }
    }
  }
  const bool ending = answer.result.ending();
  if (op == Op::kStep) account.ending = ending;
  if (ending != account.ending || (op == Op::kStep && !MayEnd(epoch, round, ending))) {
    violate("is wrong about the epoch's end");
  }
  if (index == epoch.restored_at && !account.state) account.state = epoch.start;
  if (op == Op::kStep) Apply(account, round, answer.result);
  round.answer = Shared(answer);
  round.heard[account.rank] = term;
}

void Ledger::OnError(const Account& account, const Error& error) {
  schedule_.Count(ErrorKindName(error.kind));
  Epoch& epoch = epochs_.at(account.formation);
  const auto to_blame = [&](int rank) {
    const auto member = epoch.members.find(rank);  // Absent if it was gone before it was told.
    return member == epoch.members.end() || member->second->may_blame ||
           epoch.failed.contains(rank);
  };
  const bool named = error.ranks.empty()
                         ? account.may_blame
                         : std::all_of(error.ranks.begin(), error.ranks.end(), to_blame);
  bool explained = error.kind == ErrorKind::kMembershipChanged && (named || site_.excused());
  if (error.kind == ErrorKind::kUnavailable) explained = account.may_blame;
  // In a job of fixed size, a rank that closes has left early, perhaps without setting its key.
  if (!course_.elastic && error.kind == ErrorKind::kOrder) explained = named;
  if (!course_.elastic && error.message.find("set the key") != std::string::npos) {
    explained = to_blame((account.rank + 1) % epoch.plan.world_size);
  }
  if (!explained) {
    Violate(account, "got an error that nothing explains: " + Describe(error));
  }
  epoch.failed.insert(account.rank);
}

void Ledger::Violate(const Account& account, const std::string& what) {
  schedule_.Violate(account.name + ", rank " + to_string(account.rank) + " of formation " +
                    to_string(account.formation) + ": " + what);
}

void Ledger::Open(Epoch& epoch, const Roster& roster) {
  const v1::Joined& joined = roster.joined;
  epoch.roster = &roster;
  // A holder that has been a spare may be behind it.
  epoch.from_checkpoint = joined.holders().empty() ||
                          (course_.multiple_of > 1 && checkpoint_.steps > joined.progress());
  if (joined.no_fresh_start().kind() == v1::ERROR_KIND_FINISHED) {
    schedule_.Count("outcome: latecomers were told not to start afresh");
    if (!finished()) schedule_.Violate(course_.name + " is said to have finished");
  }
  for (const Account* each : arrived_) {
    if (joined.holders().empty() && each->state && each->formation + 1 == roster.formation &&
        !each->harm_ends && !each->has_left && !site_.excused() && !finished()) {
      Violate(*each, "has the state, but the next epoch has no holder");
    }
  }
  if (epoch.from_checkpoint) {
    if (checkpoint_.steps > 0) schedule_.Count("outcome: resumed from a checkpoint");
    epoch.start = checkpoint_;
  }
  Plan& plan = epoch.plan = {.name = course_.name, .world_size = joined.world_size()};
  plan.groups.assign(2, std::vector<int>(plan.world_size));
  std::iota(plan.groups[0].begin(), plan.groups[0].end(), 0);
  plan.groups[1].assign(plan.groups[0].begin() + plan.world_size / 3, plan.groups[0].end());
  plan.program = {{Op::kSetKey}, {Op::kGetKey}, {Op::kDeclare}, {Op::kOpen, 1}, {Op::kBarrier}};
  epoch.restored_at = static_cast<int>(plan.program.size()) - 1;
  for (uint64_t step = epoch.start ? epoch.start->steps : joined.progress(); step < course_.steps;
       ++step) {
    plan.program.push_back({Op::kStep});
    if (schedule_.OneIn(3)) plan.program.push_back({Op::kSum, schedule_.Between(0, 1)});
  }
}

// Whether it is sure to have been a member of its epoch until it asked for the next.
bool Ledger::IsSurvivor(const Account& account, uint64_t term) const {
  if (account.formation == 0 || account.announced != account.formation) return false;
  if (account.harm_ends && *account.harm_ends >= epochs_.at(account.formation).roster->since) {
    return false;
  }
  return !site_.excused() || (account.term == term && !account.evicted);
}

void Ledger::CheckHolder(const Account& account, Epoch& epoch, int rank, bool survivor,
                         uint64_t term) {
  const v1::Joined& joined = epoch.roster->joined;
  const std::string told = " in " + joined.ShortDebugString();
  if (!IsHolder(joined, rank)) {
    if (!account.state) return;
    // State from an older epoch, or from a job that a coordinator forgot, counts for nothing.
    const v1::Joined& last = epochs_.at(account.formation).roster->joined;
    const bool recent = last.run() == joined.run() && last.epoch() + 1 == joined.epoch() &&
                        account.formation + 1 == epoch.roster->formation && !finished();
    if (survivor || (recent && joined.holders().empty())) {
      Violate(account, "has the state, but not" + told);
    }
    if (account.evicted) schedule_.Count("outcome: an evicted worker came back as no holder");
    // With no store, and nobody harmed, all that counts is who has come furthest.
    if (course_.gentle && !site_.climate().stored && account.state->steps > joined.progress() &&
        recent) {
      Violate(account, "has newer state than the holders" + told);
    }
    return;
  }
  if (!account.state || account.state->steps != joined.progress()) {
    return Violate(account, "does not have the state that it is said to hold" + told);
  }
  if (epoch.from_checkpoint) return;
  if (epoch.start && epoch.start != account.state) Violate(account, "holds other state" + told);
  epoch.start = account.state;
  epoch.survivor_holds = epoch.survivor_holds || survivor;
  // An eviction that was never stored ends with its coordinator.
  epoch.evicted_holds =
      epoch.evicted_holds || (account.evicted && account.term == term && site_.climate().stored);
  if (epoch.survivor_holds && epoch.evicted_holds) Violate(account, "an evicted one holds" + told);
  if (!course_.elastic) schedule_.Count("outcome: a holder in a job of fixed size");
}

std::optional<uint64_t> Ledger::DrainedIn(const Account& account) const {
  const auto found = drains_.find(account.host);
  return found == drains_.end() || site_.excused() || finished() ? std::nullopt : found->second;
}

// A later epoch takes a drained worker only for state that no other survivor has.
void Ledger::CheckDrains(const Account& account, Epoch& epoch, int rank, bool survivor) {
  const v1::Joined& joined = epoch.roster->joined;
  if (DrainedIn(account).value_or(UINT64_MAX) < joined.epoch()) {
    schedule_.Count("outcome: a drained worker stayed to hand over the state");
    if (!account.state) Violate(account, "was drained, but is taken with no state");
    epoch.has_drained = true;
  }
  epoch.undrained_holds |= survivor && IsHolder(joined, rank) && !MayBeDrained(account.host);
  if (epoch.has_drained && epoch.undrained_holds) Violate(account, "is beside a drained worker");
  if (rank == 0 && site_.struck() && !epoch.has_drained &&
      std::ranges::any_of(arrived_, [&](const Account* each) { return !!DrainedIn(*each); })) {
    schedule_.Count("outcome: an epoch formed after a drain and a coordinator's fault");
  }
}

// All survivors have a round's result, or none has.
void Ledger::CheckAgreement(const Account& account, Epoch& next) {
  const Epoch& last = epochs_.at(account.formation);
  uint64_t committed = 0;
  for (const auto& [index, round] : last.rounds) {
    if (last.plan.program[index].op < Op::kOpen || !last.plan.Includes(index, account.rank))
      continue;
    const bool heard = round.heard.contains(account.rank);
    if (heard && last.plan.program[index].group == 0) ++committed;
    if (!heard && !round.heard.empty() && last.plan.program[index].op == Op::kStep) {
      schedule_.Count("outcome: a step died with its coordinator and the ranks that had it");
    }
    for (const int other : next.survivors) {
      if (last.plan.Includes(index, other) && round.heard.contains(other) != heard) {
        Violate(account, "and rank " + to_string(other) + " differ on call " + to_string(index));
      }
    }
  }
  if (committed != next.roster->joined.committed_rounds()) {
    Violate(account, "has " + to_string(committed) + " rounds, but is told " +
                         next.roster->joined.ShortDebugString());
  }
  next.survivors.insert(account.rank);
}

// Whether a step may say so about the epoch's end.
bool Ledger::MayEnd(const Epoch& epoch, const Round& round, bool ending) const {
  if (round.leaving) return ending;
  // While too few others are left, the drained go on.
  const bool must_drain =
      round.draining && course_.gentle && !anybody_left_ && site_.climate().faults == 0;
  if (must_drain && ending) schedule_.Count("outcome: a drain ended the epoch");
  for (const auto& [rank, member] : epoch.members) {
    if (MayBeDrained(member->host)) return ending || !must_drain;
  }
  if (epoch.plan.world_size + course_.multiple_of > course_.max_workers) return !ending;
  const auto waits = [&](const Account* each) {
    return !each->may_blame && !MayBeDrained(each->host);
  };
  return ending || site_.climate().faults > 0 || finished() ||
         std::ranges::count_if(round.newcomers, waits) < course_.multiple_of;
}

void Ledger::Apply(Account& account, Round& round, const v1::Result& result) {
  State& state = account.state.value();
  state = {state.steps + 1, Mix(state.hash + std::bit_cast<uint64_t>(result.step().norm()))};
  if (!round.heard.empty()) {
    if (state != round.after) Violate(account, "has other state than its peers");
    return;
  }
  round.after = state;
  if (result.ending()) schedule_.Count("outcome: planned change");
  if (steps_done_.insert(state.steps).second) return;
  schedule_.Count("outcome: step repeated");
  if (course_.gentle && !site_.excused() && !finished()) {
    Violate(account, "repeats step " + to_string(state.steps) + ", though nobody was lost");
  }
}

}  // namespace gradcoord::sim
