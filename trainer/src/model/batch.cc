#include "model/batch.h"

#include <numeric>

#include "gradcoord/core/limits.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

std::vector<Documents> CutUnevenly(Documents documents, int count, Random random) {
  std::vector<size_t> shares(count);
  for (size_t& share : shares) {
    const size_t draw = random.Below(4);
    share = draw * draw;
  }
  ++shares[random.Below(count)];  // Some run must take the documents.
  std::partial_sum(shares.begin(), shares.end(), shares.begin());

  std::vector<Documents> runs;
  size_t begin = 0;
  for (const size_t so_far : shares) {
    const size_t end = documents.size() * so_far / shares.back();
    runs.push_back(documents.subspan(begin, end - begin));
    begin = end;
  }
  return runs;
}

}  // namespace

std::vector<std::string_view> DrawDocuments(const Corpus& corpus, int mean_documents, uint64_t seed,
                                            int64_t step) {
  Random random(seed, Purpose::kBatch, step);
  const int spread = mean_documents / 2;
  std::vector<std::string_view> documents(mean_documents - spread + random.Below(2 * spread + 1));
  for (std::string_view& document : documents) document = corpus[random.Below(corpus.size())];
  return documents;
}

Documents Deal(Documents documents, int rank, int world_size, uint64_t seed, int64_t step) {
  return CutUnevenly(documents, world_size, Random(seed, Purpose::kDeal, step))[rank];
}

std::vector<Documents> SplitMicrobatches(Documents share, int count, int rank, uint64_t seed,
                                         int64_t step) {
  return CutUnevenly(share, count,
                     Random(seed, Purpose::kMicrobatches, step * limits::kWorldSize + rank));
}

}  // namespace gradcoord::trainer
