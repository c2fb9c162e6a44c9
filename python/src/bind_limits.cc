// The limits that the package checks before it converts an argument, and the text of its errors.

#include <limits>

#include "bindings.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::python {

void BindLimits(nb::module_& module) {
  module.attr("most_addresses") = limits::kAddresses;
  module.attr("most_dimensions") = limits::kDimensions;
  module.attr("most_patterns") = limits::kPatterns;
  module.attr("most_ranks") = limits::kWorldSize;
  module.attr("most_records") = limits::kScopeRecords;
  module.attr("most_shards") = limits::kShardsPerRank;
  module.attr("most_values") = limits::kValuesPerRank;
  module.attr("longest_text") = limits::kKeyValueBytes;
  module.def("printable", [](const nb::bytes& text) {
    return Printable({text.c_str(), text.size()}, std::numeric_limits<int32_t>::max());
  });
}

}  // namespace gradcoord::python
