#include "gradcoord/trainer/batch.h"

#include <numeric>

#include "gradcoord/trainer/random.h"

namespace gradcoord::trainer {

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
  Random random(seed, Purpose::kDeal, step);
  std::vector<size_t> shares(world_size);
  for (size_t& share : shares) {
    const size_t draw = random.Below(4);
    share = draw * draw;
  }
  ++shares[random.Below(world_size)];  // Somebody must take the documents.

  const size_t before = std::accumulate(shares.begin(), shares.begin() + rank, size_t{0});
  const size_t total = std::accumulate(shares.begin() + rank, shares.end(), before);
  const size_t begin = documents.size() * before / total;
  const size_t end = documents.size() * (before + shares[rank]) / total;
  return documents.subspan(begin, end - begin);
}

Batch PackDocuments(const Corpus& corpus, std::span<const size_t> documents) {
  Batch batch;
  for (const size_t document : documents) {
    batch.inputs.push_back(kBoundary);
    for (const char c : corpus[document]) {
      batch.inputs.push_back(static_cast<unsigned char>(c));
      batch.targets.push_back(static_cast<unsigned char>(c));
    }
    batch.targets.push_back(kBoundary);
  }
  return batch;
}

}  // namespace gradcoord::trainer
