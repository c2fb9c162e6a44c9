#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/server/config.h"
#include "gradcoord/server/events.h"
#include "gradcoord/v1/record.pb.h"
#include "gradcoord/v1/status.pb.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::server {

class EndedJobs;
class HeldStreams;
class Job;
struct CoordinatorContext;
struct JobSize;

// Names one stream. The caller never reuses one.
using StreamId = uint64_t;

// Many streams may share one message.
using Message = std::shared_ptr<const v1::CoordinatorMessage>;

// Whether a caller may see a job. An empty function sees everything.
using JobFilter = std::function<bool(std::string_view job)>;

// What the coordinator asks its caller to do.
struct Output {
  // In order. After a Goodbye the caller closes the stream; events from it are ignored.
  struct Send {
    StreamId stream;
    Message message;
  };
  struct Notice {
    bool warning;
    std::string text;
  };

  // To be answered with OnStored. A job has at most one outstanding.
  struct Write {
    std::string job;
    std::optional<v1::JobRecord> record;  // Or else remove the job's, if it has one.
    Time age{};  // Of the job's end, if the record has one. The caller fills in the wall clock's
                 // times.
  };

  std::vector<Send> sends;
  std::vector<Notice> notices;
  std::vector<Write> writes;
  std::vector<Event> events;
  // During a takeover: jobs that workers wait for, to be taken first. OnTaken answers each.
  std::vector<std::string> wanted;
};

// All of the coordinator's logic. It does no I/O and reads no clock: events and the time go in, and
// Output comes out, the same for the same events. It accepts any message. A Server owns one for
// each term, and holds its lock around every call. Not thread-safe.
//
// This class routes each stream to its Job, and keeps the jobs and ranks within the limits.
class Coordinator {
 public:
  // How often OnTick should be called. Timers and deadlocks are noticed no sooner.
  static constexpr Time kTick = std::chrono::milliseconds(50);

  // With `leadership` it serves one term of a store. It starts with the lease, and refuses a worker
  // with which a job's name and record could pass `max_record_bytes`. With none it asks for no
  // writes, and its jobs end with it.
  explicit Coordinator(const Config& config,
                       const std::optional<v1::Leadership>& leadership = std::nullopt,
                       std::optional<size_t> max_record_bytes = std::nullopt);
  ~Coordinator();

  // What is wrong with a stored record, or nothing.
  static std::optional<Error> Check(const v1::JobRecord& record);

  // From the first of these to the last, a job's workers are answered only after its OnTaken. So
  // each job can be fenced and read when it is wanted, and none waits for the others.
  void BeginTakeover();
  // Takes over a stored job that no worker has been answered about. Refuses a bad record. That
  // of a job that has ended is `age` old.
  std::optional<Error> Restore(const v1::JobRecord& record, Time now, Time age = {});
  // The job has been restored, or has no record. With a `failure`, its workers are to try again.
  void OnTaken(const std::string& job, const std::optional<Error>& failure, Time now);
  void EndTakeover(Time now);

  // The job's record could not be used, and its members are to be told `why`.
  void OnDamaged(const std::string& job, const std::string& why);
  // Jobs may be running that it has no record of. It gives their workers a moment to reconnect
  // before any elastic job forms its first epoch.
  void ExpectWorkers(Time now);

  // Answers a Write. After a failure the coordinator says why it waits, and writes again later.
  void OnStored(const std::string& job, const std::optional<Error>& failure, Time now);

  // Without its lease it still completes rounds, but evicts nobody, and forms and stores nothing.
  // Workers that wait for it are told `why`.
  void SetLease(bool held, Time now, const std::string& why = "");

  void OnOpen(StreamId stream, Time now);
  void OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now);
  void OnClose(StreamId stream, Time now);
  void OnTick(Time now);

  // Ends an open stream with a Goodbye, and goes on as after OnClose.
  void Dismiss(StreamId stream, const Error& error, Time now);

  // What the events so far have asked for. The caller acts on it and clears it.
  Output& output();

  // Jobs that the caller may not see take none of the reply's room.
  v1::StatusReply Status(const v1::StatusRequest& request, Time now,
                         const JobFilter& may_see = {}) const;

  // Asks the job's ranks for their stacks, for a later Status. They have all answered, or have had
  // their time, when AwaitsStacks is false.
  void WantStacks(const std::string& job, Time now);
  bool AwaitsStacks(const std::string& job, Time now) const;

  // The caller holds back a reply that has no error until the job IsStored.
  v1::DrainReply Drain(const v1::DrainRequest& request, Time now);
  bool IsStored(const std::string& job) const;

  // What counts against Config::max_bytes.
  size_t bytes_held() const;

 private:
  std::optional<Error> Join(StreamId stream, const v1::Join& join, Time now);
  bool HasMetALaterLeader(const v1::Join& join) const;
  Job& Add(const std::string& name, const JobSize& size);
  bool RemoveIfEnded(Job& job, Time now);

  const std::unique_ptr<CoordinatorContext> context_;
  std::map<std::string, std::unique_ptr<Job>> jobs_;
  size_t ranks_ = 0;  // The jobs' largest sizes, in all.
  const std::unique_ptr<EndedJobs> ended_;
  std::unique_ptr<HeldStreams> held_;  // Null unless a takeover is under way.
};

}  // namespace gradcoord::server
