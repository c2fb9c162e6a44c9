"""The exact global norm and loss of a distributed training step, checked across ranks.

Every wait and every pass over tensors releases the GIL. Signal handlers run while a call waits. If
one raises, the rank drops out of its epoch: its peers get MembershipChanged, and all may rejoin.

A forked child, such as a DataLoader's worker, does not disturb its parent's job, but can neither
use it nor connect, because gRPC does not survive a fork. The child does hold the parent's sockets.
If it outlives a parent that was killed, the peers hear of that only after the coordinator's
`--silence-timeout`.

Passes over tensors use this rank's share of the machine's cores, or GRADCOORD_THREADS. On the main
thread they run on torch's OpenMP threads, if those are from half to all of that share.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gradcoord import _native
from gradcoord._accumulator import Accumulator
from gradcoord._alone import clip
from gradcoord._balance import Balance
from gradcoord._connect.joining import connect
from gradcoord._errors import (
    ArgumentError,
    AuthError,
    BalanceError,
    Error,
    JobFinished,
    JoinError,
    LayoutError,
    MembershipChanged,
    OrderError,
    ReplicaError,
    StallError,
    Unavailable,
)
from gradcoord._job import Group, Job, Layout
from gradcoord._settings import SkipSpikes
from gradcoord._totals import LossTotals
from gradcoord._values import (
    AccumulatorStats,
    BackwardResult,
    CompletedLoss,
    Origin,
    ScopeRecord,
    Shard,
    StepResult,
    WindowResult,
)

__version__: str = _native.version

__all__ = [
    "Accumulator",
    "AccumulatorStats",
    "ArgumentError",
    "AuthError",
    "BackwardResult",
    "Balance",
    "BalanceError",
    "CompletedLoss",
    "Error",
    "Group",
    "Job",
    "JobFinished",
    "JoinError",
    "Layout",
    "LayoutError",
    "LossTotals",
    "MembershipChanged",
    "OrderError",
    "Origin",
    "ReplicaError",
    "ScopeRecord",
    "Shard",
    "SkipSpikes",
    "StallError",
    "StepResult",
    "Unavailable",
    "WindowResult",
    "clip",
    "connect",
]

if TYPE_CHECKING:
    from gradcoord import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        # Only those who use gradcoord.torch need torch, and wait for it to load.
        if name == "torch":
            return importlib.import_module("gradcoord.torch")
        raise AttributeError(f"module 'gradcoord' has no attribute {name!r}")
