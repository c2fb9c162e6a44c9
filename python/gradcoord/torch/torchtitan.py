"""torchtitan's gradient clipper, with an exact norm that the host does not wait for.

    from gradcoord.torch.torchtitan import GradientClipper

    config.optim.gradient_clipper = GradientClipper.Config()

torchtitan hands a clipper no names and no optimizer. For the options that need those, this module's
`Optim` stands in place of torchtitan's.
"""

from __future__ import annotations

import atexit
import dataclasses
import logging
import math
import weakref
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcoord import ArgumentError, Error
from gradcoord.torch._internals.groups import is_capturing
from gradcoord.torch._scalars import Scalars
from gradcoord.torch._stepper.pending import PendingStep
from gradcoord.torch._stepper.stepper import Stepper
from gradcoord.torch._trainers.steps import checked_options, warn_of

try:
    from torchtitan.components import optim
    from torchtitan.components.checkpointer.utils import canonical_fqn
except ImportError as error:
    raise ImportError(
        f"gradcoord.torch.torchtitan needs torchtitan 0.5: {error}",
        name=error.name,
    ) from error

__all__ = ["GradientClipper", "Optim"]

_Theirs: TypeAlias = Any  # What is only passed to or from torchtitan.
_Named: TypeAlias = list[tuple[str, nn.Parameter]]

_OPTIONS = frozenset({"epsilon", "replica_check", "replica_tolerance"})
_OPTIM_OPTIONS = frozenset({"fused", "max_norm", "norms", "skip"})
_NO_GRAPH = (
    "optim.enable_accelerator_graph is not supported, since a graph's replay cannot make the "
    "step's round. Turn it off; forward and backward may still be captured"
)

_logger = logging.getLogger("gradcoord")


class GradientClipper(optim.GradientClipper):  # type: ignore[misc]
    """Finds the norm and clips by it in one queued step, over all meshes and pipeline stages.

    torchtitan already divides its loss by the global number of tokens, and that is left to it. The
    step adds an exact norm, a check that the ranks' shards make up each parameter once, and a
    comparison of the gradients that have copies. It does not see backward, so it checks no balance.

    torchtitan stops before the update if the norm is not finite, which it also is after an error.
    On a GPU the error, which names the rank at fault, is logged as the process ends. It names a
    parameter by its stage and its place in the list, as `stage0.3`.

    `optim.enable_accelerator_graph` is refused.

    Attributes:
        pending: The last `PendingStep`, whose `result()` waits for it. None before the first.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(optim.GradientClipper.Config):  # type: ignore[misc]
        """Goes in the `gradient_clipper` of an `Optim.Config`."""

        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """For the `Stepper`: `epsilon`, `replica_check` and `replica_tolerance`. Under this
        module's `Optim` also `norms`, `skip`, `fused`, and a `max_norm` in place of `Optim`'s."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pending: PendingStep | None = None
        self._options = checked_options(config.options, _OPTIONS | _OPTIM_OPTIONS)
        self._stepper: Stepper | None = None
        self._history: dict[str, Any] | None = None  # A checkpoint's, until the next step.
        self._parameters: list[int] = []
        self._named: _Named = []  # These two are `Optim`'s to fill in.
        self._optimizers: list[Optimizer] = []

    def clip_grad_norm_(
        self, parameters: list[nn.Parameter], max_norm: float, *, parallelism_context: _Theirs
    ) -> Tensor:
        """Returns the norm before clipping: a float32 with no dimensions, on the device."""
        if is_capturing():
            raise ArgumentError(_NO_GRAPH)
        if self._stepper is None:
            named = self._named or self._by_place(parameters, parallelism_context)
            self._stepper, self._parameters = self._start(named), [id(p) for _, p in named]
        if list(map(id, parameters)) != self._parameters:
            self._stepper.abort("the clipper was given other parameters than in its first step")
        # A graph's replay writes the last step's tensors again, which must not pass for leftovers.
        torch.autograd.graph.increment_version([g for p in parameters if (g := p.grad) is not None])
        if self._history is not None:
            self._stepper.load_state_dict(self._history)
            self._history = None
        if "max_norm" not in self._options:
            self._stepper.max_norm = None if max_norm == math.inf else max_norm
        self.pending = pending = self._stepper.finish_async()
        norm = pending.norm.to(torch.float32)
        if not Scalars.is_queued(norm.device) and not (result := pending.result()).ok:
            warn_of(result, "the step is skipped" if result.skipped else "torchtitan stops")
        return norm

    def _spikes(self) -> dict[str, Any] | None:
        if self._history is not None or self._stepper is None:
            return self._history
        if self.pending is not None:
            self.pending.result()  # The history must have the last step.
        return self._stepper.state_dict()

    def _by_place(self, parameters: list[nn.Parameter], context: _Theirs) -> _Named:
        for name in self._options.keys() & _OPTIM_OPTIONS:
            raise ArgumentError(
                f"`{name}` needs the model and its optimizers, which a clipper is not given. "
                "Import Optim from gradcoord.torch.torchtitan in place of torchtitan's"
            )
        stages = context.get_optional_mesh("pp")
        stage = 0 if stages is None else stages.get_local_rank()
        return [(f"stage{stage}.{place}", each) for place, each in enumerate(parameters)]

    def _start(self, named: _Named) -> Stepper:
        """The Stepper sees only parameters, so FSDP and the schedule stay as they were set."""
        root = nn.Module()
        for name, parameter in named:
            *path, leaf = name.split(".")
            module = root
            for key in path:
                if not hasattr(module, key):
                    module.add_module(key, nn.Module())
                module = module.get_submodule(key)
            module.register_parameter(leaf, parameter)
        options: dict[str, Any] = {"max_norm": None, "optimizer": self._optimizers, **self._options}
        if options.get("skip") is not None:
            options["fused"] = True  # Only such an optimizer can skip with no wait for the device.
        stepper = Stepper(root, normalize="none", loss_replicas=1, balance_check="off", **options)
        atexit.register(_explain, weakref.ref(self))  # After the job's, so it runs before.
        return stepper


