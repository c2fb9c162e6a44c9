// The container of saved files, for those whose content the package makes.

#include "bindings.h"
#include "gradcoord/worker/saved_file.h"

namespace gradcoord::python {
namespace {

using Buffer = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

void Write(const nb::bytes& path, const std::string& kind, uint32_t version,
           const std::vector<Buffer>& buffers) {
  std::vector<SavedFile::Section> sections;
  sections.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    sections.emplace_back(static_cast<const std::byte*>(buffer.data()), buffer.nbytes());
  }
  const std::string name = FromBytes(path);
  Blocking([&] { return SavedFile::Write(name, {kind, version}, sections); });
}

nb::list Read(const nb::bytes& path, const std::string& kind, uint32_t version) {
  const std::string name = FromBytes(path);
  auto* file = new SavedFile(Blocking([&] { return SavedFile::Read(name, {kind, version}); }));
  const nb::capsule owner(file, [](void* held) noexcept { delete static_cast<SavedFile*>(held); });
  nb::list sections;
  for (const SavedFile::Section section : file->sections()) {
    sections.append(
        nb::ndarray<nb::memview, const uint8_t>(section.data(), {section.size()}, owner));
  }
  return sections;
}

}  // namespace

void BindFiles(nb::module_& module) {
  module.def("write_saved", &Write);
  module.def("read_saved", &Read);
}

}  // namespace gradcoord::python
