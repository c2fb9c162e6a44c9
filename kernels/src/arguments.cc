#include "src/arguments.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "gradcoord/core/text.h"

namespace gradcoord::kernels {
namespace {

using std::to_string;

Error Refuse(const char* what, size_t index, const std::string& problem) {
  return {ErrorKind::kArgument, what + (" " + to_string(index)) + " " + problem};
}

const char* TypeName(DeviceType type) { return type == DeviceType::kCpu ? "cpu" : "cuda"; }

template <typename View>
std::optional<std::string> CheckView(DeviceType device, const View& view) {
  if (view.device.type != device) {
    return std::string("is on ") + TypeName(view.device.type) + ":" + to_string(view.device.index) +
           ", which the " + TypeName(device) + " back end cannot reach";
  }
  if (view.size < 0) return "has a negative size, " + to_string(view.size);
  if (view.size > 0 && view.data == nullptr) {
    return "has " + to_string(view.size) + " elements at a null address";
  }
  return std::nullopt;
}

bool IsWide(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kFloat64; }

template <typename View>
std::optional<std::string> CheckSized(DeviceType device, const View& view, int64_t size,
                                      const char* other) {
  if (auto problem = CheckView(device, view)) return problem;
  if (view.size == size) return std::nullopt;
  return "has " + to_string(view.size) + " elements; " + other + " has " + to_string(size);
}

std::optional<std::string> CheckWide(DeviceType device, const TensorView& view, int64_t size,
                                     const char* other) {
  if (auto problem = CheckSized(device, view, size, other)) return problem;
  if (IsWide(view.dtype)) return std::nullopt;
  return std::string("is ") + DTypeName(view.dtype) + "; it must be float32 or float64";
}

std::optional<Error> CheckOverlaps(std::span<const AddTask> tasks, Extents& targets) {
  targets.Clear();
  for (size_t i = 0; i < tasks.size(); ++i) targets.Add(tasks[i].target, i);
  if (const auto pair = targets.FindOverlap()) {
    const auto [first, second] = std::minmax(pair->first, pair->second);
    return Refuse("the target of tensor", second, "overlaps that of tensor " + to_string(first));
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (const auto target = targets.FindOverlapWith(tasks[i].source)) {
      return Refuse("tensor", i, "overlaps the target of tensor " + to_string(*target));
    }
  }
  return std::nullopt;
}

std::optional<std::string> CheckTarget(const TensorView& source, const TensorView& target) {
  if (target.size < source.size) {
    return "has " + to_string(target.size) + " elements; its source has " + to_string(source.size);
  }
  if (source.size == 0) return std::nullopt;
  if (target.data == source.data && target.dtype == source.dtype) return std::nullopt;
  const auto from = reinterpret_cast<uintptr_t>(source.data);
  const auto to = reinterpret_cast<uintptr_t>(target.data);
  if (from < to + target.bytes() && to < from + source.bytes()) {
    return "overlaps its source without being the same elements";
  }
  if (!IsWide(target.dtype)) {
    return std::string("is a separate ") + DTypeName(target.dtype) +
           " buffer; it must be float32 or float64";
  }
  return std::nullopt;
}

bool IsValid(Factor factor) {
  if (factor.mantissa == 0) return factor.exponent == 0;
  return factor.mantissa >= 1 && factor.mantissa < 2 && factor.exponent >= -Factor::kMaxExponent &&
         factor.exponent <= Factor::kMaxExponent;
}

}  // namespace

std::optional<Error> CheckMeasure(DeviceType device, std::span<const TensorView> tensors,
                                  std::span<const TensorStats> stats) {
  if (stats.size() != tensors.size()) {
    return Error{ErrorKind::kArgument, to_string(tensors.size()) + " tensors came with room for " +
                                           to_string(stats.size()) + " results"};
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (auto problem = CheckView(device, tensors[i])) return Refuse("tensor", i, *problem);
  }
  return std::nullopt;
}

std::optional<Error> CheckScale(DeviceType device, std::span<const ScaleTask> tasks,
                                Factor factor) {
  if (!IsValid(factor)) {
    return Error{ErrorKind::kArgument,
                 "the factor is " + FormatNumber(factor.mantissa) + " * 2^" +
                     to_string(factor.exponent) +
                     "; it must be 0 * 2^0, or a mantissa in [1, 2) with an exponent within +-" +
                     to_string(Factor::kMaxExponent)};
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    const auto& [source, target] = tasks[i];
    if (auto problem = CheckView(device, source)) return Refuse("tensor", i, *problem);
    auto problem = CheckView(device, target);
    if (!problem) problem = CheckTarget(source, target);
    if (problem) return Refuse("the target of tensor", i, *problem);
  }
  return std::nullopt;
}

std::optional<Error> CheckAdd(DeviceType device, std::span<const AddTask> tasks, Extents& scratch) {
  for (size_t i = 0; i < tasks.size(); ++i) {
    const AddTask& task = tasks[i];
    if (auto problem = CheckView(device, task.source)) return Refuse("tensor", i, *problem);
    if (auto problem = CheckWide(device, task.target, task.source.size, "its source")) {
      return Refuse("the target of tensor", i, *problem);
    }
  }
  return CheckOverlaps(tasks, scratch);
}

std::optional<Error> CheckTerms(DeviceType device, const TermsView& terms) {
  constexpr const char* kValues = "the array of values";
  const auto refuse = [](const char* what, const std::string& problem) {
    return Error{ErrorKind::kArgument, what + (" " + problem)};
  };
  const int64_t size = terms.values.size;
  if (auto problem = CheckWide(device, terms.values, size, kValues)) {
    return refuse(kValues, *problem);
  }
  if (terms.normalizers) {
    if (auto problem = CheckWide(device, *terms.normalizers, size, kValues)) {
      return refuse("the array of normalizers", *problem);
    }
  }
  if (terms.valid) {
    if (auto problem = CheckSized(device, *terms.valid, size, kValues)) {
      return refuse("the validity mask", *problem);
    }
  }
  return std::nullopt;
}

}  // namespace gradcoord::kernels
