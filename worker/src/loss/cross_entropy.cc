#include "gradcoord/worker/cross_entropy.h"

#include <cblas.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <functional>
#include <numeric>
#include <type_traits>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

using Problem = std::optional<std::string>;
using std::to_string;

// out = op(a) op(b) + keep * out, for row-major matrices with `out` of m by n.
template <typename Real>
void Multiply(CBLAS_TRANSPOSE op_a, CBLAS_TRANSPOSE op_b, int m, int n, int k, const Real* a,
              const Real* b, Real keep, Real* out) {
  const int a_columns = op_a == CblasNoTrans ? k : m;
  const int b_columns = op_b == CblasNoTrans ? n : k;
  if constexpr (std::is_same_v<Real, float>) {
    cblas_sgemm(CblasRowMajor, op_a, op_b, m, n, k, 1, a, a_columns, b, b_columns, keep, out, n);
  } else {
    cblas_dgemm(CblasRowMajor, op_a, op_b, m, n, k, 1, a, a_columns, b, b_columns, keep, out, n);
  }
}

template <typename Real>
void AddRow(const Real* row, int length, Real* total) {
  std::transform(row, row + length, total, total, std::plus());
}

struct Length {
  const char* name;
  size_t size;
  size_t expected;
  bool optional = true;  // Whether it may be empty instead.
};

Problem CheckWeight(const char* name, std::span<const double> weights, size_t index) {
  if (weights.empty() || (std::isfinite(weights[index]) && weights[index] >= 0)) {
    return std::nullopt;
  }
  return name + ("[" + to_string(index)) + "] is " + FormatNumber(weights[index]) +
         "; it must be finite and not negative";
}

Problem CheckSequences(const Targets& targets) {
  const int64_t positions = std::ssize(targets.labels);
  if (targets.row_length != 0 && !targets.document_lengths.empty()) {
    return "both row_length and document_lengths are given; a batch is padded or packed";
  }
  if (targets.row_length < 0 || (targets.row_length > 0 && positions % targets.row_length != 0)) {
    return "row_length is " + to_string(targets.row_length) + ", which does not divide " +
           to_string(positions) + " positions";
  }
  Int128 total = 0;
  for (const int64_t length : targets.document_lengths) {
    if (length < 0) return "a document's length is " + to_string(length);
    total += length;
  }
  if (targets.document_lengths.empty() || total == positions) return std::nullopt;
  return "document_lengths total " +
         (total > INT64_MAX ? "more than 2^63" : to_string(static_cast<int64_t>(total))) +
         ", and there are " + to_string(positions) + " positions";
}

Problem CheckTargets(const Targets& targets) {
  for (size_t i = 0; i < targets.class_weights.size(); ++i) {
    if (Problem problem = CheckWeight("class_weights", targets.class_weights, i)) return problem;
  }
  if (!(targets.smoothing >= 0 && targets.smoothing <= 1)) {
    return "smoothing is " + FormatNumber(targets.smoothing) + "; it must be from 0 to 1";
  }
  return CheckSequences(targets);
}

double SampleWeight(const Targets& targets, int64_t at) {
  return targets.sample_weights.empty() ? 1 : targets.sample_weights[at];
}

// Moves `begin` past a sequence's left padding. A prompt that `valid` masks would lose its answer's
// first label to that, so padding that looks like text is refused.
Problem SkipPadding(const Targets& targets, int64_t& begin, int64_t end) {
  const std::span<const int64_t> labels = targets.labels;
  bool is_text = false;
  for (const int64_t first = begin; begin < end && targets.valid[begin] == 0; ++begin) {
    is_text |= begin > first && labels[begin] != labels[begin - 1] &&
               labels[begin] != Targets::kIgnored && labels[begin - 1] != Targets::kIgnored;
  }
  if (!is_text || begin == end || labels[begin] == Targets::kIgnored) return std::nullopt;
  return "labels[" + to_string(begin) +
         "] follows differing labels that are not valid, which may be padding or a prompt. Set "
         "those labels to -100, and make valid false only for padding";
}

Problem AddSequence(const Targets& targets, int64_t classes, int64_t begin, int64_t end,
                    std::vector<int64_t>& positions) {
  const int shift = targets.shift ? 1 : 0;
  if (targets.shift && !targets.valid.empty()) {
    if (Problem problem = SkipPadding(targets, begin, end)) return problem;
  }
  for (int64_t at = begin + shift; at < end; ++at) {
    const int64_t label = targets.labels[at];
    if (label == Targets::kIgnored || (!targets.valid.empty() && targets.valid[at] == 0)) continue;
    if ((label < 0 || label >= classes) && SampleWeight(targets, at) != 0) {
      return "labels[" + to_string(at) + "] is " + to_string(label) + "; it must be from 0 to " +
             to_string(classes - 1) + ", or -100 to be ignored";
    }
    if (Problem problem = CheckWeight("sample_weights", targets.sample_weights, at)) return problem;
    positions.push_back(at - shift);
  }
  return std::nullopt;
}

