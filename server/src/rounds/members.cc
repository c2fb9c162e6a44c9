#include "rounds/members.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gradcoord::server {

bool Members::Has(int rank) const {
  return std::binary_search(group_.ranks.begin(), group_.ranks.end(), rank);
}

int Members::IndexOf(int rank) const {
  const std::vector<int>& ranks = group_.ranks;
  return static_cast<int>(std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

bool Members::Admit(std::span<const int> ascending) {
  const std::vector<int>& ranks = group_.ranks;
  if (std::includes(ranks.begin(), ranks.end(), ascending.begin(), ascending.end())) return false;
  std::vector<int> all;
  std::set_union(ranks.begin(), ranks.end(), ascending.begin(), ascending.end(),
                 std::back_inserter(all));
  std::vector<Member> members(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (Has(all[i])) members[i] = members_[IndexOf(all[i])];
  }
  group_.ranks = std::move(all);
  members_ = std::move(members);
  if (open_ != 0) Open(open_);
  return true;
}

// A member may ask again for the last round that it entered, and for none before.
uint64_t Members::OldestWanted(uint64_t next) const {
  uint64_t oldest = next;
  for (int member = 0; member < size(); ++member) {
    if (!HasLeft(member)) oldest = std::min(oldest, members_[member].entered);
  }
  return oldest;
}

void Members::Open(uint64_t sequence) {
  open_ = sequence;
  missing_ = 0;
  gone_ = 0;
  for (int member = 0; member < size(); ++member) {
    if (!IsMissing(member)) continue;
    ++missing_;
    if (HasLeft(member)) ++gone_;
  }
}

void Members::Enter(int member, uint64_t sequence, size_t fingerprint) {
  members_[member] = {sequence, fingerprint};
  if (open_ != 0 && sequence == open_) --missing_;
}

void Members::AskForSums() {
  for (Member& member : members_) member.owes_sums = true;
  Open(open_);
}

void Members::OnSums(int member) {
  members_[member].owes_sums = false;
  --missing_;
}

bool Members::OnLeave(int member) {
  if (open_ == 0 || !IsMissing(member)) return false;
  ++gone_;
  return true;
}

void Members::Close() {
  open_ = 0;
  if (missing_ == 0) return;  // Then nobody owes sums.
  for (Member& member : members_) member.owes_sums = false;
}

template <typename Test>
std::vector<int> Members::RanksWhere(const Test& test) const {
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (test(member)) ranks.push_back(group_.ranks[member]);
  }
  return ranks;
}

std::vector<int> Members::MissingRanks() const {
  return RanksWhere([this](int member) { return IsMissing(member); });
}

std::vector<int> Members::GoneRanks() const {
  return RanksWhere([this](int member) { return IsMissing(member) && HasLeft(member); });
}

std::vector<int> Members::WaitingRanks() const {
  return RanksWhere([this](int member) { return !IsMissing(member); });
}

bool Members::IsMissing(int member) const {
  return members_[member].entered < open_ || members_[member].owes_sums;
}

bool Members::HasLeft(int member) const {
  const Peer::State state = group_.roster[group_.ranks[member]].state;
  return state == Peer::State::kLeft || state == Peer::State::kRejoining;
}

}  // namespace gradcoord::server
