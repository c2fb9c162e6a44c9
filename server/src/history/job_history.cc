#include "history/job_history.h"

#include <algorithm>
#include <bit>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/describe.h"
#include "rounds/roster.h"

namespace gradcoord::server {
namespace {

constexpr int kKeptSteps = 16;
constexpr int kKeptEpochs = 16;
constexpr int kFirstNonfinite = 4;
constexpr int kKeptNonfinite = 8;
constexpr int kKeptRanks = 32;
constexpr size_t kKeptWordBytes = 128;
constexpr size_t kEpochErrorBytes = 300;
// A step that is not finite is logged if it is the 1st, 2nd, 4th and so on, or after so many more.
constexpr uint64_t kLogInterval = 100;

// A cleared item at the end of the list. If that is full, the one at `dropped` goes.
template <typename Item>
Item& Append(google::protobuf::RepeatedPtrField<Item>& list, int most, int dropped = 0) {
  if (list.size() < most) return *list.Add();
  std::rotate(list.pointer_begin() + dropped, list.pointer_begin() + dropped + 1,
              list.pointer_end());
  list.rbegin()->Clear();
  return *list.rbegin();
}

void EncodeShort(const Error& error, v1::Error& out) {
  const auto kept = std::min<ptrdiff_t>(std::ssize(error.ranks), kKeptRanks);
  proto::Encode({error.kind, error.message, {error.ranks.begin(), error.ranks.begin() + kept}},
                out);
}

bool CanCarryOn(ErrorKind kind) {
  return kind == ErrorKind::kArgument || kind == ErrorKind::kLayout ||
         kind == ErrorKind::kReplica || kind == ErrorKind::kBalance;
}

}  // namespace

// Steps are not stored as they commit. So an epoch that was stored as running has most likely made
// one, and the cause of an earlier epoch's end must not hide that of the next failure.
void JobHistory::Load(const v1::JobHistory& history) {
  history_ = history;
  if (history.epochs().empty()) return;
  const v1::JobHistory::Epoch& last = *history.epochs().rbegin();
  if (!last.has_failure() && history.cause().epoch() < last.number()) history_.clear_cause();
}

void JobHistory::OnEpoch(uint64_t number, int world_size) {
  v1::JobHistory::Epoch& epoch = Append(*history_.mutable_epochs(), kKeptEpochs);
  epoch.set_number(number);
  epoch.set_world_size(world_size);
}

int64_t JobHistory::OnStep(std::optional<int64_t> number, const v1::StepResult& step, bool has_loss,
                           bool is_scaled, Roster& roster) {
  const int64_t last = history_.steps().empty() ? 0 : history_.steps().rbegin()->number();
  v1::JobHistory::Step& kept = Append(*history_.mutable_steps(), kKeptSteps);
  kept.set_number(number.value_or(last + (last < INT64_MAX ? 1 : 0)));
  kept.set_epoch(roster.epoch());
  kept.set_norm(step.norm());
  if (has_loss) kept.set_loss(step.loss());
  if (!history_.epochs().empty()) {
    v1::JobHistory::Epoch& epoch = *history_.mutable_epochs()->rbegin();
    if (!epoch.has_first_step()) epoch.set_first_step(kept.number());
    epoch.set_last_step(kept.number());
  }
  history_.clear_cause();
  last_error_.reset();
  hang_.reset();
  ++steps_since_logged_;
  if (!step.has_origin()) return kept.number();

  Origin origin = proto::Decode(step.origin());
  origin.ranks.resize(std::min<size_t>(origin.ranks.size(), kKeptRanks));
  origin.parameter = Printable(origin.parameter, kKeptWordBytes);
  proto::Encode(origin, *kept.mutable_origin());
  kept.set_origin_host(Printable(roster[origin.ranks[0]].process.host, kKeptWordBytes));
  Append(*history_.mutable_nonfinite(), kKeptNonfinite, kFirstNonfinite) = kept;
  history_.set_nonfinite_steps(history_.nonfinite_steps() + 1);
  if (std::has_single_bit(history_.nonfinite_steps()) || steps_since_logged_ >= kLogInterval) {
    steps_since_logged_ = 0;
    const std::string line =
        "in job " + Quote(roster.job()) + ", " + proto::DescribeNonfinite(kept) + ". That makes " +
        FormatCount(static_cast<int64_t>(history_.nonfinite_steps()), "such step");
    // A loss scale is raised until gradients overflow.
    const bool is_routine = is_scaled && origin.place != Origin::Place::kLoss;
    is_routine ? roster.streams().Info(line) : roster.streams().Warn(line);
  }
  return kept.number();
}

void JobHistory::OnError(const Error& error, const Roster& roster) {
  last_error_ = MakeCause(error, roster);
  error_is_last_ = true;
  if (hang_ && error.kind == ErrorKind::kMembershipChanged) {
    // How the rank's own hang ended, as on a timeout's exception, says more than the hang.
    if (std::ranges::equal(error.ranks, hang_->error().ranks())) {
      const std::string both = error.message + " Before that, " + hang_->error().message();
      hang_ = MakeCause({error.kind, both, error.ranks}, roster);
    }
    KeepIfFirst(*hang_);
  }
  hang_.reset();
  if (!CanCarryOn(error.kind)) KeepIfFirst(*last_error_);
}

void JobHistory::MarkErrorAsSymptom() {
  if (last_error_) last_error_->set_is_symptom(true);
}

void JobHistory::OnEpochFailed(const Error& error) {
  if (history_.epochs().empty()) return;
  EncodeShort({error.kind, Printable(error.message, kEpochErrorBytes), error.ranks},
              *history_.mutable_epochs()->rbegin()->mutable_failure());
}

void JobHistory::OnSymptom(const Error& error, const Roster& roster) {
  if (history_.has_cause()) return;
  *history_.mutable_cause() = MakeCause(error, roster);
  history_.mutable_cause()->set_is_symptom(true);
}

bool JobHistory::OnEcho(ErrorKind kind) {
  const bool is_ours = last_error_ && static_cast<ErrorKind>(last_error_->error().kind()) == kind;
  if (is_ours) KeepIfFirst(*last_error_);
  return is_ours || history_.has_cause();
}

void JobHistory::End(bool is_done) {
  // An elastic job may lose a worker after its last step, and still finish in a later epoch.
  const bool recovered = is_done && !history_.epochs().empty() && history_.has_cause() &&
                         history_.cause().epoch() < history_.epochs().rbegin()->number();
  if (recovered) history_.clear_cause();
  if (last_error_ && error_is_last_ && !recovered) KeepIfFirst(*last_error_);
  history_.set_outcome(history_.has_cause() ? v1::JobHistory::OUTCOME_FAILED
                       : is_done            ? v1::JobHistory::OUTCOME_FINISHED
                                            : v1::JobHistory::OUTCOME_STOPPED);
}

v1::JobHistory::Cause JobHistory::MakeCause(const Error& error, const Roster& roster) const {
  v1::JobHistory::Cause cause;
  EncodeShort(error, *cause.mutable_error());
  if (!error.ranks.empty() && error.ranks[0] >= 0 && error.ranks[0] < roster.size()) {
    cause.set_host(roster[error.ranks[0]].process.host);
    cause.set_pid(roster[error.ranks[0]].process.pid);
  }
  cause.set_epoch(roster.epoch());
  if (!history_.steps().empty()) cause.set_after_step(history_.steps().rbegin()->number());
  return cause;
}

// What follows only from a symptom's going does not explain it.
void JobHistory::KeepIfFirst(const v1::JobHistory::Cause& cause) {
  const v1::Error& first = history_.cause().error();
  const bool explains = history_.cause().is_symptom() &&
                        cause.error().kind() != v1::ERROR_KIND_ORDER &&
                        !std::ranges::equal(cause.error().ranks(), first.ranks());
  if (!history_.has_cause() || explains) *history_.mutable_cause() = cause;
}

}  // namespace gradcoord::server
