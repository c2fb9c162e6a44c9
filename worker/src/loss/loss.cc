#include "gradcoord/worker/loss.h"

#include <cmath>
#include <cstring>
#include <string>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/kernels/backends.h"

namespace gradcoord {
namespace {

using Problem = std::optional<std::string>;

Problem CheckArray(const std::string& name, const void* data, int64_t size, int64_t expected) {
  if (size != expected || size < 0) {
    return name + " has " + FormatCount(size, "element") + "; expected " +
           (expected < 0 ? "0 or more" : std::to_string(expected));
  }
  if (size > 0 && data == nullptr) return name + " has a null pointer";
  return std::nullopt;
}

Problem CheckFloats(const std::string& name, const TensorView& view, int64_t expected) {
  if (view.dtype != DType::kFloat32 && view.dtype != DType::kFloat64) {
    return name + " is " + DTypeName(view.dtype) + "; it must be float32 or float64";
  }
  return CheckArray(name, view.data, view.size, expected);
}

Problem CheckTerms(const LossTerms& terms) {
  const int64_t size = terms.values.size;
  Problem problem = CheckFloats("`values`", terms.values, size);
  if (!problem && terms.normalizers) {
    problem = CheckFloats("`normalizers`", *terms.normalizers, size);
  }
  if (!problem && terms.valid) {
    problem = CheckArray("`valid`", terms.valid->data, terms.valid->size, size);
  }
  return problem;
}

kernels::Backends& ThreadBackends() {
  // Terms are one value a token, too few to be worth more threads.
  thread_local kernels::Backends backends(1);
  return backends;
}

template <typename T>
double Load(const void* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

double Load(const TensorView& scalar) {
  return scalar.dtype == DType::kFloat64 ? Load<double>(scalar.data) : Load<float>(scalar.data);
}

}  // namespace

absl::StatusOr<LossTotals> ReduceTerms(const LossTerms& terms) {
  const auto refuse = [](const std::string& problem) {
    return ToStatus({ErrorKind::kArgument, "the loss terms are wrong: " + problem});
  };
  if (Problem problem = CheckTerms(terms)) return refuse(*problem);
  kernels::TermStats stats;
  if (auto error =
          ThreadBackends().SumTerms({terms.values, terms.normalizers, terms.valid}, stats)) {
    return refuse(error->message);
  }
  if (stats.bad_normalizer) {
    return refuse("a valid position's normalizer is negative or not finite");
  }
  return LossTotals{stats.values, stats.normalizers, stats.count};
}

absl::StatusOr<LocalLoss> ReadLoss(const TensorView& loss_sum, const TensorView& weight) {
  Problem problem = CheckFloats("`loss_sum`", loss_sum, 1);
  if (!problem) problem = CheckFloats("`weight`", weight, 1);
  if (!problem && loss_sum.device != weight.device) {
    problem = "`loss_sum` is on " + DeviceName(loss_sum.device) + ", and `weight` on " +
              DeviceName(weight.device);
  }
  if (problem) return ToStatus({ErrorKind::kArgument, *problem});
  TensorView scalars[] = {loss_sum, weight};
  std::byte copies[2 * sizeof(double)];
  if (loss_sum.device.type == DeviceType::kCuda) {
    std::optional<Error> error = ThreadBackends().OpenGpu();
    if (!error) error = ThreadBackends().gpu().Gather(scalars, copies);
    if (error) return ToStatus(*error);
    scalars[0].data = copies;
    scalars[1].data = copies + loss_sum.bytes();
  }
  return LocalLoss{Load(scalars[0]), Load(scalars[1])};
}

}  // namespace gradcoord
