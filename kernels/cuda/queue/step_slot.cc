#include "cuda/queue/step_slot.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <new>
#include <utility>

#include "cuda/runtime.h"

namespace gradcoord::kernels::cuda {
namespace {

constexpr size_t kTables = sizeof(Mailbox);  // Their offset.

bool HasChecksum(const QueuedWork& work, size_t tensor) {
  return !work.firsts.empty() && work.firsts[tensor] != Backend::kNoChecksum;
}

bool SameElements(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.size == b.size && a.dtype == b.dtype;
}

bool SameTask(const ScaleTask& a, const ScaleTask& b) {
  return SameElements(a.source, b.source) && SameElements(a.target, b.target);
}

}  // namespace

StepSlot::~StepSlot() {
  // A failure has nobody to go to, and is usual once the process has begun to exit.
  OnDevice(device_, [this]() -> std::optional<Error> {
    if (event_ == nullptr) return std::nullopt;
    GRADCOORD_TRY(Wait());
    GRADCOORD_CUDA(device_, cudaEventDestroy, event_);
    GRADCOORD_CUDA(device_, cudaFree, on_device_);
    return Check(cudaFreeHost(host_), "cudaFreeHost", device_);
  });
}

size_t StepSlot::BytesFor(const QueuedWork& work) {
  size_t bytes =
      kTables + work.tasks.size() * sizeof(Task) + work.group_ends.size() * sizeof(Decision);
  for (size_t i = 0; i < work.tensors.size(); ++i) {
    const size_t words = kFirstDigitWord + SquaresShape(work.tensors[i].dtype).Digits();
    bytes += sizeof(Task) + words * sizeof(Word);
    if (HasChecksum(work, i)) bytes += sizeof(Task) + sizeof(sketch::Projection);
  }
  for (const Fetch& fetch : work.fetches) bytes += fetch.bytes;
  return bytes;
}

bool StepSlot::HasTablesOf(const QueuedWork& work) const {
  return has_tables_ && std::ranges::equal(work.tensors, tensors_, SameElements) &&
         std::ranges::equal(work.firsts, firsts_) &&
         std::ranges::equal(work.group_ends, group_ends_) &&
         std::ranges::equal(work.tasks, tasks_, SameTask);
}

std::optional<Error> StepSlot::Query(bool& is_idle) const {
  const cudaError_t code = cudaEventQuery(event_);
  is_idle = code == cudaSuccess;
  std::optional<Error> error = Check(code, "cudaEventQuery", device_);
  return code == cudaErrorNotReady ? std::nullopt : error;
}

std::optional<Error> StepSlot::Wait() const {
  return Check(cudaEventSynchronize(event_), "cudaEventSynchronize", device_);
}

std::optional<Error> StepSlot::CheckDevice() const {
  bool is_idle = false;
  return OnDevice(device_, [&] { return Query(is_idle); });
}

std::optional<Error> StepSlot::Allocate(size_t bytes) {
  const size_t rounded = std::bit_ceil(std::max<size_t>(bytes, 4096));
  void* memory = nullptr;
  GRADCOORD_CUDA(device_, cudaEventCreateWithFlags, &event_, cudaEventDisableTiming);
  GRADCOORD_CUDA(device_, cudaMallocHost, &memory, rounded);
  host_ = static_cast<std::byte*>(memory);
  GRADCOORD_CUDA(device_, cudaMalloc, &memory, rounded);
  on_device_ = static_cast<std::byte*>(memory);
  bytes_ = rounded;
  return std::nullopt;
}

void StepSlot::WriteTables(const QueuedWork& work) {
  tensors_.assign(work.tensors.begin(), work.tensors.end());
  firsts_.assign(work.firsts.begin(), work.firsts.end());
  tasks_.assign(work.tasks.begin(), work.tasks.end());
  group_ends_.assign(work.group_ends.begin(), work.group_ends.end());
  std::vector<Item> reads;
  std::vector<Item> projections;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].size == 0) continue;
    const bool is_compared = HasChecksum(work, i);
    reads.push_back(Reading(tensors_[i], is_compared ? firsts_[i] : Backend::kNoChecksum, i));
    if (!is_compared) continue;
    Item& item = projections.emplace_back(reads.back());
    item.kernel = QueuedProjectKernel(tensors_[i].dtype);
    item.record_words = sizeof(sketch::Projection) / sizeof(Word);
  }
  const size_t writes = std::ranges::count_if(tasks_, [](auto& t) { return t.target.size > 0; });

  size_t table = kTables;
  size_t record = table + (reads.size() + projections.size() + writes) * sizeof(Task);
  for (const auto& [pass, items] : {std::pair(&read_, &reads), {&project_, &projections}}) {
    SortItems(*items);
    WriteTable(*items, reinterpret_cast<Task*>(host_ + table),
               reinterpret_cast<const Task*>(on_device_ + table), on_device_ + record,
               pass->launches);
    table += items->size() * sizeof(Task);
    pass->records = record;
    pass->record_bytes = RecordBytes(*items);
    pass->record_of.assign(tensors_.size(), 0);
    for (const Item& item : *items) {
      if (item.record_words > 0) pass->record_of[item.index] = record;
      record += item.record_words * sizeof(Word);
    }
  }
  groups_ = record;
  fetches_ = groups_ + group_ends_.size() * sizeof(Decision);
  WriteScalingTable(table);
}

