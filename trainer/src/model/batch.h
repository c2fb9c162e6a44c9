#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "model/corpus.h"

// Which documents a rank trains on in a step. These are pure functions, so every rank finds the
// same deal without a message.
namespace gradcoord::trainer {

using Documents = std::span<const std::string_view>;

// The documents of a step's global batch, drawn with replacement. Their number varies from half to
// one and a half times `mean_documents`.
std::vector<std::string_view> DrawDocuments(const Corpus& corpus, int mean_documents, uint64_t seed,
                                            int64_t step);

// This rank's run of `documents`. The shares are uneven on purpose, and some are empty: a mean of
// the ranks' means would then be visibly wrong.
Documents Deal(Documents documents, int rank, int world_size, uint64_t seed, int64_t step);

// Cuts a rank's share into `count` runs, as unevenly as Deal does.
std::vector<Documents> SplitMicrobatches(Documents share, int count, int rank, uint64_t seed,
                                         int64_t step);

}  // namespace gradcoord::trainer
