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

}  // namespace

template <typename Real>
template <typename Element>
struct Model<Real>::Tensors {
  Matrix<Element> embedding, hidden_weight, hidden_bias, output_weight, head_bias;
};

template <typename Real>
struct Model<Real>::Activations {
  Matrix<Real> inputs, hidden, states;
  Matrix<Real> input_gradient, hidden_gradient, state_gradient;
};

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
  const Tensors<const Real> value_tensors = Split(values);
  const Tensors<Real> gradient_tensors = Split(gradient);
  LossTotals loss;
  std::span<const Token> tokens = batch.tokens;
  for (std::span<const int64_t> lengths = batch.document_lengths; !lengths.empty();) {
    int rows = 0;
    size_t documents = 0;
    while (documents < lengths.size() && rows + lengths[documents] <= kBlockRows) {
      rows += lengths[documents++];
    }
    GRADCOORD_CHECK(documents > 0);
    FindContexts(tokens.first(rows));
    FindLabels(tokens.first(rows), lengths.first(documents));
    const Activations block = Reserve(rows);
    Forward(value_tensors, block);
    loss.Add(Score(value_tensors, block, gradient_tensors));
    Backward(value_tensors, block, gradient_tensors);
    tokens = tokens.subspan(rows);
    lengths = lengths.subspan(documents);
  }
  return loss;
}

template <typename Real>
template <typename Element>
auto Model<Real>::Split(std::span<Element> flat) const -> Tensors<Element> {
  const auto matrix = [&](Index index) {
    const Parameter& parameter = parameters_[index];
    const int columns = parameter.shape.back();
    return Matrix<Element>{&flat[parameter.offset], static_cast<int>(parameter.size / columns),
                           columns};
  };
  return {matrix(kEmbedding), matrix(kHiddenWeight), matrix(kHiddenBias), matrix(kOutputWeight),
          matrix(kHeadBias)};
}

template <typename Real>
void Model<Real>::FindContexts(std::span<const Token> tokens) {
  contexts_.clear();
  for (size_t position = 0; position < tokens.size(); ++position) {
    // The walk stops at the document's opening boundary, which then fills the rest.
    for (size_t back = position, left = shape_.context; left > 0; --left) {
      contexts_.push_back(static_cast<int>(tokens[back]));
      if (tokens[back] != kBoundary) --back;
    }
  }
}

template <typename Real>
void Model<Real>::FindLabels(std::span<const Token> tokens, std::span<const int64_t> lengths) {
  labels_.clear();
  for (const int64_t length : lengths) {
    labels_.insert(labels_.end(), tokens.begin() + 1, tokens.begin() + length);
    labels_.push_back(Targets::kIgnored);
    tokens = tokens.subspan(length);
  }
}

template <typename Real>
auto Model<Real>::Reserve(int rows) const -> Activations {
  const int inputs = shape_.context * shape_.width;
  Real* next = scratch_.elements.data();
  const auto take = [&](int columns) {
    return Matrix<Real>{std::exchange(next, next + rows * columns), rows, columns};
  };
  return {take(inputs), take(shape_.hidden), take(shape_.width),
          take(inputs), take(shape_.hidden), take(shape_.width)};
}

template <typename Real>
void Model<Real>::Forward(const Tensors<const Real>& values, const Activations& block) const {
  Processor<Real>& on = *processor_;
  on.GatherRows(values.embedding, contexts_, block.inputs);
  on.RepeatRow(values.hidden_bias, block.hidden);
  on.Multiply(block.inputs.Const(), values.hidden_weight, block.hidden, Output::kAdd);
  on.Tanh(block.hidden);
  on.Multiply(block.hidden.Const(), values.output_weight, block.states, Output::kReplace);
}

template <typename Real>
LossTotals Model<Real>::Score(const Tensors<const Real>& values, const Activations& block,
                              const Tensors<Real>& gradient) const {
  const std::span<Real> at_states = block.state_gradient.Flat();
  processor_->Zero(at_states);
  return processor_->CrossEntropy(
      {block.states.Flat(), values.embedding.Flat(), values.head_bias.Flat(), shape_.width},
      labels_, kLabelSmoothing, {at_states, gradient.embedding.Flat(), gradient.head_bias.Flat()});
}

template <typename Real>
void Model<Real>::Backward(const Tensors<const Real>& values, const Activations& block,
                           const Tensors<Real>& gradient) const {
  Processor<Real>& on = *processor_;
  const Matrix<const Real> at_states = block.state_gradient.Const();
  on.Multiply(block.hidden.Const().Transposed(), at_states, gradient.output_weight, Output::kAdd);
  on.Multiply(at_states, values.output_weight.Transposed(), block.hidden_gradient,
              Output::kReplace);
  on.TanhBackward(block.hidden.Const(), block.hidden_gradient);

  const Matrix<const Real> at_hidden = block.hidden_gradient.Const();
  on.AddRows(at_hidden, gradient.hidden_bias);
  on.Multiply(block.inputs.Const().Transposed(), at_hidden, gradient.hidden_weight, Output::kAdd);
  on.Multiply(at_hidden, values.hidden_weight.Transposed(), block.input_gradient, Output::kReplace);
  on.ScatterAddRows(block.input_gradient.Const(), contexts_, gradient.embedding);
}

template class Model<float>;
template class Model<double>;

}  // namespace gradcoord::trainer
