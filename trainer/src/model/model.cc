#include "model/model.h"

#include <cmath>
#include <utility>

#include "gradcoord/core/check.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

// The most targets that are worked on together, so that memory does not grow with the batch.
constexpr int kBlockRows = 512;

enum Index { kEmbedding, kHiddenWeight, kHiddenBias, kOutputWeight, kHeadBias };

std::vector<Shard> ParametersOf(const ModelShape& shape) {
  return {{"embedding", {kVocabulary, shape.width}},
          {"hidden.weight", {shape.context * shape.width, shape.hidden}},
          {"hidden.bias", {shape.hidden}},
          {"output.weight", {shape.hidden, shape.width}},
          {"head.bias", {kVocabulary}}};
}

template <typename Element>
Matrix<Element> MatrixOf(const Sharding& flat, std::span<Element> whole, Index index) {
  const std::span<Element> elements = flat.ShardOf(whole, index);
  const int columns = flat.shards()[index].shape.back();
  return {elements.data(), static_cast<int>(elements.size() / columns), columns};
}

}  // namespace

template <typename Real>
Model<Real>::Model(ModelShape shape, std::shared_ptr<Processor<Real>> processor)
    : shape_(shape), processor_(std::move(processor)), flat_(ParametersOf(shape), {}) {
  scratch_ = processor_->Allocate(kBlockRows * 2 *
                                  (shape.context * shape.width + shape.hidden + shape.width));
}

template <typename Real>
std::vector<Real> Model<Real>::InitialValues(uint64_t seed) const {
  std::vector<Real> values(size());
  const auto fill = [&](Index index, double bound) {
    Random random(seed, Purpose::kParameters, index);
    for (Real& value : flat_.ShardOf(std::span(values), index)) value = random.Signed() * bound;
  };
  // The hidden units start in tanh's linear range, and the first predictions are nearly uniform.
  fill(kEmbedding, 0.5);
  fill(kHiddenWeight, std::sqrt(3.0 / (shape_.context * shape_.width)));
  fill(kOutputWeight, std::sqrt(0.5 / shape_.hidden));
  return values;
}

template <typename Real>
LossTotals Model<Real>::Backpropagate(std::span<const std::string_view> documents,
                                      std::span<const Real> values, std::span<Real> gradient) {
  if (!processor_->status().ok()) return {};  // There may be no memory to work in.
  GRADCOORD_CHECK(std::ssize(values) == size() && std::ssize(gradient) == size());
  LossTotals loss;
  for (const std::string_view document : documents) {
    const auto token = [&](int64_t at) {
      return at < 0 || at == std::ssize(document) ? kBoundary : static_cast<uint8_t>(document[at]);
    };
    for (int64_t target = 0; target <= std::ssize(document); ++target) {
      for (int back = 1; back <= shape_.context; ++back) contexts_.push_back(token(target - back));
      labels_.push_back(token(target));
      if (labels_.size() == kBlockRows) loss.Add(BackpropagateBlock(values, gradient));
    }
  }
  if (!labels_.empty()) loss.Add(BackpropagateBlock(values, gradient));
  return loss;
}

template <typename Real>
LossTotals Model<Real>::BackpropagateBlock(std::span<const Real> values, std::span<Real> gradient) {
  const int rows = std::ssize(labels_);
  const auto value = [&](Index index) { return MatrixOf(flat_, values, index); };
  const auto slope = [&](Index index) { return MatrixOf(flat_, gradient, index); };
  Real* next = scratch_.elements.data();
  const auto take = [&](int columns) {
    return Matrix<Real>{std::exchange(next, next + rows * columns), rows, columns};
  };
  const Matrix<Real> inputs = take(shape_.context * shape_.width);
  const Matrix<Real> hidden = take(shape_.hidden);
  const Matrix<Real> states = take(shape_.width);
  // The loss's gradient at each of those.
  const Matrix<Real> at_inputs = take(inputs.columns);
  const Matrix<Real> at_hidden = take(hidden.columns);
  const Matrix<Real> at_states = take(states.columns);
  const std::vector<int> zeros(rows);
  Processor<Real>& on = *processor_;

  on.Zero({states.data, next});  // All that no GatherRows fills.
  on.GatherRows(value(kEmbedding), contexts_, inputs);
  on.GatherRows(value(kHiddenBias), zeros, hidden);
  on.AddProduct(inputs.Const(), value(kHiddenWeight), hidden);
  on.Tanh(hidden);
  on.AddProduct(hidden.Const(), value(kOutputWeight), states);

  const LossTotals loss = on.CrossEntropy(
      {states.Flat(), value(kEmbedding).Flat(), value(kHeadBias).Flat(), shape_.width}, labels_,
      kLabelSmoothing, {at_states.Flat(), slope(kEmbedding).Flat(), slope(kHeadBias).Flat()});

  on.AddProduct(hidden.Const().Transposed(), at_states.Const(), slope(kOutputWeight));
  on.AddProduct(at_states.Const(), value(kOutputWeight).Transposed(), at_hidden);
  on.TanhBackward(hidden.Const(), at_hidden);
  on.ScatterAddRows(at_hidden.Const(), zeros, slope(kHiddenBias));
  on.AddProduct(inputs.Const().Transposed(), at_hidden.Const(), slope(kHiddenWeight));
  on.AddProduct(at_hidden.Const(), value(kHiddenWeight).Transposed(), at_inputs);
  on.ScatterAddRows(at_inputs.Const(), contexts_, slope(kEmbedding));

  contexts_.clear();
  labels_.clear();
  return loss;
}

template class Model<float>;
template class Model<double>;

}  // namespace gradcoord::trainer
