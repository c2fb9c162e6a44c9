"""The store through which torchrun's agents number their workers, and wait for each other."""

import contextlib
import json
import logging
from collections.abc import Iterator

from gradcoord import ArgumentError, Error, Job, MembershipChanged
from gradcoord.torch._elastic.store import EpochStore

_log = logging.getLogger("gradcoord")
_ROLE = "torchelastic/role_info/"
_RANKS = "torchelastic/assigned_ranks/"
_EXIT = "torchelastic/agent/terminal_state"


def vote_on_restart(job: Job, *, finished: bool) -> bool:
    """Whether to restart for newcomers, which is so unless a node has finished.

    The failed round calls every agent here, and the next lets all go at once. None then takes the
    end of a peer's workers for a failure of its own, which would use up a restart.
    """
    try:
        with contextlib.suppress(ArgumentError):
            job.abort("nodes are waiting to join")
        return not job.all_reduce([finished], "max", tag="restart")[0]
    except Error:
        return True


class AgentStore(EpochStore):
    """An exception while workers are numbered would end the agent.

    So if a node is lost just then, this store answers as if all nodes were like this one. The
    workers that start are stopped at the agent's first look, long before they could meet.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.has_finished = False
        self._role: dict[str, int] = {}

    def set(self, key: str, value: str | bytes) -> None:
        if key.startswith(_ROLE):
            self._role = json.loads(value)
        with self._outliving_a_loss(key):
            super().set(key, value)

    def get(self, key: str) -> bytes:
        with self._outliving_a_loss(key):
            return super().get(key)
        node, workers = int(key.rpartition("/")[2]), self._role["local_world_size"]
        if key.startswith(_ROLE):
            return json.dumps(self._role | {"rank": node}).encode()
        return json.dumps([node * workers, self._job.world_size * workers] * 2).encode()

    def add(self, key: str, value: int) -> int:
        if not key.startswith(_EXIT):
            return super().add(key, value)
        # The exit barrier. Rank 0 counts, since a shared counter takes nodes² requests.
        self.has_finished = True
        self._job._mark_finished()  # No other node can restart its workers without this one's.
        _log.info("this node has finished, and waits for the others")
        rank, nodes = self._job.rank, self._job.world_size
        self.set(f"{key}/{rank}", "")
        if rank != 0:
            return 0
        self.wait([f"{key}/{peer}" for peer in range(nodes)])
        return nodes

    def _advance(self, key: str, timeout_s: float = 0.0) -> bool:
        try:
            return super()._advance(key, timeout_s)
        except ArgumentError:  # An agent has called the vote.
            if vote_on_restart(self._job, finished=self.has_finished):
                raise MembershipChanged("the nodes restart, to admit others") from None
            return False

    @contextlib.contextmanager
    def _outliving_a_loss(self, key: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if isinstance(error, ArgumentError) or not key.startswith((_ROLE, _RANKS)):
                raise
            self._job._notices.alarm = error
