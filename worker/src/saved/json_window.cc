// Version 1 of a Stepper's window: JSON, a Loss message, and then only the gradients that it has.

#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "gradcoord/core/wide_float.h"
#include "gradcoord/proto/convert.h"
#include "saved/saved_message.h"

namespace gradcoord::worker {
namespace {

using nlohmann::json;
using Problem = std::optional<std::string>;

Problem ReadOwner(json owner, v1::SavedWindow& saved) {
  saved.mutable_layout()->set_rank(owner.at("the rank"));
  saved.mutable_layout()->set_world_size(owner.at("the number of ranks"));
  saved.set_normalize(owner.at("normalize").get<std::string>());
  for (const v1::Shard& shard : saved.layout().shards()) {
    const std::string key = "parameter \"" + shard.name() + "\"";
    const std::string own = absl::StrCat("shard ", shard.shard_rank(), " of ", shard.shard_world(),
                                         " of [", absl::StrJoin(shard.shape(), ", "), "]");
    if (owner.value(key, "") != own) return Differs(key, owner.value(key, "absent"), own);
    owner.erase(key);
  }
  for (const auto& [key, value] : owner.items()) {
    if (key.starts_with("parameter")) return Differs(key, value, "absent");
  }
  return std::nullopt;
}

void ReadStatistics(const json& statistics, v1::SavedWindow& saved) {
  saved.set_updates(statistics.at("updates"));
  saved.set_microbatches(statistics.at("microbatches"));
  saved.set_clips(statistics.at("clips"));
  saved.set_finite_norms(statistics.at("finite"));
  saved.set_max_norm(statistics.at("max_norm"));
  // It has only the mean.
  const DoubleParts mean = Decompose(statistics.at("mean_norm"));
  ExactSum sum;
  sum.AddScaled((mean.negative ? -1 : 1) * Int128{mean.integer} * saved.finite_norms(),
                mean.exponent);
  proto::Encode(sum, *saved.mutable_norm_sum());
}

}  // namespace

Problem ReadJsonWindow(const v1::SavedWindow& form, LoadedWindow& loaded) try {
  const std::vector sections(loaded.file.sections().begin(), loaded.file.sections().end());
  const json header = json::parse(sections.at(0).begin(), sections.at(0).end());
  v1::SavedWindow& saved = loaded.saved = form;
  if (Problem problem = ReadOwner(header.at("owner"), saved)) return problem;
  ReadStatistics(header.at("statistics"), saved);
  saved.set_moment(header.at("moment"));
  if (!Parse(sections.at(1), *saved.mutable_loss())) return "its loss totals are malformed";
  if (const json& window = header.at("window"); !window.is_null()) {
    saved.set_loss_scale(window.at("scale"));
    saved.mutable_loss()->set_microbatches(window.at("microbatches"));
  }

  std::map<std::string, int> index_of;
  for (int i = 0; i < form.tensors_size(); ++i) index_of[form.tensors(i).name()] = i;
  loaded.tensors.resize(form.tensors_size());
  size_t section = 2;
  for (const json& gradient : header.at("gradients")) {
    const int index = index_of.at(gradient.at(0));
    v1::SavedWindow::Tensor& tensor = *saved.mutable_tensors(index);
    tensor.set_present(true);
    tensor.set_dtype(std::string(absl::StripPrefix(gradient.at(1).get<std::string>(), "torch.")));
    tensor.set_sparse_dimensions(gradient.at(2));
    loaded.tensors[index] = sections.at(section++);
  }
  return std::nullopt;
} catch (const std::exception& error) {
  return std::string("it is malformed: ") + error.what();
}

}  // namespace gradcoord::worker
