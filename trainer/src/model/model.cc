#include "model/model.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "gradcoord/core/check.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

// The most positions that are worked on together, so that memory does not grow with the batch. A
// block holds whole documents.
constexpr int kBlockRows = 512;
static_assert(kBlockRows >= Corpus::kDocumentBytes + 2);

enum Index { kEmbedding, kHiddenWeight, kHiddenBias, kOutputWeight, kHeadBias };

template <typename Element>
Matrix<Element> MatrixOf(const Parameter& parameter, std::span<Element> flat) {
  const int columns = parameter.shape.back();
  return {&flat[parameter.offset], static_cast<int>(parameter.size / columns), columns};
}

}  // namespace

template <typename Real>
Model<Real>::Model(ModelShape shape, std::shared_ptr<Processor<Real>> processor)
    : shape_(shape), processor_(std::move(processor)) {
  const auto add = [this](const char* name, std::vector<int64_t> extents) {
    const int64_t offset = parameters_.empty() ? 0 : size();
    const int64_t elements =
        std::accumulate(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
    parameters_.push_back({name, std::move(extents), offset, elements});
  };
  add("embedding", {kVocabulary, shape.width});
  add("hidden.weight", {shape.context * shape.width, shape.hidden});
  add("hidden.bias", {shape.hidden});
  add("output.weight", {shape.hidden, shape.width});
  add("head.bias", {kVocabulary});
  scratch_ = processor_->Allocate(kBlockRows * 2 *
                                  (shape.context * shape.width + shape.hidden + shape.width));
}

template <typename Real>
std::vector<Real> Model<Real>::InitialValues(uint64_t seed) const {
  std::vector<Real> values(size());
  const auto fill = [&](Index index, double bound) {
    Random random(seed, Purpose::kParameters, index);
    const Parameter& parameter = parameters_[index];
    for (Real& value : std::span(values).subspan(parameter.offset, parameter.size)) {
      value = random.Signed() * bound;
    }
  };
  // The hidden units start in tanh's linear range, and the first predictions are nearly uniform.
  fill(kEmbedding, 0.5);
  fill(kHiddenWeight, std::sqrt(3.0 / (shape_.context * shape_.width)));
  fill(kOutputWeight, std::sqrt(0.5 / shape_.hidden));
  return values;
}

template <typename Real>
LossTotals Model<Real>::Backpropagate(const Batch& batch, std::span<const Real> values,
                                      std::span<Real> gradient) {
  if (!processor_->status().ok()) return {};  // There may be no memory to work in.
  GRADCOORD_CHECK(std::ssize(values) == size() && std::ssize(gradient) == size());
  LossTotals loss;
  std::span<const Token> tokens = batch.tokens;
  for (const int64_t length : batch.document_lengths) {
    if (std::ssize(labels_) + length > kBlockRows) loss.Add(BackpropagateBlock(values, gradient));
    for (int64_t position = 0; position < length; ++position) {
      // The document's opening boundary fills what is before it. Its closing one starts afresh.
      const bool last = position == length - 1;
      for (int back = 0; back < shape_.context; ++back) {
        contexts_.push_back(last || back > position ? kBoundary : tokens[position - back]);
      }
      labels_.push_back(last ? Targets::kIgnored : tokens[position + 1]);
    }
    tokens = tokens.subspan(length);
  }
  if (!labels_.empty()) loss.Add(BackpropagateBlock(values, gradient));
  return loss;
}

template <typename Real>
LossTotals Model<Real>::BackpropagateBlock(std::span<const Real> values, std::span<Real> gradient) {
  const int rows = std::ssize(labels_);
  GRADCOORD_CHECK(rows <= kBlockRows);
  const auto value = [&](Index index) { return MatrixOf(parameters_[index], values); };
  const auto slope = [&](Index index) { return MatrixOf(parameters_[index], gradient); };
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

  on.GatherRows(value(kEmbedding), contexts_, inputs);
  on.GatherRows(value(kHiddenBias), zeros, hidden);
  on.Multiply(inputs.Const(), value(kHiddenWeight), hidden, Output::kAdd);
  on.Tanh(hidden);
  on.Multiply(hidden.Const(), value(kOutputWeight), states, Output::kReplace);

  on.Zero(at_states.Flat());
  const LossTotals loss = on.CrossEntropy(
      {states.Flat(), value(kEmbedding).Flat(), value(kHeadBias).Flat(), shape_.width}, labels_,
      kLabelSmoothing, {at_states.Flat(), slope(kEmbedding).Flat(), slope(kHeadBias).Flat()});

  on.Multiply(hidden.Const().Transposed(), at_states.Const(), slope(kOutputWeight), Output::kAdd);
  on.Multiply(at_states.Const(), value(kOutputWeight).Transposed(), at_hidden, Output::kReplace);
  on.TanhBackward(hidden.Const(), at_hidden);
  on.ScatterAddRows(at_hidden.Const(), zeros, slope(kHiddenBias));
  on.Multiply(inputs.Const().Transposed(), at_hidden.Const(), slope(kHiddenWeight), Output::kAdd);
  on.Multiply(at_hidden.Const(), value(kHiddenWeight).Transposed(), at_inputs, Output::kReplace);
  on.ScatterAddRows(at_inputs.Const(), contexts_, slope(kEmbedding));

  contexts_.clear();
  labels_.clear();
  return loss;
}

template class Model<float>;
template class Model<double>;

}  // namespace gradcoord::trainer
