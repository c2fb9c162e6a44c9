// A group's rounds, and what they are given.

#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/worker/group.h"

namespace gradcoord::python {
namespace {

using Values = const std::vector<double>&;
using Text = std::string_view;

nb::tuple Complete(Group& group, const LossTotals& loss, Text tag) {
  const CompletedLoss r = Blocking([&, copy = loss] { return group.CompleteTotals(copy, tag); });
  return nb::make_tuple(r.local_sum, r.local_weight, r.global_sum, r.global_weight, r.global_count,
                        r.global_mean);
}

std::vector<int> AtFault(const std::vector<std::string>& claims) {
  RanksByClaim ranks;
  for (int rank = 0; rank < std::ssize(claims); ++rank) ranks.Add(claims[rank], rank);
  return RanksByClaim::AtFault(ranks.Sorted());
}

}  // namespace

void BindGroup(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("max", Reduction::kMax)
      .value("min", Reduction::kMin);
  nb::class_<Shard>(module, "Shard")
      .def(nb::init<std::string, std::vector<int64_t>, int, int, int, std::optional<int64_t>,
                    bool>());
  nb::class_<ScopeRecord>(module, "ScopeRecord")
      .def(nb::init<std::string, std::string, bool, std::vector<int>>());

  nb::class_<Group>(module, "Group")
      .def("rank", &Group::rank)
      .def("world_size", &Group::world_size)
      .def("all_reduce", BlockingAs<Values, Reduction, Text>(&Group::AllReduce))
      .def("all_gather", BlockingAs<Values, Text>(&Group::AllGather))
      .def("barrier", BlockingMethod(&Group::Barrier))
      .def("declare", BlockingMethod(&Group::Declare))
      .def("restore_layout", BlockingMethod(&Group::RestoreLayout))
      .def("complete", &Complete)
      .def("agree_scope", BlockingAs<const std::vector<ScopeRecord>&, Text>(&Group::AgreeScope))
      .def("abort", BlockingMethod(&Group::Abort))
      .def("refuse_layout", BlockingMethod(&Group::RefuseLayout));
  module.def("at_fault", &AtFault);
}

}  // namespace gradcoord::python
