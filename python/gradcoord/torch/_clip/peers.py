"""The ranks with which `clip_grad_norm_` makes rounds."""

import contextlib

import torch.distributed as dist

import gradcoord
from gradcoord._errors import PASSING, kind_and_text
from gradcoord.torch._ranks.jobs import job_over


class Peers:
    """The caller's group, or a job over some of torch's ranks, which are given ascending.

    Make its rounds in a `with` block, so that their errors name torch's ranks.
    """

    def __init__(self, members: gradcoord.Group | tuple[int, ...]) -> None:
        self.group = members if isinstance(members, gradcoord.Group) else job_over(members)
        # Asked now, as a failure may end torch's groups.
        is_own_job = isinstance(members, tuple) and len(members) < dist.get_world_size()
        self._own_ranks = members if isinstance(members, tuple) and is_own_job else ()

    def __enter__(self) -> gradcoord.Group:
        return self.group

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        ranks = self._own_ranks
        if not (ranks and isinstance(error, gradcoord.Error)):
            return
        if ranks[-1] != len(ranks) - 1:
            error.ranks = [ranks[rank] for rank in error.ranks]
            error.add_note(
                f"That message numbers the ranks of its round from 0. The ranks at fault are "
                f"{error.ranks} in the process group."
            )
        if not isinstance(error, PASSING):
            # The caller cannot reach this job to rejoin it, so the next call makes another.
            self.group.job.close()

    def tell(self, error: Exception) -> None:
        """Fails the round in which the others wait. This rank goes on to raise `error`."""
        with contextlib.suppress(gradcoord.Error), self as group:
            group.abort(f"clip_grad_norm_ failed: {kind_and_text(error)}")