// Each group has launches of its own, which read that group's decision.
void StepSlot::WriteScalingTable(size_t table) {
  write_.launches.clear();
  std::vector<Item> items;
  std::vector<KernelLaunch> launches;
  const bool has_groups = !group_ends_.empty();
  for (size_t group = 0, task = 0; task < tasks_.size(); ++group) {
    items.clear();
    for (const size_t end = has_groups ? group_ends_[group] : tasks_.size(); task < end; ++task) {
      const auto& [source, target] = tasks_[task];
      if (target.size == 0) continue;
      items.push_back(ItemOf(ScaleKernel(source.dtype, target.dtype), {source, target, true}));
    }
    SortItems(items);
    WriteTable(items, reinterpret_cast<Task*>(host_ + table),
               reinterpret_cast<const Task*>(on_device_ + table), nullptr, launches);
    table += items.size() * sizeof(Task);
    for (KernelLaunch& each : launches) {
      if (has_groups) each.launch.decision = GroupsIn(on_device_) + group;
      write_.launches.push_back(each);
    }
  }
}

std::optional<Error> StepSlot::QueueRead(const QueuedWork& work) {
  stream_ = static_cast<cudaStream_t>(work.place.stream);
  scalars_ = work.scalars;
  decide_ = work.decide;
  new (host_) Mailbox;
  return Mark([&]() -> std::optional<Error> {
    if (!HasTablesOf(work)) {
      has_tables_ = false;
      WriteTables(work);
      if (read_.records > kTables) {
        GRADCOORD_CUDA(device_, cudaMemcpyAsync, on_device_ + kTables, host_ + kTables,
                       read_.records - kTables, cudaMemcpyHostToDevice, stream_);
      }
      has_tables_ = true;
    }
    if (fetches_ > read_.records) {
      GRADCOORD_CUDA(device_, cudaMemsetAsync, on_device_ + read_.records, 0,
                     fetches_ - read_.records, stream_);
    }
    GRADCOORD_TRY(QueuePass(read_));
    std::byte* to = host_ + fetches_;
    for (const auto& [data, bytes, clears] : work.fetches) {
      GRADCOORD_CUDA(device_, cudaMemcpyAsync, to, data, bytes, cudaMemcpyDeviceToHost, stream_);
      if (clears) {
        GRADCOORD_CUDA(device_, cudaMemsetAsync, const_cast<void*>(data), 0, bytes, stream_);
      }
      to += bytes;
    }
    return std::nullopt;
  }());
}

