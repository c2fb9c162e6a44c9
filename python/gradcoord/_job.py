"""One rank's job, groups and layouts. They are together because each leads to the others."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Self

from gradcoord import _checks, _native
from gradcoord._checks import Path
from gradcoord._connect import shutdown
from gradcoord._errors import Error
from gradcoord._layout import LayoutSteps, native_shard
from gradcoord._notices import Notices
from gradcoord._progress import InPhase, Phase
from gradcoord._rounds import Refusing, Rounds
from gradcoord._values import Shard

all_jobs: "weakref.WeakSet[Job]" = shutdown.jobs


class Layout(LayoutSteps):
    """The shards that `group` has declared.

    Each step is one round of that group, on `{name: array}`. After an error, or if any value is
    not finite, no rank has written anything. It takes one call at a time.

    Any DLPack array of float16, bfloat16, float32 or float64 will do, on the CPU or a GPU, and none
    is copied. Give None or no entry for a shard that has no gradient. An array holds the shard's
    own elements, and may be padded to the length of an even split. Padding is never read, and is
    zero after a write. torch's autograd learns of every write.

    These are an ArgumentError that names the array:

    - One with gaps or a negative stride. Any dense order works, unless the array is padded or goes
      to an accumulator. `out` must have the same order.
    - In a call that writes, one that is read-only, or whose library does not say that it can be
      written, as with JAX. Give `out`, `write=False` or a copy.
    - One on a GPU that has no `__dlpack_device__`, or whose `__dlpack__` takes no `stream`.
    - A tensor whose storage was freed or shrunk, as sharding engines do.
    - A DTensor, for which give its `to_local()`.
    - One that is sparse, masked, complex or of integers.

    On a GPU, work on torch's tensors is in order with torch's current stream. Other libraries'
    arrays are read and written on the default stream, and the call waits for that work.
    """

    group: "Group"


class Group(Rounds):
    """Ranks that make the same calls in the same order.

    Each call is one round, and gives every member the same answer or the same error; one rank's
    bad argument fails it for all. A `tag` is any label that must match too.
    """

    def __init__(self, job: "Job", native: _native.Group, ranks: list[int]) -> None:
        super().__init__(native, job._notices)
        self._job = job
        self._ranks = ranks

    @property
    def job(self) -> "Job":
        """The job that the group belongs to."""
        return self._job

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the job, ascending."""
        return list(self._ranks)

    def declare(self, shards: Iterable[Shard]) -> Layout:
        """Declares every floating parameter that this rank holds, and checks the whole.

        Ranks may hold different partitions, or none. Declare frozen parameters too, and a tied one
        once. It is a LayoutError unless each partition's holders agree on `shape`, `replicas` and
        `frozen`, and their shards make exactly `replicas` complete copies. Those may differ in
        `shard_world`.
        """
        with Refusing(self.refuse_layout):
            listed = _checks.items("`shards`", shards, _native.most_shards)
            declared = [native_shard(shard) for shard in listed]
        return Layout(self, self._round(self._native.declare, declared))

    def restore_layout(self, path: Path) -> Layout:
        """Declares the shards that `Layout.save` wrote on this rank."""
        with Refusing(self.abort):
            name = _checks.file_name(path)
        return Layout(self, self._round(self._native.restore_layout, name))

    def __repr__(self) -> str:
        return f"<gradcoord.Group: rank {self.rank} of {self.world_size}>"


