"""Makes DistributedDataParallel sum, and makes each rank take part in each of its sums.

DDP compares a hook's annotations with the types themselves, so they are not postponed here.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from gradcoord import ArgumentError, LayoutError
from gradcoord.torch._internals.ddp import GradBucket, HookState, Reducer, hooks
from gradcoord.torch._internals.modules import never_traced
from gradcoord.torch._internals.tensors import version
from gradcoord.torch._ranks import reporting
from gradcoord.torch._stepper.clearing import Watch
from gradcoord.torch._stepper.engines.all_reduce import all_reduce
from gradcoord.torch._stepper.held import Held, gradient_dtype
from gradcoord.torch._stepper.hooks import thawed

_State = tuple[weakref.ref[Tensor], int] | None
_COMPRESSING = {
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}
_begin_forward = reporting.waiting(Reducer.begin_forward)


class Ddp(HookState):
    """One for each wrapper, however many Steppers it has had.

    A sum takes in all of `.grad`, so a second would count the first once for each rank. From
    `begin` to `end`, what has been summed therefore moves to `summed` before the next backward. At
    other times it stays where `zero_grad` can clear it, and each rank keeps an equal share.
    """

    @classmethod
    def of(cls, module: DistributedDataParallel, name: str) -> Self:
        for _, state in hooks(module):
            if isinstance(state, cls):
                state.reset()
                return state
        return cls(module, name)

    def __init__(self, module: DistributedDataParallel, name: str) -> None:
        self._reducer = Reducer(module)
        _refuse_unsupported(module, self._reducer, name)
        self._module: Any = module
        self.sent_as = next((_COMPRESSING[h] for h, _ in hooks(module) if h in _COMPRESSING), None)
        self.ranks = dist.get_process_group_ranks(module.process_group)
        # These need the same backward on every rank, and it must sum.
        self.rigid = bool(module.static_graph or module.skip_all_reduce_unused_params)
        self.managed: list[Tensor] = []
        self.parameters: list[Tensor] = []  # Those of them that are trained.
        self.summed = Held()
        self._unsummed = Held()  # Local gradients that are narrower than float32.
        self._before: list[_State] = []
        self.watch = Watch()
        self.in_window = self._has_begun = self._has_paused_sync = False
        self.reset()
        module.register_forward_pre_hook(_before_forward)
        module.register_forward_hook(_after_forward, always_call=True)

    def release(self) -> None:
        self.users -= 1
        if self.users == 0:
            self.summed.clear()
            self._unsummed.clear()
            self.in_window = self._has_begun = self._must_share = False
            self.set_sync(True)
            self.end_window()

    def begin(self) -> bool:
        """Returns whether `.grad` is a sum already."""
        self.share_sum()
        self._has_begun = True
        return self._is_summed

    def end(self) -> None:
        self._has_begun = False

    def will_write(self, parameter: Tensor) -> bool:
        """Whether a backward that reaches it changes all of the wrapper's gradients."""
        return (self._expects_backward or self._must_share) and parameter in self._is_sparse

    def share_sum(self) -> None:
        """Before anything is added to `.grad`. No sooner, as the caller may still use the sum."""
        for parameter in self.parameters if self._must_share else ():
            if parameter.grad is not None:
                parameter.grad.detach().div_(len(self.ranks))
        self._must_share = False

    def refuse_join(self) -> None:
        if self._reducer.has_joined:
            raise ArgumentError(
                "DDP's join() cannot stand in for a Stepper's rounds. Wrap the model anew, and let "
                "a rank whose data has ended run empty windows until a step's weight is 0"
            )

    @property
    def has_sparse(self) -> bool:
        return any(self._is_sparse.values())

    def reset(self) -> None:
        """Forgets the window, and a sum that was begun. Every rank calls it."""
        self.summed.clear()
        self._unsummed.clear()
        self._is_summed = self._has_run_forward = self._is_aligned = self._must_share = False
        self._build_reducer()
        self.set_sync(True)
        self._module.require_forward_param_sync = True

    def set_sync(self, sync: bool) -> None:
        self._module.require_backward_grad_sync = sync or self.rigid

    def hold(self) -> None:
        """Readies `.grad` for more local gradients. Another sum is then due."""
        if self._is_summed:
            self.summed.take(self.parameters if self._has_begun else ())
            self._must_share = not self._has_begun
            self.end_window()

    def enter_window(self) -> None:
        self.hold()
        if self._expects_backward and not self.rigid:
            # After a forward that had no backward, the next would sum even with sync off.
            self._build_reducer()
            self._has_run_forward = False
        self.in_window = True
        self.align()

    def align(self) -> None:
        """Makes the collectives of DDP's forward: once for each sum, however many forwards run."""
        if self._is_aligned or self._is_summed:
            return
        self._follow_requires_grad()
        with _keeping_gradients([] if self._reducer.has_final_buckets else self.parameters):
            _begin_forward(self._reducer)
        self._is_aligned = True

    def prepare_backward(self) -> None:
        """Until the backward that sums, narrow gradients add up in float32."""
        self.hold()
        if not self._module.require_backward_grad_sync:
            self._unsummed.take(self._narrow)
            return
        self._unsummed.release(self._unsummed)
        self._before = [_state(parameter) for parameter in self.parameters]

    def complete_backward(self) -> None:
        """Completes the sum that the other ranks are in, whatever this rank's loss reached."""
        states, self._before = self._before, []  # Weak references cannot be pickled.
        if self._is_summed or not self._module.require_backward_grad_sync:
            return
        if self._reducer.is_summing:
            pairs = zip(self.parameters, states, strict=True)
            unused = [parameter for parameter, before in pairs if _is_unchanged(parameter, before)]
            if unused and not self._module.find_unused_parameters:
                with thawed(unused):
                    self._connected_zero(unused).backward()  # type: ignore[no-untyped-call]
        self.sync()

    def sync(self) -> None:
        """After `align`: sums `.grad` if backward has not."""
        if self._is_summed:
            return
        if self._reducer.is_summing:
            raise ArgumentError(
                "DDP's sum is incomplete, because backward left out some of its parameters. "
                "Construct it with find_unused_parameters=True"
            )
        if not self._has_run_forward:
            self._follow_requires_grad()
        self._unsummed.release(self._unsummed)
        with thawed(self.parameters):  # The reducer waits for those too that were frozen since.
            zero = self._connected_zero(self.parameters)
            self._reducer.expect_backward(zero)
            zero.backward()  # type: ignore[no-untyped-call]

    def end_window(self) -> None:
        self._is_summed = False
        self._module.require_forward_param_sync = True

    def _build_reducer(self) -> None:
        module = self._module
        named = module.module.named_parameters()
        self.managed = [p for name, p in named if name not in module.parameters_to_ignore]
        managed = set(self.managed)
        self._requires_grad = [p.requires_grad for p in self.managed]
        # A reducer needs parameters.
        with thawed(p for p in managed if not any(self._requires_grad) and p.is_floating_point()):
            self._is_sparse = {
                p: sparse for p, sparse in self._reducer.trained().items() if p in managed
            }
            self.parameters = list(self._is_sparse)
            with _keeping_gradients(self.parameters):
                self._reducer.replace(self._is_sparse, Ddp._sum_bucket, self)
        self._narrow = [p for p in self.parameters if gradient_dtype(p).itemsize < 4]
        self._expects_backward = False

    def _follow_requires_grad(self) -> None:
        now = [p.requires_grad for p in self.managed]
        if any(now) and now != self._requires_grad:
            self._build_reducer()

    def before_forward(self) -> None:
        module = self._module
        if self.users == 0:
            return
        reporting.before_forward()
        if not any(p.requires_grad for p in self.managed):
            # As a critic is for the generator's loss. The reducer must expect no backward.
            if module.require_backward_grad_sync and not self.rigid:
                module.require_backward_grad_sync, self._has_paused_sync = False, True
        elif torch.is_grad_enabled():
            with self.watch.moving():
                self.hold()
                self.align()
                if not self._has_run_forward:
                    self._follow_requires_grad()
                if module.require_backward_grad_sync:
                    self._unsummed.release(self._unsummed)
                    self._expects_backward = True
            self._has_run_forward = True
        if self._is_aligned or self.in_window:
            module.require_forward_param_sync = False

    def after_forward(self) -> None:
        if self._has_paused_sync:
            self._module.require_backward_grad_sync, self._has_paused_sync = True, False

    @never_traced
    def _sum_bucket(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        if bucket.is_last():
            self._is_summed = True
            self._has_run_forward = self._is_aligned = self._expects_backward = False
            if self.users:
                reporting.wait_out_backward()
        divisor = 1 if self.users else len(self.ranks)
        return all_reduce(bucket.buffer(), self._module.process_group, self.sent_as, divisor)

    def _connected_zero(self, parameters: list[Tensor]) -> Tensor:
        # The reducer takes a missing dense gradient as zeros, but not a missing sparse one.
        gradients = [_sparse_zeros(p) if self._is_sparse[p] else None for p in parameters]
        with torch.enable_grad():
            zero: Tensor = _Reach.apply(gradients, *parameters)
        return zero


# Functions, not bound methods, so that a wrapper can still be copied and pickled.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(module: DistributedDataParallel, _: object) -> None:
    for _hook, state in hooks(module):
        if isinstance(state, Ddp):
            state.before_forward()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(module: DistributedDataParallel, *_: object) -> None:
    for _hook, state in hooks(module):
        if isinstance(state, Ddp):
            state.after_forward()


class _Reach(torch.autograd.Function):
    """A zero whose backward reaches parameters, so that DDP takes them as ready."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:  # noqa: ANN401
        ctx.gradients = gradients
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        return None, *ctx.gradients


@contextlib.contextmanager
def _keeping_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """New buckets replace gradients by views, which would hide that they are the last step's."""
    gradients = [parameter.grad for parameter in parameters]
    yield
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _sparse_zeros(parameter: Tensor) -> Tensor:
    rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[1:])
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)


def _state(parameter: Tensor) -> _State:
    # Not its id, which the view that DDP puts in its place may get.
    gradient = parameter.grad
    return None if gradient is None else (weakref.ref(gradient), version(gradient))


def _is_unchanged(parameter: Tensor, before: _State) -> bool:
    """Whether backward has added nothing to the gradient."""
    gradient = parameter.grad
    if gradient is None or before is None:
        return gradient is None and before is None
    return gradient is before[0]() and version(gradient) == before[1]


def _refuse_unsupported(module: DistributedDataParallel, reducer: Reducer, name: str) -> None:
    if feature := reducer.unsupported_feature():
        raise LayoutError(
            f'parameter "{name}" is under DDP with {feature}, which the Stepper cannot make '
            "sum. Use plain DDP, or fully_shard"
        )
    for hook, _ in hooks(module):
        if hook is not default_hooks.allreduce_hook and hook not in _COMPRESSING:
            raise LayoutError(
                f'parameter "{name}" is under DDP with the communication hook {hook.__qualname__}, '
                "which may sum or average. Remove it: the Stepper registers one that sums, and "
                "keeps torch's fp16_compress_hook and bf16_compress_hook"
            )
