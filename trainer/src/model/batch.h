#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "model/corpus.h"

// Which documents a rank trains on in a step. These are pure functions, so every rank finds the
// same deal without a message.
namespace gradcoord::trainer {

// A byte, or kBoundary, which comes before and after each document.
using Token = int64_t;
inline constexpr Token kBoundary = 256;
inline constexpr int kVocabulary = 257;

// Packed documents. A document of n bytes takes n + 2 positions, with kBoundary at each end. Each
// position but its last predicts the next.
struct Batch {
  std::vector<Token> tokens;
  std::vector<int64_t> document_lengths;
};

// The documents of a step's global batch, drawn with replacement. Their number varies from half to
// one and a half times `mean_documents`.
std::vector<size_t> DrawDocuments(size_t corpus_size, int mean_documents, uint64_t seed,
                                  int64_t step);

// This rank's run of `documents`. The shares are uneven on purpose, and some are empty: a mean of
// the ranks' means would then be visibly wrong.
std::span<const size_t> Deal(std::span<const size_t> documents, int rank, int world_size,
                             uint64_t seed, int64_t step);

// Cuts a rank's share into `count` runs, as unevenly as Deal does.
std::vector<std::span<const size_t>> SplitMicrobatches(std::span<const size_t> share, int count,
                                                       int rank, uint64_t seed, int64_t step);

Batch PackDocuments(const Corpus& corpus, std::span<const size_t> documents);

}  // namespace gradcoord::trainer
