// A Stepper's window: its totals, and its files.

#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/window_files.h"

namespace gradcoord::python {
namespace {

using worker::WindowFiles, worker::WindowTotals;
using Elements = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
// Each tensor's name, number of elements and type.
using Tensors = std::vector<std::tuple<std::string, int64_t, std::string>>;
// Each tensor's elements and sparse dimensions, if it has a gradient.
using Sums = std::vector<std::optional<std::tuple<Elements, int>>>;

void MakeForm(v1::SavedWindow* self, const Layout& layout, int rank, int world_size,
              const std::string& normalize, const Tensors& tensors) {
  v1::SavedWindow& form = *new (self) v1::SavedWindow;
  *form.mutable_layout() = worker::DescribeLayout(rank, world_size, layout.shards());
  form.set_normalize(normalize);
  for (const auto& [name, elements, dtype] : tensors) {
    v1::SavedWindow::Tensor& tensor = *form.add_tensors();
    tensor.set_name(name);
    tensor.set_elements(elements);
    tensor.set_dtype(dtype);
  }
}

void Save(WindowFiles& files, Group& group, const std::filesystem::path& path, v1::SavedWindow form,
          double loss_scale, const WindowTotals& totals, const SpikeHistory& spikes,
          const Sums& sums) {
  if (spikes.steps > 0) proto::Encode(spikes, *form.mutable_spikes());
  form.set_loss_scale(loss_scale);
  std::vector<SavedFile::Section> sections(form.tensors_size());
  for (int i = 0; i < form.tensors_size(); ++i) {
    if (!sums.at(i)) continue;
    const auto& [elements, sparse_dimensions] = *sums[i];
    form.mutable_tensors(i)->set_present(true);
    form.mutable_tensors(i)->set_sparse_dimensions(sparse_dimensions);
    sections[i] = {static_cast<const std::byte*>(elements.data()), elements.nbytes()};
  }
  Blocking([&] { return files.SaveTogether(group, path, form, totals, sections); });
}

// A DLPack array on the section's own memory, or None if it is empty.
nb::object BytesIn(const SavedFile& file, SavedFile::Section section) {
  using Memory = std::shared_ptr<std::byte>;
  if (section.empty()) return nb::none();
  const nb::capsule owner(new Memory(file.memory()),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return nb::ndarray<nb::array_api, uint8_t>(const_cast<std::byte*>(section.data()),
                                             {section.size()}, owner)
      .cast(nb::rv_policy::reference);
}

// What Save was given, and for each tensor whether its bytes are indices and values.
nb::tuple Load(WindowFiles& files, Group& group, const std::filesystem::path& path,
               const v1::SavedWindow& form) {
  const auto loaded = Blocking([&] { return files.Load(group, path, form); });
  nb::list sums;
  for (const v1::SavedWindow::Tensor& tensor : loaded.saved.tensors()) {
    const nb::object bytes = BytesIn(loaded.file, loaded.tensors[sums.size()]);
    const nb::object sum =
        nb::make_tuple(bytes, tensor.sparse_dimensions(), loaded.IsSparse(tensor));
    sums.append(tensor.present() ? sum : nb::none());
  }
  return nb::make_tuple(loaded.saved.loss_scale(), loaded.totals,
                        proto::Decode(loaded.saved.spikes()), sums);
}

}  // namespace

nb::tuple ToTuple(const AccumulatorStats& stats) {
  return nb::make_tuple(stats.updates, stats.microbatches, stats.clips, stats.mean_norm,
                        stats.max_norm);
}

void BindWindow(nb::module_& module) {
  nb::class_<WindowTotals>(module, "WindowTotals")
      .def(nb::init<>())
      .def_ro("loss", &WindowTotals::loss)
      .def_ro("updates", &WindowTotals::updates)
      .def_prop_ro(
          "microbatches",
          [](const WindowTotals& self) { return static_cast<int64_t>(self.loss.microbatches); })
      .def("add",
           [](WindowTotals& self, const LossTotals& more) {
             if (auto problem = self.CheckRoom(more)) RaiseArgument(*problem);
             self.loss.Add(more);
           })
      .def("add_microbatches", &WindowTotals::AddMicrobatches)
      .def("clear", [](WindowTotals& self) { self.loss.Clear(); })
      .def("divisor", &WindowTotals::Divisor)
      .def("add_update", &WindowTotals::AddUpdate)
      .def("stats", [](const WindowTotals& self) { return ToTuple(self.Stats()); });
  nb::class_<v1::SavedWindow>(module, "WindowForm").def("__init__", &MakeForm);
  nb::class_<WindowFiles>(module, "WindowFiles")
      .def("__init__", [](WindowFiles* self) { new (self) WindowFiles(worker::kStepperWindow); })
      .def("save", &Save)
      .def("load", &Load);
}

}  // namespace gradcoord::python
