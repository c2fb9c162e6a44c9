#include "rounds/members.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gradcoord::server {

bool Members::Has(int rank) const { return std::ranges::binary_search(group_.ranks, rank); }

int Members::IndexOf(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(group_.ranks, rank) - group_.ranks.begin());
}

bool Members::Admit(std::span<const int> ascending) {
  if (std::ranges::includes(group_.ranks, ascending)) return false;
  std::vector<int> all;
  std::ranges::set_union(group_.ranks, ascending, std::back_inserter(all));
  std::vector<Member> members(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (Has(all[i])) members[i] = members_[IndexOf(all[i])];
  }
  group_.ranks = std::move(all);
  members_ = std::move(members);
  Count();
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

void Members::AwaitAll() {
  for (Member& member : members_) member.missing = true;
  Count();
}

void Members::OnArrival(int member) {
  members_[member].missing = false;
  --missing_;
}

void Members::Count() {
  missing_ = std::ranges::count_if(members_, &Member::missing);
  gone_ = GoneRanks().size();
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
  return RanksWhere([this](int member) { return members_[member].missing; });
}

std::vector<int> Members::GoneRanks() const {
  return RanksWhere([this](int member) { return members_[member].missing && HasLeft(member); });
}

std::vector<int> Members::WaitingRanks() const {
  return RanksWhere([this](int member) { return !members_[member].missing; });
}

bool Members::HasLeft(int member) const {
  const Peer::State state = group_.roster[group_.ranks[member]].state;
  return state == Peer::State::kLeft || state == Peer::State::kRejoining;
}

}  // namespace gradcoord::server
