#include "elastic/held_state.h"

#include <algorithm>
#include <map>

namespace gradcoord::trainer {
namespace {

// The one list of an offer's numbers, for both directions. Each is exact in a double.
template <typename Visit>
void VisitNumbers(Offer& offer, const Visit& visit) {
  auto& [record, logged, updates, skips] = offer.summary;
  StepResult& result = record.result;
  const auto each = [&](auto&... numbers) { (visit(numbers), ...); };
  each(offer.shard_rank, offer.shard_world, logged, updates, skips, record.step, record.world_size,
       record.epoch, result.loss, result.norm, result.weight, result.clipped, result.finite);
}

Offer DecodeOffer(std::span<const double> numbers) {
  Offer offer;
  size_t next = 0;
  VisitNumbers(offer, [&]<typename Number>(Number& number) {
    number = static_cast<Number>(numbers[next++]);
  });
  return offer;
}

// A step that was repeated gave other bits, so the epoch must match too.
bool HoldsPartOf(const Offer& offer, const StepRecord& record) {
  const StepRecord& own = offer.summary.record;
  return offer.shard_world > 0 && own.step == record.step && own.epoch == record.epoch;
}

}  // namespace

std::vector<double> EncodeOffer(Offer offer) {
  std::vector<double> numbers;
  VisitNumbers(offer, [&](auto number) { numbers.push_back(static_cast<double>(number)); });
  return numbers;
}

std::optional<Recovery> PlanRecovery(std::span<const std::vector<double>> offers,
                                     std::span<const int> holders) {
  const auto holder = std::find_if(holders.begin(), holders.end(), [&](int rank) {
    return DecodeOffer(offers[rank]).shard_world > 0;
  });
  if (holder == holders.end()) return std::nullopt;
  Recovery recovery = {DecodeOffer(offers[*holder]).summary};

  // After a handover that was cut short, some ranks have the whole and the others their shards.
  std::map<int, std::map<int, int>> shardings;
  for (int rank = 0; rank < std::ssize(offers); ++rank) {
    const Offer offer = DecodeOffer(offers[rank]);
    if (!HoldsPartOf(offer, recovery.summary.record)) continue;
    recovery.summary.logged = recovery.summary.logged || offer.summary.logged;
    shardings[offer.shard_world].emplace(offer.shard_rank, rank);
  }
  for (const auto& [shard_world, givers] : shardings) {
    if (std::ssize(givers) < shard_world) continue;
    for (const auto& [shard_rank, rank] : givers) recovery.givers.push_back(rank);
    break;
  }
  return recovery;
}

}  // namespace gradcoord::trainer
