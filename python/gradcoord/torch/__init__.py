"""gradcoord for PyTorch: exact norms and losses under any parallel layout.

It works with torch 2.11 to 2.16. Before 2.16, a guard finds a rank that waits in its own `wait()`
on a Gloo send or receive only after 5 s, since torch does not record that wait.
"""

from gradcoord.torch import losses
from gradcoord.torch._clip.clip import clip_grad_norm_
from gradcoord.torch._elastic.epoch import Epoch
from gradcoord.torch._elastic.loop import run_elastic
from gradcoord.torch._elastic.objects import PerRank
from gradcoord.torch._elastic.sigterm import was_preempted
from gradcoord.torch._ranks.guards import engine_intact, guard
from gradcoord.torch._ranks.jobs import default_job
from gradcoord.torch._scope.scope import Route, Scope
from gradcoord.torch._scope.stages import ScopeError
from gradcoord.torch._stepper.pending import PendingStep
from gradcoord.torch._stepper.stepper import Stepper

__all__ = [
    "Epoch",
    "PendingStep",
    "PerRank",
    "Route",
    "Scope",
    "ScopeError",
    "Stepper",
    "clip_grad_norm_",
    "default_job",
    "engine_intact",
    "guard",
    "losses",
    "run_elastic",
    "was_preempted",
]