// Lists the positions that have a target, ascending, or says why `targets` are wrong. A label whose
// sample weight is 0 may be out of range.
Problem FindTargets(const Targets& targets, int64_t classes, std::vector<int64_t>& positions) {
  positions.clear();
  Problem problem = CheckTargets(targets);
  const int64_t total = std::ssize(targets.labels);
  const int64_t row = targets.row_length == 0 ? total : targets.row_length;
  size_t document = 0;
  for (int64_t begin = 0, end = 0; !problem && begin < total; begin = end) {
    end = begin + (targets.document_lengths.empty() ? row : targets.document_lengths[document++]);
    problem = AddSequence(targets, classes, begin, end, positions);
  }
  return problem;
}

template <typename Real>
Problem CheckShapes(const Head<Real>& head, const Targets& targets,
                    const HeadGradients<Real>& gradients) {
  if (head.width < 1 || head.width > INT_MAX) {
    return "width is " + to_string(head.width) + "; it must be from 1 to 2^31 - 1";
  }
  const size_t classes = head.weight.size() / head.width;
  if (classes == 0 || classes > INT_MAX || head.weight.size() % head.width != 0) {
    return "weight has " + FormatCount(std::ssize(head.weight), "element") +
           ", which is not 1 to 2^31 - 1 rows of " + to_string(head.width);
  }
  const size_t positions = targets.labels.size();
  const std::initializer_list<Length> arrays = {
      {"hidden", head.hidden.size(), positions * head.width, false},
      {"bias", head.bias.size(), classes},
      {"hidden's gradient", gradients.hidden.size(), head.hidden.size()},
      {"weight's gradient", gradients.weight.size(), head.weight.size()},
      {"bias's gradient", gradients.bias.size(), head.bias.size()},
      {"valid", targets.valid.size(), positions},
      {"sample_weights", targets.sample_weights.size(), positions},
      {"class_weights", targets.class_weights.size(), classes}};
  for (const auto& [name, size, expected, optional] : arrays) {
    if (size == expected || (optional && size == 0)) continue;
    return name + (" has " + FormatCount(static_cast<int64_t>(size), "element")) + "; expected " +
           to_string(expected);
  }
  return std::nullopt;
}

}  // namespace

template <typename Real>
struct CausalCrossEntropy<Real>::Pass {
  const Head<Real>& head;
  const Targets& targets;
  const HeadGradients<Real>& gradients;
  double seed;
  int classes;
  double class_weight_sum;

  bool backward() const {
    // A zero seed adds nothing, not even the NaN of a row that holds one.
    return seed != 0 &&
           gradients.hidden.size() + gradients.weight.size() + gradients.bias.size() > 0;
  }
  double ClassWeight(int64_t c) const {
    return targets.class_weights.empty() ? 1 : targets.class_weights[c];
  }
  // Whether every class has a share of 0 in the position's term.
  bool IsWeightless(int64_t position) const {
    const int64_t at = position + (targets.shift ? 1 : 0);
    const bool spreads = targets.smoothing != 0 && class_weight_sum != 0;
    return SampleWeight(targets, at) == 0 || (ClassWeight(targets.labels[at]) == 0 && !spreads);
  }
};

template <typename Real>
absl::StatusOr<LossTerms> CausalCrossEntropy<Real>::Forward(const Head<Real>& head,
                                                            const Targets& targets) {
  return Backward(head, targets, 0, {});
}

template <typename Real>
absl::StatusOr<LossTerms> CausalCrossEntropy<Real>::Backward(const Head<Real>& head,
                                                             const Targets& targets, double seed,
                                                             const HeadGradients<Real>& gradients) {
  const size_t count = targets.labels.size();
  Problem problem = CheckShapes(head, targets, gradients);
  if (!problem && (chunk_rows_ < 1 || chunk_rows_ > INT_MAX)) {
    problem = "chunk_rows is " + to_string(chunk_rows_) + "; it must be from 1 to 2^31 - 1";
  }
  if (!problem && !std::isfinite(seed)) problem = "the seed is " + FormatNumber(seed);
  const int classes = problem ? 0 : static_cast<int>(head.weight.size() / head.width);
  if (!problem) problem = FindTargets(targets, classes, positions_);
  if (problem) return ToStatus({ErrorKind::kArgument, "cross-entropy: " + *problem});

  values_.assign(count, 0);
  normalizers_.assign(count, 0);
  valid_.assign(count, 0);
  const std::span<const double> weights = targets.class_weights;
  const Pass pass{
      head,      targets,
      gradients, seed,
      classes,   weights.empty() ? classes : std::accumulate(weights.begin(), weights.end(), 0.0)};
  for (const int64_t position : positions_) valid_[position] = 1;
  // These are counted but not read: a product with 0 would keep a NaN.
  std::erase_if(positions_, [&](int64_t position) { return pass.IsWeightless(position); });
  for (std::span<const int64_t> rest = positions_; !rest.empty();) {
    const size_t rows = std::min<size_t>(chunk_rows_, rest.size());
    RunChunk(pass, rest.first(rows));
    rest = rest.subspan(rows);
  }
  return LossTerms{ViewOf(values_), ViewOf(normalizers_),
                   MaskView{valid_.data(), std::ssize(valid_)}};
}

