#pragma once

#include <google/protobuf/repeated_field.h>

#include <algorithm>
#include <type_traits>

namespace gradcoord::proto {

// Pads `field` with `value` to at least `size` elements. Old releases of protobuf have only
// Resize, and new ones deprecate it.
template <typename T>
void Pad(google::protobuf::RepeatedField<T>* field, int size, std::type_identity_t<T> value = 0) {
  const int missing = size - field->size();
  if (missing <= 0) return;
  field->Reserve(size);
  std::fill_n(field->AddNAlreadyReserved(missing), missing, value);
}

}  // namespace gradcoord::proto
