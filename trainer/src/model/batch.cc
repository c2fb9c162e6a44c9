#include "model/batch.h"

#include <numeric>

#include "gradcoord/core/limits.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

std::vector<std::span<const size_t>> CutUnevenly(std::span<const size_t> documents, int count,
                                                 Random random) {
  std::vector<size_t> shares(count);
  for (size_t& share : shares) {
    const size_t draw = random.Below(4);
    share = draw * draw;
  }
  ++shares[random.Below(count)];  // Some run must take the documents.
  std::partial_sum(shares.begin(), shares.end(), shares.begin());

  std::vector<std::span<const size_t>> runs;
  size_t begin = 0;
  for (const size_t so_far : shares) {
    const size_t end = documents.size() * so_far / shares.back();
    runs.push_back(documents.subspan(begin, end - begin));
    begin = end;
  }
  return runs;
}

}  // namespace

std::vector<size_t> DrawDocuments(size_t corpus_size, int mean_documents, uint64_t seed,
                                  int64_t step) {
  Random random(seed, Purpose::kBatch, step);
  const int spread = mean_documents / 2;
  std::vector<size_t> documents(mean_documents - spread + random.Below(2 * spread + 1));
  for (size_t& document : documents) document = random.Below(corpus_size);
  return documents;
}

std::span<const size_t> Deal(std::span<const size_t> documents, int rank, int world_size,
                             uint64_t seed, int64_t step) {
  return CutUnevenly(documents, world_size, Random(seed, Purpose::kDeal, step))[rank];
}

std::vector<std::span<const size_t>> SplitMicrobatches(std::span<const size_t> share, int count,
                                                       int rank, uint64_t seed, int64_t step) {
  return CutUnevenly(share, count,
                     Random(seed, Purpose::kMicrobatches, step * limits::kWorldSize + rank));
}

Batch PackDocuments(const Corpus& corpus, std::span<const size_t> documents) {
  Batch batch;
  for (const size_t document : documents) {
    batch.tokens.push_back(kBoundary);
    for (const char c : corpus[document]) batch.tokens.push_back(static_cast<unsigned char>(c));
    batch.tokens.push_back(kBoundary);
    batch.document_lengths.push_back(std::ssize(corpus[document]) + 2);
  }
  return batch;
}

}  // namespace gradcoord::trainer
