#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "operations/operation.h"
#include "rounds/answers.h"
#include "rounds/history.h"
#include "rounds/members.h"
#include "rounds/round.h"

namespace gradcoord::server {

struct RecalledGroup;

// The order of one group's rounds: which contribution is new, which is a retry, and when a round
// ends. Its Epoch owns it. Not thread-safe.
//
// - At most one round is open, and it is sequence(). All earlier ones have ended.
// - A contribution is counted once however often it comes, and is answered at once or when its
//   round ends. All members of a round get its result, or all get one error.
// - A round's answer is kept while a member that is still in the epoch may ask for it.
// - After the group has failed, no round opens.
class Group {
 public:
  // What a group of `members` ranks costs the budget.
  static size_t BytesFor(size_t members) { return 8192 + 96 * members; }

  // `name` is empty for the group of all ranks.
  Group(std::string name, std::vector<int> ranks, Roster& roster, Budget& budget, Time settle);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  const std::string& name() const { return name_; }
  const std::vector<int>& ranks() const { return context_.ranks; }
  const Members& members() const { return members_; }
  bool Has(int rank) const { return members_.Has(rank); }
  uint64_t sequence() const { return answers_.next(); }  // Of the open round, or the next.
  const Error* failure() const { return failure_.get(); }

  // Whether a named group's members have yet to agree on who they are.
  bool opening() const { return !name_.empty() && sequence() == 1; }
  // While opening, adds the ranks of a list that differs, so that all take part in the dispute.
  void Admit(std::span<const int> ascending);

  // Continues a new group from what its members replayed. Says so if that does not fit together.
  std::optional<Error> Restore(const RecalledGroup& recalled);

  // These take a rank of the group.
  void Contribute(int rank, const v1::Contribution& contribution, Time now);
  void AddShardSums(int rank, const v1::ShardSums& sums, Time now);
  void OnLeave(int rank, Time now);
  void RepeatAlarms(int rank);  // For a new stream.

  // The error that the rank's next call is already sure to get, or nothing.
  std::optional<Error> NextError(int rank) const;

  void Tick(Time now);

  // Fails this round and every later one. Results that members have not fetched stay.
  void Fail(const std::shared_ptr<const Error>& error, Time now);

  // Whether a round is open that nothing but its missing members can end.
  bool blocked() const { return open_ && !(open_->doomed_since() && CanEndEarly()); }

  // Of the open round.
  Time age(Time now) const { return now - open_->since(); }
  std::string NameOpenRound() const;
  bool MarkWarned() { return open_->MarkWarned(); }

  // `round 3 of group "data0" of job "run1"`.
  std::string NameRound(uint64_t sequence) const;

  Message Alarm(v1::Alarm::Scope scope, uint64_t sequence, const Error& error) const;

  void Report(Time now, v1::GroupStatus& status) const;

 private:
  v1::RoundId Id(uint64_t sequence) const;
  Message Inquiry() const;
  Answers::Messages ToMessages(std::vector<v1::Result> results) const;

  bool OwesSums(int member) const;
  void Enter(int member, const v1::Contribution& contribution, size_t fingerprint);
  void Reject(int rank, const v1::RoundId& round, const std::string& deed, Time now);
  void Advance(Time now);
  void Complete(Time now);
  void FailDoomedRound(Time now);
  bool CanEndEarly() const;
  void FailRound(const Error& error, Time now);
  void FailAndAlarm(Error error, Time now);
  void End(Answers::Messages messages, Time now);
  void Release(const Answers::Messages& messages, Time now);
  void DropFetchedAnswers() { answers_.DropBefore(members_.OldestWanted(sequence())); }

  std::string name_;
  Time settle_;
  Reservation memory_;
  GroupContext context_;
  Members members_{context_};
  std::unique_ptr<Round> open_;
  Answers answers_{context_.budget};
  History history_;
  std::shared_ptr<const Error> failure_;
};

}  // namespace gradcoord::server
