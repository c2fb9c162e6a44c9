"""Windows of microbatches."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, TypeVarTuple

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Named
from gradcoord._checks import Number, Path
from gradcoord._errors import ArgumentError, Error, describe
from gradcoord._job import Layout
from gradcoord._rounds import Refusing
from gradcoord._settings import MaxNorm, Norms, ReplicaCheck, SkipSpikes, settings
from gradcoord._sums import Forms, in_order
from gradcoord._totals import ByTerm, LossTotals, as_given, given_loss, term_weights
from gradcoord._values import AccumulatorStats, BackwardResult, WindowResult

Reduce = Callable[[dict[str, Any], dict[str, Any]], object]

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Accumulator:
    """Sums a window of microbatches, so that they train as the whole batch would.

    `tensors` is `{name: elements}` for a process alone, or a layout, which makes each window end
    in one round. A microbatch that is refused adds nothing. It takes one call at a time. Each sum
    is kept on the device of its first gradient.

    With a layout, a microbatch holds its shards, already summed across ranks. Or give
    `reduce(local, shards)`, which reads one dict of flat arrays and sums them into the other; a
    microbatch then holds `inputs`, by default the shards. `balance_check` checks those sums.

    `steps` is the microbatches in a full window, and `dtype` the sums' type: float32 or float64.
    `normalize` divides by the total weight, by one rank's microbatches, which must then be equal on
    all, or by nothing. The other settings are those of `Layout.finish_step`, with its `norms` and
    `skip`. A result's `gradients` are views of the accumulator's memory, which on a GPU is outside
    torch's cache.

    With `sync_on_last`, `reduce` runs once a window, and ranks may have different numbers of
    microbatches. Otherwise it runs after each. The balance check takes each rank to have its own
    batch, and covers the inputs that are named like a shard and have its length or its whole
    partition's. For other cases use `Layout.check_balance` first, and for a reduction that is no
    sum turn the check off.

    With a layout, one rank's failure fails the next round on all, and no window is lost. Its peers
    may be blocked in the engine, so break that in `Job.watch` and build it again. Then all ranks
    `reset`, or those whose windows are full `flush` while the others give what they lack.
    """

    def __init__(
        self,
        tensors: Mapping[str, int] | Layout,
        steps: int = 4,
        normalize: Literal["weight", "steps", "none"] = "weight",
        max_norm: MaxNorm = 1.0,
        epsilon: Number = 1e-6,
        *,
        dtype: object = "float32",
        loss_scale: Number = 1.0,
        loss_replicas: int = 1,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
        reduce: Reduce | None = None,
        inputs: Mapping[str, int] | None = None,
        sync_on_last: bool = True,
        balance_check: ReplicaCheck = "error",
        norms: Norms = None,
        skip: SkipSpikes | None = None,
    ) -> None:
        options = _native.AccumulatorOptions(
            _checks.whole("steps", steps),
            _checks.choice("normalize", normalize, _native.Normalize),
            _is_float64(dtype),
            settings(
                max_norm,
                epsilon,
                loss_scale,
                loss_replicas,
                step,
                replica_check,
                replica_tolerance,
                norms=norms,
                skip=skip,
            ),
        )
        if reduce is None and inputs is not None:
            raise ArgumentError("`inputs` needs `reduce`")
        if reduce is not None and not callable(reduce):
            raise _checks.wrong("reduce", reduce, "a function")
        self._layout = tensors if isinstance(tensors, Layout) else None
        self._weighted = normalize == "weight"
        self._reduce = reduce
        self._forms = Forms()
        self._lent: list[Any] = []  # The last window's gradients, which are on our memory.
        self._raised: BaseException | None = None
        if isinstance(tensors, Layout):
            sizes = _sizes("`inputs`", inputs or {})
            self._shards = [shard.name for shard in tensors.shards if not shard.frozen]
            self._inputs = list(inputs or self._shards)
            run = functools.partial(Accumulator._run_reduce, weakref.proxy(self))
            self._native = _native.Accumulator(
                tensors._native,
                options,
                None if reduce is None else run,
                sizes,
                bool(sync_on_last),
                _checks.choice("balance_check", balance_check, _native.ReplicaCheck),
            )
        elif reduce is not None:
            raise ArgumentError("`reduce` needs a layout")
        else:
            self._native = _native.Accumulator(_sizes("`tensors`", tensors), options)

    @property
    def microbatches(self) -> int:
        """In the window."""
        return self._native.microbatches()

    @property
    def stats(self) -> AccumulatorStats:
        """Updates, microbatches, clips, and the mean and maximum of the norms."""
        return AccumulatorStats(*self._native.stats())

    def announce_weights(self, weights: ByTerm) -> float | dict[str, float]:
        """As `Layout.announce_weights`, for a whole window and before its first microbatch.

        With terms, `step` then takes `loss_sum` and `weight` as dicts, and the gradients of each
        term over its total, times the loss scale. That window cannot be saved until it is finished.
        """
        with Refusing(self._pass_on):
            own = term_weights("`weights`", weights)
        return as_given(self._call(self._native.announce_weights, own))

    def step(
        self,
        gradients: Named,
        loss_sum: ByTerm | None = None,
        weight: ByTerm | None = None,
        count: Number = 0,
        *,
        totals: LossTotals | None = None,
    ) -> WindowResult | None:
        """Adds a microbatch, and returns the result if it fills the window.

        It names every tensor, with None for one that has no gradient. The gradients are those of
        `loss_sum` times the loss scale. Unless `normalize` is "weight", the weight defaults to 1.
        """
        if totals is None and weight is None and not self._weighted:
            weight = 1.0
        if totals is None and loss_sum is None:
            loss_sum = 0.0
        with Refusing(self._pass_on):
            loss = given_loss(loss_sum, weight, count, totals)
            bound = self._bind(gradients)
        return self._window(self._call(self._native.step, bound, loss))

    def backward_sum(
        self,
        loss_sum: Number,
        weight: Number,
        backward: Callable[[float], Named],
        count: Number = 0,
    ) -> BackwardResult:
        """Adds the gradients that `backward(seed)` returns: those of `seed * loss_sum`.

        The seed is the loss scale, over the window's weight if that was announced. At weight 0 it
        is 0, and a process alone skips the call.
        """
        with Refusing(self._pass_on):
            loss = _checks.number("loss_sum", loss_sum), _checks.number("weight", weight)
            counted = _checks.whole("count", count)

        def run(seed: float) -> _native.Gradients | str:
            try:
                return self._bind(backward(seed))
            except BaseException as error:
                return self._keep(error)

        summed, weighed, ran, mean, window = self._call(
            self._native.backward_sum, *loss, counted, run
        )
        return BackwardResult(summed, weighed, ran, mean, self._window(window))

    def flush(self) -> WindowResult | None:
        """Finishes a partial window; None if it is empty. With a layout, every rank calls it."""
        window = self._call(self._native.flush)
        return None if window is None else self._window(window)

    def reset(self) -> None:
        """Discards the window."""
        self._native.reset()

    def save(self, path: Path) -> None:
        """Writes the window, the statistics and the history of spikes, to a file for each rank."""
        self._native.save(_checks.file_name(path))

    def restore(self, path: Path) -> None:
        """Loads what `save` wrote, or changes nothing. With a layout it is a round."""
        with Refusing(self._pass_on):
            name = _checks.file_name(path)
        self._call(self._native.restore, name)
        _arrays.tell_autograd(self._lent)

    def _bind(self, gradients: Named) -> _native.Gradients:
        bound = _arrays.bind(gradients, _native.Use.add)
        self._forms.note(gradients)
        return bound

    def _pass_on(self, reason: str) -> None:
        if self._layout is not None:
            self._layout.group.abort(reason)

    def _call(self, call: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        try:
            with in_order(self._native.gpu_streams):
                if self._layout is None:
                    return call(*arguments)
                return self._layout.group._round(call, *arguments)
        except Error as error:
            raised, self._raised = self._raised, None
            if raised is None:
                raise
            if self._layout is not None and isinstance(raised, Exception):
                raise error from raised
        raise raised

    def _keep(self, error: BaseException) -> str:
        """Holds a callback's exception until the other ranks have been told."""
        self._raised = error
        return _checks.printable(describe(error))

    def _run_reduce(self, local: list[Any], shards: list[Any]) -> str | None:
        assert self._reduce is not None
        try:
            with in_order(self._native.gpu_streams, calling_back=True):
                self._reduce(self._named(self._inputs, local), self._named(self._shards, shards))
        except BaseException as error:
            return self._keep(error)
        return None

    def _named(self, names: list[str], arrays: list[Any]) -> dict[str, Any]:
        return {n: self._forms.flat(n, array) for n, array in zip(names, arrays, strict=True)}

    def _window(self, window: tuple[Any, ...] | None) -> WindowResult | None:
        _arrays.tell_autograd(self._lent)
        if window is None:
            return None
        fields, gradients = window
        for name, array in gradients.items():
            if array is not None:
                gradients[name] = self._forms.shaped(name, array)
        self._lent = _arrays.torch_tensors(list(gradients.values()))
        result = WindowResult(*fields, gradients=gradients)
        if self._layout is not None:
            self._layout._report(result)
        return result


def _sizes(what: str, tensors: Mapping[str, int]) -> list[_native.TensorSpec]:
    if not isinstance(tensors, Mapping):
        raise _checks.wrong(what, tensors, "a dict of element counts by name")
    return [
        _native.TensorSpec(
            _checks.text("a tensor's name", n), _checks.whole(f'the size of "{n}"', size)
        )
        for n, size in _checks.items(what, tensors.items(), _native.most_shards)
    ]


def _is_float64(dtype: object) -> bool:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise _checks.wrong("dtype", dtype, "float32 or float64")
    return name == "float64"
