#pragma once

#include <stdexcept>
#include <string>

#include "calls.h"
#include "gradcoord/client/status.h"

// The calls that all ranks may refuse together, as gradcoord/worker/agreement.h has it.
namespace gradcoord::python {

// Python's `Refused`.
class Refusal : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// As Blocking.
template <typename Call>
auto Refusable(const Call& call) {
  auto result = [&] {
    const WithoutGil released;
    return call();
  }();
  const absl::Status status = StatusOf(result);
  if (IsInvalidArgument(status) && !ErrorOf(status) && PyErr_Occurred() == nullptr) {
    throw Refusal(std::string{status.message()});
  }
  return Check(std::move(result));
}

void BindAgreement(nb::module_& module);

}  // namespace gradcoord::python
