// What every back end does before it reads or writes anything, and after.

#include "gradcoord/kernels/backend.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>

#include "gradcoord/core/float_mode.h"
#include "gradcoord/core/text.h"

namespace gradcoord::kernels {
namespace {

using Problem = std::optional<std::string>;
using std::to_string;

Error Refuse(const std::string& what, const std::string& problem) {
  return {ErrorKind::kArgument, what + " " + problem};
}

std::string Tensor(size_t index) { return "tensor " + to_string(index); }
std::string TargetOf(size_t index) { return "the target of " + Tensor(index); }

template <typename View>
std::string ProblemOf(const View& view, Device device, int64_t size) {
  if (view.device != device) {
    return "is on " + DeviceName(view.device) + "; expected " + DeviceName(device);
  }
  if (view.size < 0) return "has a negative size, " + to_string(view.size);
  if (view.size == size) return "has a null pointer";
  return "has " + FormatCount(view.size, "element") + "; expected " + to_string(size);
}

// The wording is kept out of it, so that it is inlined: a call checks thousands of views.
template <typename View>
inline Problem CheckView(const View& view, Device device, int64_t size) {
  const bool has_elements = view.size == size && (size == 0 || (size > 0 && view.data != nullptr));
  if (has_elements && view.device == device) return std::nullopt;
  return ProblemOf(view, device, size);
}

inline Problem CheckSource(const TensorView& view, std::optional<DeviceType> only) {
  return CheckView(view, {only.value_or(view.device.type), view.device.index}, view.size);
}

Problem CheckScaleTarget(const TensorView& source, const TensorView& target) {
  if (Problem problem = CheckView(target, source.device, std::max(source.size, target.size))) {
    return problem;
  }
  if (source.size == 0) return std::nullopt;
  if (target.data == source.data && target.dtype == source.dtype) return std::nullopt;
  const auto from = reinterpret_cast<uintptr_t>(source.data);
  const auto to = reinterpret_cast<uintptr_t>(target.data);
  if (from < to + target.bytes() && to < from + source.bytes()) {
    return "overlaps its source without being the same elements";
  }
  return CheckFloats(target, source.device, target.size);
}

std::optional<Error> CheckFactor(Factor factor) {
  const bool normal = factor.mantissa >= 1 && factor.mantissa < 2 &&
                      std::abs(int64_t{factor.exponent}) <= Factor::kMaxExponent;
  if (normal || factor == Factor{0, 0}) return std::nullopt;
  return Refuse("the factor",
                "is " + FormatNumber(factor.mantissa) + " * 2^" + to_string(factor.exponent) +
                    "; it must be 0 * 2^0, or a mantissa in [1, 2) with an exponent within +-" +
                    to_string(Factor::kMaxExponent));
}

}  // namespace

Problem CheckFloats(const TensorView& view, Device device, int64_t size) {
  if (ElementBytes(view.dtype) > 2) return CheckView(view, device, size);
  return std::string("is ") + DTypeName(view.dtype) + "; it must be float32 or float64";
}

std::optional<Error> Backend::Measure(std::span<const TensorView> tensors,
                                      std::span<TensorStats> stats,
                                      std::span<const int64_t> firsts) {
  const DefaultFloatMode mode;
  if (stats.size() != tensors.size()) {
    return Refuse(to_string(tensors.size()) + " tensors",
                  "came with room for " + to_string(stats.size()) + " results");
  }
  if (!firsts.empty() && firsts.size() != tensors.size()) {
    return Refuse(to_string(tensors.size()) + " tensors",
                  "came with " + FormatCount(std::ssize(firsts), "position"));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (Problem problem = CheckSource(tensors[i], only_)) return Refuse(Tensor(i), *problem);
  }
  return Read(tensors, stats, firsts);
}

std::optional<Error> Backend::Scale(std::span<const ScaleTask> tasks, Factor factor) {
  const DefaultFloatMode mode;
  if (auto error = CheckFactor(factor)) return error;
  writes_.clear();
  writes_.reserve(tasks.size());
  for (size_t i = 0; i < tasks.size(); ++i) {
    const auto& [source, target] = tasks[i];
    if (Problem problem = CheckSource(source, only_)) return Refuse(Tensor(i), *problem);
    if (Problem problem = CheckScaleTarget(source, target)) return Refuse(TargetOf(i), *problem);
    const bool unchanged = factor.is_one() && target.data == source.data;
    if (unchanged && target.size == source.size) continue;
    AddTask& write = writes_.emplace_back() = {source, target, true};
    if (unchanged) write.target = Part(target, source.size, target.size);
    if (unchanged || factor.mantissa == 0) write.source.size = 0;  // All that is left is padding.
  }
  return Write(writes_, factor);
}

std::optional<Error> Backend::Add(std::span<const AddTask> tasks) {
  const DefaultFloatMode mode;
  targets_.Clear();
  for (size_t i = 0; i < tasks.size(); ++i) {
    const TensorView& source = tasks[i].source;
    if (Problem problem = CheckSource(source, only_)) return Refuse(Tensor(i), *problem);
    if (Problem problem = CheckFloats(tasks[i].target, source.device, source.size)) {
      return Refuse(TargetOf(i), *problem);
    }
    targets_.Add(tasks[i].target, i);
  }
  if (const auto pair = targets_.FindOverlap()) {
    const auto [first, second] = std::minmax(pair->first, pair->second);
    return Refuse(TargetOf(second), "overlaps that of " + Tensor(first));
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (const auto target = targets_.FindOverlapWith(tasks[i].source)) {
      return Refuse(Tensor(i), "overlaps " + TargetOf(*target));
    }
  }
  return Write(tasks, Factor{});
}

std::optional<Error> Backend::SumTerms(const LossTerms& terms, TermStats& stats) {
  const DefaultFloatMode mode;
  const Device device = terms.values.device;
  const int64_t size = terms.values.size;
  const TensorView arrays[] = {terms.values, terms.normalizers.value_or(terms.values)};
  if (Problem problem = CheckSource(arrays[0], only_)) return Refuse("`values`", *problem);
  if (Problem problem = CheckFloats(arrays[0], device, size)) return Refuse("`values`", *problem);
  if (Problem problem = CheckFloats(arrays[1], device, size)) {
    return Refuse("`normalizers`", *problem);
  }
  if (Problem problem = terms.valid ? CheckView(*terms.valid, device, size) : std::nullopt) {
    return Refuse("`valid`", *problem);
  }

  TermTotals totals[2];
  const uint8_t* valid = terms.valid ? terms.valid->data : nullptr;
  if (auto error = Sum({arrays, terms.normalizers ? 2U : 1U}, valid, totals)) return error;
  auto& [values, normalizers] = totals;
  if (!terms.normalizers) normalizers.sum.finite.AddScaled(values.count, 0);
  stats = {values.sum, normalizers.sum.finite, normalizers.sum.nonfinite, values.count,
           normalizers.negative || !std::isfinite(normalizers.sum.nonfinite)};
  return std::nullopt;
}

std::optional<Error> Backend::Project(const TensorView& view, uint64_t first, double weight,
                                      sketch::Projection* total) {
  const DefaultFloatMode mode;
  if (Problem problem = CheckSource(view, only_)) return Refuse("the tensor", *problem);
  if (view.size == 0) return std::nullopt;
  return AddProjection(view, first, weight, total);
}

}  // namespace gradcoord::kernels
