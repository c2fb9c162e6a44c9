"""Saves and restores a window on all ranks together."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from gradcoord import ArgumentError
from gradcoord.torch._ranks.agreement import require_agreement
from gradcoord.torch._ranks.guards import complete_collectives
from gradcoord.torch._stepper import window_file
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.steps import Steps
from gradcoord.torch._stepper.window_file import Saved


def save(steps: Steps, path: str | os.PathLike[str]) -> None:
    if steps.window is not None:
        # Before any round: a rank with a shorter window is already in the engine's sum.
        with steps.guarded():
            steps.check_cleared()
            steps.gradients.gather()
            complete_collectives()
    try:
        _write(steps, path)
    finally:
        steps.left_gradients()


def _write(steps: Steps, path: str | os.PathLike[str]) -> None:
    group, gradients, window = steps.group, steps.gradients, steps.window
    with failing_together(group):
        steps.refuse_pending()
        if window is not None:
            window.settle()
    moment = int(group.all_reduce([secrets.randbits(48)], "max", tag="save")[0])
    with failing_together(group):
        saved = Saved(moment, window, steps.statistics, gradients.held)
        window_file.save(Path(path), saved, _owner(steps), gradients.names)
    group.barrier(tag="saved")


def load(steps: Steps, path: str | os.PathLike[str]) -> Saved:
    """Returns only if every rank has a good file from the same save. It changes nothing."""
    group = steps.group
    with failing_together(group):
        steps.gradients.follow_model()
        saved = window_file.load(Path(path), _owner(steps), steps.gradients.names)
        if saved.window is not None and saved.window.scale != (scale := steps.scaling.scale()):
            raise ArgumentError(
                f'cannot load "{path}": the loss scale is {saved.window.scale} in the file, but '
                f"{scale} here. A GradScaler's state must be loaded first"
            )
    require_agreement(
        group,
        [row[0] for row in group.all_gather([saved.moment], tag="restore")],
        lambda other: f'cannot load "{path}": rank {group.ranks[other]} has a file of another save',
    )
    return saved


def _owner(steps: Steps) -> dict[str, object]:
    """What a file's Stepper must have in common with this one."""
    owner: dict[str, object] = {
        "the rank": steps.group.rank,
        "the number of ranks": steps.group.world_size,
        "normalize": steps.normalize,
    }
    for shard in steps.gradients.layout.shards:
        owner[f'parameter "{shard.name}"'] = (
            f"shard {shard.shard_rank} of {shard.shard_world} of {list(shard.shape)}"
        )
    return owner
