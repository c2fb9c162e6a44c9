#include "loss/targets.h"

#include <cmath>

#include "gradcoord/core/text.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;
using std::to_string;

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

Problem CheckTargets(const Targets& targets, int64_t classes) {
  const size_t positions = targets.labels.size();
  Problem problem =
      CheckLengths({{"valid", targets.valid.size(), positions},
                    {"sample_weights", targets.sample_weights.size(), positions},
                    {"class_weights", targets.class_weights.size(), static_cast<size_t>(classes)}});
  for (size_t i = 0; !problem && i < targets.class_weights.size(); ++i) {
    problem = CheckWeight("class_weights", targets.class_weights, i);
  }
  if (problem) return problem;
  if (!(targets.smoothing >= 0 && targets.smoothing <= 1)) {
    return "smoothing is " + FormatNumber(targets.smoothing) + "; it must be from 0 to 1";
  }
  return CheckSequences(targets);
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

}  // namespace

Problem FindTargets(const Targets& targets, int64_t classes, std::vector<int64_t>& positions) {
  positions.clear();
  Problem problem = CheckTargets(targets, classes);
  const int64_t total = std::ssize(targets.labels);
  const int64_t row = targets.row_length == 0 ? total : targets.row_length;
  size_t document = 0;
  for (int64_t begin = 0, end = 0; !problem && begin < total; begin = end) {
    end = begin + (targets.document_lengths.empty() ? row : targets.document_lengths[document++]);
    problem = AddSequence(targets, classes, begin, end, positions);
  }
  return problem;
}

Problem CheckLengths(std::initializer_list<Length> arrays) {
  for (const auto& [name, size, expected, optional] : arrays) {
    if (size == expected || (optional && size == 0)) continue;
    return name + (" has " + FormatCount(static_cast<int64_t>(size), "element")) + "; expected " +
           to_string(expected);
  }
  return std::nullopt;
}

}  // namespace gradcoord::worker
