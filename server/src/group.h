#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/core/limits.h"
#include "history.h"
#include "operation.h"
#include "round.h"

namespace gradcoord::server {

struct RecalledGroup;

// The order of one group's rounds: who has entered which, what is a retry, and who gets which
// answer. At most one round is open. Every contribution is answered, at once or when it ends.
class Group {
 public:
  // Rounds that may fail, and be left behind, before a slow member has entered them.
  static constexpr size_t kRetainedRounds = limits::kRetainedRounds;

  // What a group of `members` ranks costs the budget.
  static size_t BytesFor(size_t members) { return 8192 + 96 * members; }

  // `name` is empty for the group of all ranks.
  Group(std::string name, std::vector<int> ranks, Roster& roster, Budget& budget, Time settle);

  const std::string& name() const { return name_; }
  const std::vector<int>& ranks() const { return context_.ranks; }
  bool Has(int rank) const;
  uint64_t sequence() const { return sequence_; }
  const Error* failure() const { return failure_.get(); }

  // Whether a named group's members have yet to agree on who they are.
  bool opening() const { return !name_.empty() && sequence_ == 1; }
  // While opening, adds the ranks of a list that differs, so that all take part in the dispute.
  void Admit(std::span<const int> ascending);

  // Continues a new group from what its members replayed. Returns whether that fits together.
  bool Restore(const RecalledGroup& recalled);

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
  bool blocked() const { return open_ && !(open_->doomed_since && CanEndEarly()); }

  // Of the open round.
  Time age(Time now) const { return now - open_->since; }
  std::vector<int> MissingRanks() const;
  std::vector<int> WaitingRanks() const;
  std::string NameOpenRound() const;
  bool MarkWarned();  // Returns false if it already was.

  // `round 3 of group "data0" of job "run1"`.
  std::string NameRound(uint64_t sequence) const;

  void Report(Time now, v1::GroupStatus& status) const;

 private:
  struct Member {
    uint64_t entered = 0;    // The last round that it contributed to,
    size_t fingerprint = 0;  // and a hash of that contribution.
    bool owes_sums = false;
  };

  struct OpenRound {
    OpenRound(GroupContext& group, Time now) : round(group), since(now) {}

    Round round;
    Time since;
    size_t missing = 0;  // Members yet to contribute, or to answer the inquiry,
    size_t gone = 0;     // and those of them that have left.
    int last_rank = 0;
    Time last_entry{};
    bool boundary = true;      // For all so far,
    std::vector<int> leaving;  // of which these want to go.
    std::optional<Time> doomed_since;
    bool warned = false;
  };

  struct Answer {
    std::vector<Message> messages;  // One for all members, or one for each.
    Reservation memory;
  };

  int MemberOf(int rank) const;
  bool IsMissing(int member) const;
  bool HasLeft(int member) const;
  void CountMissing();
  v1::RoundId Id(uint64_t sequence) const;
  const Message& AnswerFor(int member, uint64_t sequence) const;
  Message Inquiry() const;

  void Retry(int member, const v1::Contribution& contribution, size_t fingerprint, Time now);
  void Enter(int member, const v1::Contribution& contribution, size_t fingerprint);
  void Reject(int rank, const v1::RoundId& round, const std::string& deed, Time now);
  void Advance(Time now);
  void Complete(Time now);
  void Condemn(Time now);
  bool CanEndEarly() const;
  void FailRound(const Error& error, Time now);
  void FailLoudly(Error error, Time now);
  void End(std::vector<Message> messages, std::optional<ErrorKind> error, Time now);
  void Release(const std::vector<Message>& messages, std::optional<ErrorKind> error, Time now);
  void ReportRound(const Message& answer, std::optional<ErrorKind> error, Time now);
  std::vector<Message> ToMessages(std::vector<v1::Result> results, uint64_t sequence) const;
  void Retain(std::vector<Message> messages);
  void DropFetchedAnswers();
  std::vector<int> GoneRanks() const;
  Error LeftEarlyError() const;
  Error DesertionError() const;

  std::string name_;
  Time settle_;
  Reservation memory_;
  GroupContext context_;
  std::vector<Member> members_;

  uint64_t sequence_ = 1;  // Of the open round, or the next.
  std::unique_ptr<OpenRound> open_;
  std::deque<Answer> answers_;  // Of the rounds just before sequence_.
  std::shared_ptr<const Error> failure_;
  History history_;
};

}  // namespace gradcoord::server
