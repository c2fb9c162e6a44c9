#include "gradcoord/kernels/projections.h"

#include <algorithm>
#include <string>

#include "gradcoord/core/text.h"

namespace gradcoord::kernels {

Projections::Projections(Backends& backends, size_t slots) : backends_(backends), host_(slots) {}

std::optional<Error> Projections::Add(size_t slot, const TensorView& view, uint64_t first,
                                      double weight) {
  if (slot >= host_.size()) {
    return Error{ErrorKind::kArgument, "there is no slot " + std::to_string(slot) + " among " +
                                           FormatCount(std::ssize(host_), "projection")};
  }
  sketch::Projection* slots = host_.data();
  if (IsOnGpu(view) && view.size > 0) {
    if (auto error = UseTable({view.device, view.stream}, slots)) return error;
  }
  return backends_.Project(view, first, weight, slots + slot);
}

std::optional<Error> Projections::Take(std::span<sketch::Projection> totals) {
  if (totals.size() != host_.size()) {
    return Error{ErrorKind::kArgument, FormatCount(std::ssize(host_), "projection") +
                                           " came with room for " + std::to_string(totals.size())};
  }
  std::copy(host_.begin(), host_.end(), totals.begin());
  std::optional<Error> error;
  for (Table& table : tables_) {
    if (!error && !table.streams.empty()) error = Drain(table, totals);
  }
  if (error) tables_.clear();  // Nobody knows what they hold.
  std::fill(host_.begin(), host_.end(), sketch::Projection{});
  return error;
}

std::optional<Error> Projections::TakeQueued(Place place, std::span<sketch::Projection> totals,
                                             std::optional<Fetch>& rest) {
  rest.reset();
  for (Table& table : tables_) {
    if (table.device != place.device || table.streams != std::vector{place.stream}) continue;
    rest = {table.memory.get(), std::span(host_).size_bytes(), /*clears=*/true};
    table.streams.clear();
    table.zeroed_on = place.stream;
  }
  return Take(totals);
}

std::optional<Error> Projections::UseTable(Place place, sketch::Projection*& slots) {
  auto table = std::find_if(tables_.begin(), tables_.end(),
                            [&](const Table& each) { return each.device == place.device; });
  if (table == tables_.end()) {
    std::shared_ptr<void> memory;
    if (auto error = backends_.OpenGpu()) return error;
    // This refuses a stream that is capturing a graph, which an allocation would spoil.
    if (auto error = backends_.gpu().Wait(place)) return error;
    const size_t bytes = std::span(host_).size_bytes();
    if (auto error = backends_.gpu().Allocate(place.device.index, bytes, memory)) return error;
    table = tables_.insert(table, {place.device, memory});
  }
  if (table->zeroed_on && *table->zeroed_on != place.stream) {
    if (auto error = backends_.gpu().Wait({place.device, *table->zeroed_on})) return error;
    table->zeroed_on.reset();
  }
  std::vector<void*>& streams = table->streams;
  if (std::find(streams.begin(), streams.end(), place.stream) == streams.end()) {
    streams.push_back(place.stream);
  }
  slots = static_cast<sketch::Projection*>(table->memory.get());
  return std::nullopt;
}

// The table passes through `host_`, whose own sums have been taken.
std::optional<Error> Projections::Drain(Table& table, std::span<sketch::Projection> totals) {
  CudaBackend& gpu = backends_.gpu();
  for (void* stream : table.streams) {
    if (auto error = gpu.Wait({table.device, stream})) return error;
  }
  const auto size = static_cast<int64_t>(std::span(host_).size_bytes() / sizeof(double));
  const TensorView all{table.memory.get(), size, DType::kFloat64, table.device, table.streams[0]};
  table.streams.clear();
  if (auto error = gpu.CopyToHost(all, host_.data())) return error;
  for (size_t i = 0; i < host_.size(); ++i) {
    AddWeighted(host_[i], 1, totals[i]);
    host_[i] = {};
  }
  // This waits too, so every stream sees the zeros.
  return gpu.CopyFromHost(host_.data(), all);
}

}  // namespace gradcoord::kernels