template <typename Real>
void CausalCrossEntropy<Real>::RunChunk(const Pass& pass, std::span<const int64_t> positions) {
  const Head<Real>& head = pass.head;
  const auto width = static_cast<int>(head.width);
  const auto rows = static_cast<int>(positions.size());
  const int classes = pass.classes;
  rows_.resize(positions.size() * width);
  logits_.resize(positions.size() * classes);
  for (size_t i = 0; i < positions.size(); ++i) {
    std::copy_n(&head.hidden[positions[i] * width], width, &rows_[i * width]);
    std::copy(head.bias.begin(), head.bias.end(), &logits_[i * classes]);
  }
  Multiply<Real>(CblasNoTrans, CblasTrans, rows, classes, width, rows_.data(), head.weight.data(),
                 head.bias.empty() ? 0 : 1, logits_.data());
  for (size_t i = 0; i < positions.size(); ++i) {
    Score(pass, positions[i], std::span(logits_).subspan(i * classes, classes));
  }
  if (!pass.backward()) return;

  const HeadGradients<Real>& gradients = pass.gradients;
  for (size_t i = 0; i < positions.size() && !gradients.bias.empty(); ++i) {
    AddRow(&logits_[i * classes], classes, gradients.bias.data());
  }
  if (!gradients.weight.empty()) {
    Multiply<Real>(CblasTrans, CblasNoTrans, classes, width, rows, logits_.data(), rows_.data(), 1,
                   gradients.weight.data());
  }
  if (gradients.hidden.empty()) return;
  Multiply<Real>(CblasNoTrans, CblasNoTrans, rows, width, classes, logits_.data(),
                 head.weight.data(), 0, rows_.data());
  for (size_t i = 0; i < positions.size(); ++i) {
    AddRow(&rows_[i * width], width, &gradients.hidden[positions[i] * width]);
  }
}

// Records the position's term, and in a backward pass replaces its logits with their gradient.
template <typename Real>
void CausalCrossEntropy<Real>::Score(const Pass& pass, int64_t position, std::span<Real> logits) {
  const Targets& targets = pass.targets;
  const int64_t at = position + (targets.shift ? 1 : 0);
  const int64_t label = targets.labels[at];
  const double sample = SampleWeight(targets, at);
  // The term is the sum over classes of share[c] * -log p[c].
  const double label_share = (1 - targets.smoothing) * pass.ClassWeight(label);
  const double spread = targets.smoothing / pass.classes;
  const double total_share = label_share + spread * pass.class_weight_sum;

  // A class with no share is skipped, so that a logit of minus infinity can rule it out.
  Real top = logits[0];
  for (const Real logit : logits) top = std::max(top, logit);
  const std::span<const double> weights = targets.class_weights;
  double spread_gaps = 0;
  for (size_t c = 0; c < logits.size() && spread != 0; ++c) {
    const double weight = weights.empty() ? 1 : weights[c];
    if (weight != 0) spread_gaps += weight * (double{top} - logits[c]);
  }
  const double value =
      spread * spread_gaps + (label_share == 0 ? 0 : label_share * (double{top} - logits[label]));
  double sum = 0;
  for (Real& logit : logits) sum += logit = std::exp(logit - top);
  values_[position] = sample * (value + total_share * std::log(sum));
  normalizers_[position] = sample * pass.ClassWeight(label);
  if (!pass.backward()) return;

  const double scale = pass.seed * sample;
  const double per_odds = total_share / sum;
  const double label_slope =
      logits[label] * per_odds - spread * pass.ClassWeight(label) - label_share;
  for (size_t c = 0; c < logits.size(); ++c) {
    const double weight = weights.empty() ? 1 : weights[c];
    logits[c] = static_cast<Real>(scale * (logits[c] * per_odds - spread * weight));
  }
  logits[label] = static_cast<Real>(scale * label_slope);
}

template class CausalCrossEntropy<float>;
template class CausalCrossEntropy<double>;

}  // namespace gradcoord
