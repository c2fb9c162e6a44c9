#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/kernels/queued_passes.h"
#include "gradcoord/worker/origin_search.h"
#include "gradcoord/worker/pending_step.h"

// The part of a QueuedLoss that is on the device. Nothing here has state.
namespace gradcoord::worker {

// Appends what brings its numbers to the host.
void ListFetches(const QueuedLoss& loss, std::vector<kernels::Fetch>& fetches);

// Sets `totals` from the loss and what those fetches brought, or says what is wrong with it. Tells
// `origin` of what is not finite.
std::optional<std::string> TotalOf(const QueuedLoss& loss, const std::byte* fetched,
                                   OriginSearch& origin, LossTotals& totals);

}  // namespace gradcoord::worker
