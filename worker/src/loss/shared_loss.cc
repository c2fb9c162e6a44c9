#include "loss/shared_loss.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"

namespace gradcoord::worker {
namespace {

constexpr double kTolerance = 1e-6;

using Row = std::vector<double>;
enum Column { kLossSum, kWeight, kCount, kFirst };

bool IsClose(double a, double b) {
  if (!std::isfinite(a) || !std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
  return std::abs(a - b) <= kTolerance * std::max(std::abs(a), std::abs(b));
}

std::string Show(const Row& row) {
  return absl::StrCat("[", FormatNumber(row[kLossSum]), ", ", FormatNumber(row[kWeight]), ", ",
                      FormatNumber(row[kCount]), "]");
}

}  // namespace

absl::StatusOr<LossTotals> SharedLoss::Part(const LossTotals& loss) {
  if (absl::Status status = checks_left_ > 0 ? Check(loss) : absl::OkStatus(); !status.ok()) {
    return status;
  }
  return counts_here() ? loss : LossTotals{.microbatches = loss.microbatches};
}

// A rank whose loss is wrong fails the next round, which is the others' step.
absl::Status SharedLoss::Check(const LossTotals& loss) {
  const int first = sharing_.first;
  const Row own = {loss.sum.ToDouble(), loss.weight.ToDouble(), static_cast<double>(loss.count),
                   static_cast<double>(first)};
  const absl::StatusOr<std::vector<Row>> rows = group_.AllGather(own, "shared loss");
  if (!rows.ok()) return rows.status();
  const auto first_of = [&](const Row& row) -> const Row* {
    const bool is_member = row[kFirst] >= 0 && row[kFirst] < group_.world_size();
    return is_member ? &(*rows)[static_cast<size_t>(row[kFirst])] : nullptr;
  };
  const auto agrees = [&](const Row& row) {
    return first_of(row) != nullptr && std::ranges::equal(row, *first_of(row), IsClose);
  };
  if (first_of(own) == nullptr || (*first_of(own))[kFirst] != first) {
    return group_.RefuseLayout(absl::StrCat("it shares the loss of member ", first,
                                            ", which is not a member that names itself first"));
  }
  if (!agrees(own)) {
    return group_.RefuseLayout(
        absl::StrCat("it shares the loss of member ", first, ", but [loss_sum, weight, count] is ",
                     Show(own), " here and ", Show(*first_of(own)), " there. ", sharing_.advice));
  }
  if (!std::ranges::all_of(*rows, agrees)) return absl::OkStatus();

  bool has_weight = false;
  std::set<Row> counted;
  for (const Row& row : *rows) {
    if (first_of(row) != &row || row[kWeight] == 0) continue;
    has_weight = true;
    if (row[kLossSum] == 0 || !std::isfinite(row[kLossSum])) continue;
    const bool is_new = counted.emplace(row.begin(), row.begin() + kFirst).second;
    if (!is_new && !sharing_.warning_if_equal.empty()) {
      warning_ = std::exchange(sharing_.warning_if_equal, "");
    }
  }
  if (has_weight) --checks_left_;
  return absl::OkStatus();
}

}  // namespace gradcoord::worker
