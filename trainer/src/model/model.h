#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "engine/sharding.h"
#include "model/processor.h"

namespace gradcoord::trainer {

// A token is a byte, or kBoundary, which comes before and after each document.
inline constexpr int kBoundary = 256;
inline constexpr int kVocabulary = 257;

// Keeps the loss above 0.11 on a text that can be learned by heart. Without it the logits grow for
// ever, and the loss falls until it is mostly rounding error.
inline constexpr double kLabelSmoothing = 0.01;

struct ModelShape {
  int context = 8;   // Tokens that a prediction sees.
  int width = 32;    // Of an embedding.
  int hidden = 128;  // Units.
};

// Predicts each token from the few before it in its document:
//
//   x      = their embeddings, side by side
//   state  = tanh(x hidden.weight + hidden.bias) output.weight
//   logits = state embedding^T + head.bias
//
// It holds working memory but no parameters. Real is float, or double for checking gradients.
//
// The process keeps one through all its epochs, and calls it on its processor's thread.
template <typename Real>
class Model {
 public:
  explicit Model(ModelShape shape = {},
                 std::shared_ptr<Processor<Real>> processor = MakeCpuProcessor<Real>());

  Processor<Real>& processor() const { return *processor_; }
  const std::vector<Shard>& parameters() const { return flat_.shards(); }
  int64_t size() const { return flat_.whole_size(); }

  // Starting values, which depend on the seed alone.
  std::vector<Real> InitialValues(uint64_t seed) const;

  // Returns the cross-entropy of each byte and each end of a document, summed, and adds the
  // gradient of that sum to `gradient`. Both spans have size() elements, in the processor's memory.
  // The results are of no use if the processor's status is then an error.
  LossTotals Backpropagate(std::span<const std::string_view> documents,
                           std::span<const Real> values, std::span<Real> gradient);

 private:
  // The same, for the block in contexts_ and labels_, which it empties.
  LossTotals BackpropagateBlock(std::span<const Real> values, std::span<Real> gradient);

  ModelShape shape_;
  std::shared_ptr<Processor<Real>> processor_;
  Sharding flat_;                // Where each parameter lies among the values.
  std::vector<int> contexts_;    // For each row of a block, its tokens from the latest back.
  std::vector<int64_t> labels_;  // And the token that it should predict.
  Buffer<Real> scratch_;
};

}  // namespace gradcoord::trainer