std::optional<Error> StepSlot::QueueWrite() {
  const auto queue = [this]() -> std::optional<Error> {
    if (decide_) {
      // The stream waits for this function, and then finds its answer waiting.
      const auto decide = [](void* slot) {
        auto& self = *static_cast<StepSlot*>(slot);
        self.Answer(self.decide_(self));
      };
      GRADCOORD_CUDA(device_, cudaLaunchHostFunc, stream_, decide, this);
    }
    if (!project_.launches.empty()) {
      GRADCOORD_TRY(QueueWait(kProjectWait));
      GRADCOORD_TRY(QueuePass(project_));
    }
    GRADCOORD_TRY(QueueWait(kWriteWait));
    return QueuePass(write_);
  };
  return OnDevice(device_, [&] { return Mark(queue()); });
}

std::optional<Error> StepSlot::QueuePass(const Pass& pass) {
  for (auto [kernel, launch] : pass.launches) {
    if (launch.decision == nullptr) launch.decision = reinterpret_cast<const Decision*>(on_device_);
    GRADCOORD_TRY(Queue(kernel, launch, launch.tiles, max_blocks_, device_, stream_));
  }
  if (pass.record_bytes == 0) return std::nullopt;
  GRADCOORD_CUDA(device_, cudaMemcpyAsync, host_ + pass.records, on_device_ + pass.records,
                 pass.record_bytes, cudaMemcpyDeviceToHost, stream_);
  return std::nullopt;
}

std::optional<Error> StepSlot::QueueWait(unsigned wait) {
  WaitLaunch launch{&mailbox(), wait, reinterpret_cast<Decision*>(on_device_)};
  if (wait == kWriteWait) {
    launch.scalars = scalars_;
    launch.answered_groups = GroupsIn(host_);
    launch.groups = GroupsIn(on_device_);
    launch.group_count = group_ends_.size();
  }
  void* arguments[] = {&launch};
  return Check(
      cudaLaunchKernel<WaitFunction>(WaitKernel(), dim3(1), dim3(1), arguments, 0, stream_),
      "cudaLaunchKernel", device_);
}

std::optional<Error> StepSlot::Mark(const std::optional<Error>& error) {
  if (is_captured_) return error;
  std::optional<Error> marked = Check(cudaEventRecord(event_, stream_), "cudaEventRecord", device_);
  // Or the slot would seem idle while the stream still has work for it.
  if (marked) bytes_ = 0;
  return error ? error : marked;
}

unsigned StepSlot::Reached() const {
  return std::atomic_ref(mailbox().reached).load(std::memory_order_acquire);
}

void StepSlot::Stats(size_t tensor, TensorStats& stats) const {
  const size_t record = read_.record_of[tensor];
  ReadRecord(tensors_[tensor].dtype,
             record == 0 ? nullptr : reinterpret_cast<const Word*>(host_ + record), stats);
}

sketch::Projection StepSlot::ProjectionOf(size_t tensor) const {
  sketch::Projection projection;
  const size_t record = project_.record_of[tensor];
  if (record != 0) std::memcpy(&projection, host_ + record, sizeof projection);
  return projection;
}

void StepSlot::Project(uint64_t salt) {
  // With nothing to project, the stream is at its last wait already.
  if (mailbox().answered == 0) Post(kProjectWait, {{.salt = salt, .projects = 1}});
}

void StepSlot::Answer(const Verdict& verdict) {
  const auto decide = [&](Factor factor) {
    return verdict.clears ? Decision{.factor = {0, 0}, .clears = 1} : Decision{.factor = factor};
  };
  for (size_t i = 0; i < group_ends_.size(); ++i) {
    GroupsIn(host_)[i] = decide(verdict.factors.empty() ? verdict.factor : verdict.factors[i]);
  }
  Post(kWriteWait, {decide(verdict.factor), verdict.scalars});
}

void StepSlot::Post(unsigned wait, const Mailbox::Answer& answer) {
  mailbox().answers[wait - 1] = answer;
  std::atomic_ref(mailbox().answered).store(wait, std::memory_order_release);
}

}  // namespace gradcoord::kernels::cuda
