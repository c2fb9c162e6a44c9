"""A Stepper's window: its microbatches since the last step."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from gradcoord import ArgumentError, BackwardResult, Error, Group, LayoutError, LossTotals, _native
from gradcoord._errors import describe
from gradcoord.torch._ranks import waits
from gradcoord.torch._ranks.guards import guarded_unless_alone
from gradcoord.torch._stepper.gradients import Gradients
from gradcoord.torch._stepper.microbatches.late import LateLoss
from gradcoord.torch._stepper.microbatches.loss_graph import may_reach
from gradcoord.torch._stepper.microbatches.means import MeanCheck
from gradcoord.torch._stepper.microbatches.microbatch import (
    Microbatch,
    PendingBackward,
    Recorded,
    Term,
)
from gradcoord.torch._stepper.microbatches.reading import Loss, Reading, terms_of
from gradcoord.torch._stepper.progress import Progress
from gradcoord.torch._stepper.scaling import Scaling


class Window:
    """A Stepper has one, which its first microbatch opens and its step closes.

    No other class keeps or changes a window's state. In `lockstep`, every backward holds
    collectives.
    """

    def __init__(
        self,
        gradients: Gradients,
        scaling: Scaling,
        progress: Progress,
        *,
        lockstep: bool,
        weighted: bool,
        checks_seeds: bool,
    ) -> None:
        """If `weighted`, a loss must be a sum. With `checks_seeds`, see `Recorded`."""
        self._means = collections.defaultdict[str, MeanCheck](MeanCheck) if weighted else None
        self._checks_seeds = checks_seeds
        self.is_retired = False  # Its Stepper is closed.
        self.gradients = gradients
        self.scaling = scaling
        self.progress = progress
        self.group: Group = gradients.layout.group
        self._alone = self.group.world_size == 1
        self.lockstep = lockstep
        if not self._alone:
            names, ranks = gradients.names, self.group.world_size
            gradients.engine.fsdp.on_collective(progress.before_collective, names, ranks)
        self.totals = _native.WindowTotals()
        self.files = _native.WindowFiles()
        self.number = 0  # Of times that it was closed.
        self._watch: contextlib.ExitStack | None = None
        self._pending: Callable[[], PendingBackward | None] = lambda: None  # A weak reference.
        # Each term's weight over all ranks, if they were known before the first backward.
        self.announced: dict[str, float] | None = None
        self.close()

    def open(self, *, by_caller: bool, for_backward: bool = True) -> None:
        """`by_caller`: whether the caller may have run a backward since the last step."""
        self._start_watching()
        if not self.is_open:
            self.gradients.engine.refuse_join()
            self.follow_model()
            self.gradients.leftovers.drop_finished(unless_changed=by_caller)
            self.scale, self.gradients.leftovers.in_window = self.scaling.scale(), True
        if for_backward:
            self.gradients.production.renew_hooks()

    def follow_model(self) -> None:
        try:
            self.gradients.follow_model()
        except LayoutError as error:
            self.fail_later(error)

    def close(self) -> None:
        """Leaves the gradients alone."""
        self.number += 1
        self.scale = 0.0  # The loss scale, while it is open.
        if self.announced is not None:
            self.announced = None
            self.gradients.layout.forget_weights()
        self.usual_weights: dict[str, float] | None = None  # As announced for this microbatch.
        self.totals.clear()
        self.gradients.leftovers.in_window = False
        self.gradients.production.end()
        self._unread: list[tuple[int, Reading]] = []  # Each with its microbatch.
        self.progress.close()
        self._recorded: list[Recorded] = []
        # Why this rank will fail the step's round. Until then it keeps its peers' engine going.
        self._problem: Error | None = None
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()

    @property
    def is_open(self) -> bool:
        return self.scale != 0

    def factor(self, term: str) -> float:
        """What a term of the loss is multiplied by before its backward."""
        total = 0 if self.announced is None else self.announced.get(term, 0)
        return self.scale / total if total > 0 else self.scale

    def announce(self, weights: list[dict[str, float]], loss_replicas: int) -> dict[str, float]:
        """One round. From then on, gradients are born divided by the weights of all ranks."""
        if self.totals.microbatches > 0 or self.announced is not None:
            raise ArgumentError(
                "`weights` must be those of the whole step, but its window has begun already. Give "
                "all of the step's batches to one window(), and call reset() to give up a step"
            )
        totals = collections.defaultdict[str, LossTotals](LossTotals)
        for each in weights:
            for term, weight in each.items():
                totals[term].add(0.0, weight, term=term or None)
        own = {term: total.weight for term, total in totals.items()}
        announce = self.gradients.layout._native.announce_weights
        self.announced = self.group._round(announce, own, loss_replicas)
        return self.announced

    def discard(self) -> None:
        self.close()
        self.progress.forget_order()
        if (pending := self._pending()) is not None:
            pending._microbatch = None
        self.gradients.clear()

    def restore(self, totals: _native.WindowTotals, scale: float) -> None:
        """After `discard`, and once the saved gradients are held."""
        self.totals, self.scale = totals, scale
        if self.is_open:
            self.gradients.leftovers.in_window = True
            self.gradients.production.begin()
            self.gradients.production.skip()
        self.left_gradients()

    def begin(self, loss: Loss) -> Microbatch:
        self.refuse_pending()
        if not isinstance(loss.loss_sum, Tensor) and isinstance(loss.loss_sum, Mapping):
            terms = terms_of(loss, self.usual_weights)
            return Microbatch([self._term(*each) for each in terms.items()], self._misfit(loss))
        if loss.weight is None and self.usual_weights is not None:
            loss = loss._replace(weight=sum(self.usual_weights.values()))
        return Microbatch([self._term("", loss)])

    def _term(self, name: str, loss: Loss) -> Term:
        means = None if self._means is None else self._means[name]
        term = Term(name, loss, self.gradients.loss_ranks, means)
        if self.announced is not None and self.announced.get(name, 0) > 0:
            term.check_factor(self.factor(name))
        return term

    def _misfit(self, loss: Loss) -> str | None:
        """Why this window cannot take a loss that is a dict, if it cannot."""
        assert isinstance(loss.loss_sum, Mapping)
        if self.announced is None:
            return (
                f"the loss has the terms {list(loss.loss_sum)}, but their weights are not known. "
                "One backward can divide each by its own global weight only if those are known "
                "before it. Give window() `weights` that returns a dict, or call announce()"
            )
        if unknown := [term for term in loss.loss_sum if not term or term not in self.announced]:
            known = "one number" if "" in self.announced else f"those of {list(self.announced)}"
            return f"the loss has the terms {unknown}, but the window's `weights` are {known}"
        if loss.weight is not None and not isinstance(loss.weight, Mapping):
            return "the loss is a dict by term, so its `weight` must be one too"
        return None

    def put_off(self, microbatch: Microbatch) -> PendingBackward:
        pending = PendingBackward(microbatch, self.run)
        self._pending = weakref.ref(pending)
        return pending

    def refuse_pending(self) -> None:
        if self.is_retired:
            raise ArgumentError("the Stepper is closed. Make a new one")
        if (pending := self._pending()) is not None and pending._microbatch is not None:
            raise ArgumentError("a backward_sum_async is pending. Call its finish(), or drop it")

    def run(self, microbatch: Microbatch) -> BackwardResult:
        return microbatch.result(ran=self.backward(microbatch, wait=True))

    def backward(self, microbatch: Microbatch, *, wait: bool) -> bool:
        """Returns whether backward ran. Unless told to `wait`, it leaves numbers on a device."""
        gradients = self.gradients
        self.progress.enter_backward(self.totals.microbatches)
        self._add(microbatch, wait=wait, by_caller=False)
        skips = self._alone and not microbatch.may_count and not gradients.engine.has_fsdp
        runs = microbatch.has_graph and not skips
        with self.guarded():
            if self.lockstep:
                self._require_graph(microbatch)
            self.check_cleared()
            gradients.production.begin()
            if runs:
                gradients.widen()
            gradients.backward(microbatch.scaled(self.factor) if runs else None)
            self.left_gradients()
        self.progress.leave_backward()
        self.totals.add_microbatches(1)
        return runs

    def record(self, loss: Loss, microbatches: int = 0) -> Tensor:
        """Adds the numbers of a loss whose backward the caller runs, and returns it scaled."""
        microbatch = self.begin(loss)
        if microbatches:
            self.progress.enter_backward(self.totals.microbatches)
        self._add(microbatch, wait=False, by_caller=True)
        # A stage that has no loss records a constant, and runs another backward.
        if self.lockstep and microbatch.has_graph and self.gradients.engine.has_fsdp:
            with self.guarded():
                self._require_graph(microbatch)
        self.totals.add_microbatches(microbatches)
        scaled = microbatch.scaled(self.factor)
        if self._checks_seeds and microbatch.has_graph and microbatch.may_count:
            unscaled = [term.loss_sum for term in microbatch.terms if self.factor(term.name) != 1]
            self._recorded.append(Recorded(scaled, unscaled))
        return scaled

    @contextlib.contextmanager
    def scheduled(self, microbatches: int) -> Iterator[None]:
        """Surrounds a pipeline schedule's step."""
        self.open(by_caller=False)
        with self.guarded():
            self.check_cleared()
            self.gradients.production.begin()
            self.gradients.widen()
            self.gradients.watch.stop()
            # Otherwise the forward in which it learns shapes makes DDP sum the first microbatch.
            self.gradients.engine.set_sync(False)
            self.progress.enter_schedule(self.totals.microbatches)
            yield
            self.progress.leave_backward()
            self.gradients.engine.set_sync(True)
            self.left_gradients()
        self.totals.add_microbatches(microbatches)

    def left_gradients(self) -> None:
        """After the Stepper has changed a window's gradients, before the caller sees them."""
        if self.is_open:
            self.gradients.show()
            has_loss = self.totals.loss.loss_sum != 0 or bool(self._unread)
            self.gradients.watch.start(self.gradients.names, has_loss=has_loss)

    def check_cleared(self) -> None:
        if self.gradients.watch.was_cleared():
            self.fail_later(
                ArgumentError(
                    "the gradients were cleared inside a window whose weight still counts. Call "
                    "zero_grad() only between steps, and reset() to discard a window"
                )
            )

    def fail_later(self, problem: Error) -> None:
        self._problem = self._problem or problem

    def settle(self, late: LateLoss | None = None) -> None:
        """Reads what was left on a device, or leaves it to `late`, and raises what was put off."""
        while self._unread:
            microbatch, reading = self._unread.pop(0)
            try:
                if late is None or not late.take_reading(microbatch, reading):
                    self._count(microbatch, reading.read())
            except ArgumentError as error:
                self.fail_later(error)
        self.progress.settle(late)
        for recorded in self._recorded:
            if (problem := recorded.problem(self.gradients.production.backwards, late)) is not None:
                self.fail_later(ArgumentError(problem))
        if self._problem is not None:
            raise self._problem

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An exception fails the step on every rank, and discards what it left half done."""
        try:
            with guarded_unless_alone(self.group):
                yield
        except (Exception, KeyboardInterrupt):
            self.discard()
            raise

    def _start_watching(self) -> None:
        """With NCCL the host leaves a collective at once, and may wait anywhere up to the round."""
        if self._watch is None and not self._alone:
            self._watch = contextlib.ExitStack()
            self._watch.enter_context(waits.watching(self.group.job))

    def _add(self, microbatch: Microbatch, *, wait: bool, by_caller: bool) -> None:
        """Adds a microbatch's numbers, and tells each term whether it has weight."""
        self._start_watching()
        unread: list[tuple[int, Reading]] = []
        for term in microbatch.terms if microbatch.problem is None else ():
            reading = term.reading
            if reading is not None and reading.in_transit and not wait and term.has_graph:
                unread.append((self.progress.microbatch, reading))
                term.has_weight = reading.has_weight()
            else:
                microbatch.read(term, needs_graph=not by_caller)
            microbatch.may_count |= term.has_weight is not False
        if microbatch.problem is None and microbatch.totals is not None:
            try:
                self._count(self.progress.microbatch, microbatch.totals)
            except ArgumentError as error:
                microbatch.problem = describe(error)
        if microbatch.problem is None:
            self._unread += unread
        elif self._alone:  # Before the window opens, so that a refusal changes nothing.
            raise ArgumentError(microbatch.problem)
        else:
            self.fail_later(ArgumentError(microbatch.problem))
            microbatch.drop_weight()
        self.open(by_caller=by_caller)

    def _count(self, microbatch: int, totals: LossTotals) -> None:
        self.totals.add(totals._native)
        self.progress.note_loss(microbatch, totals.loss_sum)

    def _require_graph(self, microbatch: Microbatch) -> None:
        names = self.gradients.names
        for term in microbatch.terms:
            if isinstance(loss := term.loss_sum, Tensor) and loss.requires_grad:
                if may_reach(loss, names, self.gradients.present_parameters):
                    return
                if not any(parameter.requires_grad for parameter in names):
                    return
        raise ArgumentError(
            microbatch.problem
            or "`loss_sum` has no graph that reaches the model, but backward holds collectives. "
            "Also at weight 0, run the model and pass a loss that depends on its output"
        )