class Job(Group):
    """What `connect` returns. It is also the group of all the job's ranks.

    Any thread may call it, but a rank is in one round at a time. It closes when nothing refers to
    it, or at exit. A forked child cannot use it, and does not disturb it.
    """

    def __init__(self, native: _native.Job, notices: Notices, options: _native.Options) -> None:
        # Not Group's, since a job that referred to itself would not close when it is dropped.
        Rounds.__init__(self, native, notices)
        notices.rank = self.rank
        self.address = native.address()
        """The coordinator's HOST:PORT, or several with commas between them."""
        self.name = native.name()
        """As it was given, or as `connect` made it up."""
        self._is_named = bool(options.job)  # By the caller or the environment.
        self._membership = native
        self._reporter = notices.reporter = native.reporter()
        notices.native.wake()  # It may have been asked to look already.
        self._groups = weakref.WeakValueDictionary[tuple[int, str], Group]()
        # Until an elastic loop's epoch has its state: each layout that a Stepper skips spikes on,
        # and the history that it began with.
        self._judged: list[tuple[Layout, object]] | None = None
        self._close = shutdown.Closer(self, native, notices, elastic=options.max_workers > 0)

    @property
    def job(self) -> "Job":
        """The job itself, so that it can stand for a group."""
        return self

    @property
    def ranks(self) -> list[int]:
        """All its ranks, ascending."""
        return list(range(self.world_size))

    @property
    def epoch(self) -> int:
        """From 1; it rises with each rejoin."""
        return self._membership.epoch()

    @property
    def holders(self) -> list[int]:
        """The ranks that came to this epoch with the newest state. If none, use a checkpoint."""
        return self._membership.holders()

    @property
    def progress(self) -> int:
        """What the holders gave to `rejoin`."""
        return self._membership.progress()

    @property
    def ending(self) -> bool:
        """Whether members are to change. All learn it from one step, which did commit.

        Apply that step, save what must be saved, and rejoin or close.
        """
        return self._membership.ending()

    @property
    def leave_requested(self) -> bool:
        """Whether this process has called `request_leave`."""
        return self._membership.leave_requested()

    @property
    def drained(self) -> bool:
        """Whether `gradcoord drain` has asked for this worker. It is known no later than `ending`.

        Save what only this worker has. `rejoin` then waits, as a spare's does.
        """
        return self._membership.drained()

    @property
    def newcomers(self) -> int:
        """Workers that an elastic job would admit at its next boundary, as of a heartbeat."""
        return self._membership.newcomers()

    @property
    def local_address(self) -> str:
        """An IP address at which the epoch's other ranks can reach this one.

        It is loopback while all share one host, so ask again in each epoch. Unavailable if no
        address leads to the other hosts.
        """
        return self._membership.find_endpoint("")[0]

    @property
    def closed(self) -> bool:
        """Whether this process has closed the job."""
        return self._close.closed

    def phase(self, name: Phase, *, step: int | None = None) -> InPhase:
        """Says what the training thread does from now on, so that a hang or a slow rank is placed.

        The phases of a step are "data", "forward", "backward", "engine" and "optimizer", and
        "other" lies between steps. Time in "engine" is a wait for other ranks, and not work.

        A rank in "evaluation", "compilation" or "checkpoint" is not taken to hang. As a `with`
        block, the phase before comes back at its end. `step` is the number of the step in progress,
        from which the job counts on; give it after resuming from a checkpoint. It is not a round,
        and does nothing on another thread or in a forked child.
        """
        phase = _checks.choice("the phase", name, _native.Phase)
        number = None if step is None else _checks.whole("step", step)
        if not self._notices.follow_this_thread(insist=False):
            return InPhase(None, phase)
        if name == "data":
            self._notices.on_data()
        if number is not None:
            self._reporter.set_step(number)
        return InPhase(self._reporter, phase)

    def group(self, name: str, ranks: Iterable[int]) -> Group:
        """Opens a group with its own order of rounds, until the epoch ends.

        Each of `ranks` calls this with the same list. Asking again is not a round.
        """
        members = sorted(_checks.wholes_of("ranks", ranks, 32, _native.most_ranks))
        native = self._membership.open_group(_checks.text("the group's name", name), members)
        return self._groups.setdefault((self.epoch, name), Group(self, native, members))

    def set_key(self, key: str, value: bytes | str) -> None:
        """Sets a key of the epoch's store, once. Setting the same value again is harmless."""
        if not isinstance(value, bytes | bytearray | memoryview):
            value = _checks.text("the value", value).encode()
        _checks.text("the key", key)
        self._membership.set_key(key, _checks.octets(f'the value of key "{key}"', value))

    def get_key(self, key: str, timeout: float = 60.0) -> bytes:
        """Waits for a rank to set the key; Unavailable after `timeout` seconds."""
        return self._membership.get_key(
            _checks.text("the key", key), _checks.milliseconds("timeout", timeout)
        )

    def watch(self, callback: Callable[[Error], object]) -> contextlib.AbstractContextManager[None]:
        """Within the block, calls `callback(error)` on a failure that finds this rank busy.

        Use it to break the tensor engine's connections. It may run on any thread, must return
        promptly, and must not call the job. The rank's next call raises the same error.
        """
        return self._notices.watch(callback)

    def rejoin(self, progress: int | None = None) -> None:
        """Returns when the next epoch has formed. Make groups and layouts again.

        Give `progress`, the steps applied, if this process holds the job's state or its shard. In
        an elastic job `rank` and `world_size` change, so no other thread may use it meanwhile.
        """
        if progress is not None and (progress := _checks.whole("progress", progress)) < 0:
            raise _checks.wrong("progress", progress, "a number of steps, or None")
        self._membership.rejoin(progress)
        self._notices.deliver()
        self._notices.alarm = self._notices.unheard = None
        self._notices.rank = self.rank

    def _check_fresh_start(self) -> None:
        """Raises if training must not start from step 0. Call it when nothing has the state.

        It makes no round, and raises the same on every rank: JobFinished for latecomers, or
        JoinError if the coordinator lost the job and its members have not come back.
        """
        self._round(self._membership.check_fresh_start)

    def _mark_finished(self) -> None:
        """Has closing finish the job for everybody, also for members that then rejoin."""
        self._membership.mark_finished()

    def request_leave(self) -> None:
        """Ends the epoch at its next boundary, where this process should close the job.

        Closing then does not tell spares that the job has finished. A signal handler may call it.
        """
        self._membership.request_leave()

    def close(self) -> None:
        """Leaves the job. Ranks that then wait on this one get an OrderError.

        In an elastic job they get MembershipChanged. Spares get JobFinished once all members have
        closed it, except after `request_leave`, on an exception or on `sys.exit`. An exception
        that ends the job becomes its recorded cause, and is as this rank's death to the others.
        """
        self._close(cause=sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _kind: object = None, error: BaseException | None = None, *_: object
    ) -> None:
        self._close(failing=error is not None, cause=error)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"at {self.address}"
        return f"<gradcoord.Job {self.name!r}: rank {self.rank} of {self.world_size}, {state}>"