class Optim(optim.Optim):  # type: ignore[misc]
    """torchtitan's `Optim`, which also gives a `GradientClipper` the names and the optimizers.

        clipper = GradientClipper.Config(options={"skip": gradcoord.SkipSpikes()})
        config.optim = Optim.Config(optimizer=..., gradient_clipper=clipper)

    Patterns match the names that torchtitan's checkpoints have, and so do errors. The norms by
    group are in `gradient_clipper.pending.result()`. `skip` needs fused optimizers, as torchtitan's
    are by default. The learning rate moves on after a skipped step. With `skip`, checkpoints have
    the history of spikes in the scheduler's state, so gradcoord must be installed to resume from
    them. One that lacks the history still loads.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(optim.Optim.Config):  # type: ignore[misc]
        """As torchtitan's."""

        gradient_clipper: GradientClipper.Config = dataclasses.field(
            default_factory=GradientClipper.Config
        )

    def __init__(self, config: Config, *, model_parts: list[nn.Module], **more: _Theirs) -> None:
        if config.enable_accelerator_graph:
            raise ArgumentError(_NO_GRAPH)
        super().__init__(config, model_parts=model_parts, **more)
        if not isinstance(clipper := self.gradient_clipper, GradientClipper):
            raise ArgumentError("gradcoord's Optim needs gradcoord's GradientClipper")
        named = [(canonical_fqn(n), p) for part in model_parts for n, p in part.named_parameters()]
        clipper._named, clipper._optimizers = named, self.optimizers.optimizers
        if clipper._options.get("skip") is not None:
            _save_spikes_with(self.lr_schedulers, clipper)


class _Epoch(int):
    """Checkpoints name this class, so it must keep its name and its module."""

    spikes: dict[str, Any] | None

    def __new__(cls, number: int, spikes: dict[str, Any] | None) -> Self:
        made = super().__new__(cls, number)
        made.spikes = spikes
        return made

    def __reduce__(self) -> tuple[type[_Epoch], tuple[object, ...]]:
        return _Epoch, (int(self), self.spikes)


torch.serialization.add_safe_globals([_Epoch])


def _save_spikes_with(schedulers: _Theirs, clipper: GradientClipper) -> None:
    """A checkpoint must have every key that is asked of it, so this adds none.

    The history travels on `last_epoch`, in a form that torchtitan alone reads as that number.
    """
    save, load = schedulers.state_dict, schedulers.load_state_dict

    def state_dict() -> dict[str, Any]:
        state: dict[str, Any] = save()
        return state | {"last_epoch": _Epoch(state["last_epoch"], clipper._spikes())}

    def load_state_dict(state: dict[str, Any]) -> None:
        clipper._history = getattr(state["last_epoch"], "spikes", None)
        load(state | {"last_epoch": int(state["last_epoch"])})

    schedulers.state_dict, schedulers.load_state_dict = state_dict, load_state_dict


def _explain(clipper: weakref.ref[GradientClipper]) -> None:
    """torchtitan's assertion on the device ends the run before the next step could raise."""
    pending = getattr(clipper(), "pending", None)
    if pending is None or not Scalars.is_queued(pending.norm.device) or not pending.ready():
        return
    try:
        if not (result := pending.result()).finite:
            warn_of(result, "torchtitan stops")
    except Error as error:
        _logger.error("the last step failed: %s", error)
