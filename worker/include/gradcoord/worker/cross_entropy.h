#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/worker/loss.h"

// Link gradcoord::cross_entropy, which needs a BLAS.
namespace gradcoord {

// What a batch's positions should predict. An empty span leaves its feature out.
struct Targets {
  static constexpr int64_t kIgnored = -100;

  std::span<const int64_t> labels;  // One for each position: a class, or kIgnored.

  // No target crosses from one sequence to the next. Give one of these, or neither for a batch that
  // is one sequence.
  int64_t row_length = 0;                     // Padded: rows of this many positions.
  std::span<const int64_t> document_lengths;  // Packed: they total the positions, and may be 0.

  // Position t predicts label t + 1. Turn it off for an encoder-decoder's targets.
  bool shift = true;

  // These two go with the labels, and shift with them. A label that is not valid is ignored.
  // Positions before a sequence's first valid one are padding, and predict nothing.
  std::span<const uint8_t> valid;
  std::span<const double> sample_weights;

  std::span<const double> class_weights;
  double smoothing = 0;  // From 0 to 1: the share of each target that is spread over all classes.
};

// logits = hidden weight^T + bias, row-major.
template <typename Real>
struct Head {
  std::span<const Real> hidden;  // Positions by width.
  std::span<const Real> weight;  // Classes by width.
  std::span<const Real> bias;    // One for each class, or empty.
  int64_t width = 0;
};

// Backward adds to these. They have the shapes of Head's; an empty one is not computed.
template <typename Real>
struct HeadGradients {
  std::span<Real> hidden;
  std::span<Real> weight;
  std::span<Real> bias;
};

// Cross-entropy over a head that runs on a few rows at a time, so that the matrix of all positions'
// logits never exists. Positions with no target or no weight are not read, and may hold NaN.
//
// With sample weight s, class weights w, smoothing a, C classes and label y, a term's normalizer is
// s * w[y], and its value is s * ((1 - a) * w[y] * -log p[y] + a / C * sum of w[c] * -log p[c]).
//
// Real is float or double. The object holds working memory, which later calls reuse, and the terms
// that it returns: one for each position, valid until the next call. After an error, which is an
// ArgumentError, nothing has been written.
template <typename Real>
class CausalCrossEntropy {
 public:
  static constexpr int64_t kChunkRows = 256;

  explicit CausalCrossEntropy(int64_t chunk_rows = kChunkRows) : chunk_rows_(chunk_rows) {}

  absl::StatusOr<LossTerms> Forward(const Head<Real>& head, const Targets& targets);

  // Adds the gradient of `seed` times the sum of the terms. It computes the logits again and
  // returns the terms too, so a training step that knows its seed needs no Forward.
  absl::StatusOr<LossTerms> Backward(const Head<Real>& head, const Targets& targets, double seed,
                                     const HeadGradients<Real>& gradients);

 private:
  struct Pass;

  void RunChunk(const Pass& pass, std::span<const int64_t> positions);
  void Score(const Pass& pass, int64_t position, std::span<Real> logits);

  int64_t chunk_rows_;
  std::vector<int64_t> positions_;  // Those with a target.
  std::vector<Real> rows_;
  std::vector<Real> logits_;
  std::vector<double> values_;
  std::vector<double> normalizers_;
  std::vector<uint8_t> valid_;
};

extern template class CausalCrossEntropy<float>;
extern template class CausalCrossEntropy<double>;

}  // namespace gradcoord
