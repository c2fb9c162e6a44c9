"""The collective scope: one forward pass's differentiable collectives, and its backward."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, overload

import torch.distributed as dist
from torch import Tensor

from gradcoord import ArgumentError, Group
from gradcoord.torch._ranks.guards import checked_group, complete_collectives
from gradcoord.torch._scope.checks import check_counts, check_dim, check_role, check_rows
from gradcoord.torch._scope.collectives import AllToAll, Gather
from gradcoord.torch._scope.graph import Graph, Record
from gradcoord.torch._scope.meeting import Members, meet
from gradcoord.torch._scope.stages import guarding_stages, in_stage, make_scope_error
from gradcoord.torch._scope.twins import twin_or_same
from gradcoord.torch.losses import CompletedLoss, Terms


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The way that an all-to-all's rows came, by which `Scope.send_back` returns results.

    `counts` has the shape of the counts that were given, and says what each member sent to this
    rank. It is an int64 tensor on the CPU.
    """

    counts: Tensor
    _scope: "Scope" = dataclasses.field(repr=False)
    _record: Record = dataclasses.field(repr=False)
    _members: Members = dataclasses.field(repr=False)
    _back: AllToAll = dataclasses.field(repr=False)


class Scope:
    """Records the differentiable collectives of one forward pass, and keeps ranks in step.

    Every rank of `group`, by default the job, enters the `with` block, runs the same collectives
    in the same order, completes its loss and backpropagates it. An exception on any rank leaves
    the block on all of them, as a `ScopeError`.

    Ranks that differ in their collectives, or in whether they call backward, get an OrderError and
    must rejoin. `backward(inputs=...)` can cause that. A backward that follows the block, as in a
    pipeline, belongs under `guard(scope.group)`. There are no second derivatives.

    A `process_group` is by default the world, and lies within `group`. If DDP uses the same one,
    the scope makes a second of the same ranks, so that DDP's sums cannot meet its collectives. That
    needs all of torch's ranks; a scope of fewer must be given one from `new_group`. A `role` is at
    most 100 bytes.

    It takes one round before each collective, forward and backward, one at the end of the block,
    and one in `complete`, or two for Terms. With more than 724 collectives `complete` takes more.
    """

    def __init__(self, group: Group | None = None) -> None:
        self._group = checked_group(group)
        self._state: Literal["new", "open", "completed", "closed"] = "new"
        self._graph = Graph()
        self._block = self._run_block()

    @property
    def group(self) -> Group:
        """The group that holds the scope's rounds. Other rounds in the block should use it too."""
        return self._group

    def __enter__(self) -> Self:
        if self._state != "new":
            raise ArgumentError("a scope serves one forward pass; make a new one for each")
        self._block.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:  # noqa: ANN401
        self._block.__exit__(*failure)

    def objective(self) -> contextlib.AbstractContextManager[None]:
        """A block whose failures are told as the objective's rather than the model's."""
        return in_stage("objective")

    def gather(
        self,
        shard: Tensor,
        role: str,
        process_group: dist.ProcessGroup | None = None,
        *,
        dim: int = 0,
    ) -> Tensor:
        """Joins the shards of `process_group` along `dim`, where they may be uneven or empty.

        In backward the members' gradients are summed, and each gets its shard's part. `role`
        names the process group's purpose, and is the same on every rank of the scope.
        """
        with in_stage("collective"):
            record = self._next_record("gather", role)
            check_rows("shard", shard)
            dim = check_dim(dim, shard)
            members = Members.of(process_group)
            rows = shard.movedim(dim, 0) if dim else shard
            sizes, differentiable = meet(record, members, rows, f" along dim {dim}")
            traffic = Gather(twin_or_same(members.process_group), members.rank, sizes)
            whole = self._graph.run(record, rows, traffic, differentiable)
            return whole.movedim(0, dim) if dim else whole

    def all_to_all(
        self,
        rows: Tensor,
        counts: Sequence[int] | Tensor,
        role: str,
        process_group: dist.ProcessGroup | None = None,
    ) -> tuple[Tensor, Route]:
        """Sends the first `counts[0]` rows to member 0 of `process_group`, and so on.

        Returns the rows that arrive, in the order of their senders, and their route. `counts` may
        have further dimensions, such as one for the experts of a rank: a member gets their total.
        """
        with in_stage("collective"):
            record = self._next_record("all_to_all", role)
            check_rows("rows", rows)
            members = Members.of(process_group)
            sent = check_counts(counts, members.size, len(rows))
            detail = f" and counts of shape {list(sent.shape)}"
            _, differentiable = meet(record, members, rows, detail)
            ones, carrier = [1] * members.size, twin_or_same(members.process_group)
            exchange = AllToAll(carrier, ones, ones)
            received = exchange.forward(sent.to(rows.device)).cpu()
            traffic = AllToAll(carrier, _totals(sent), _totals(received))
            arrived = self._graph.run(record, rows, traffic, differentiable)
            return arrived, Route(received, self, record, members, traffic.reversed())

    def send_back(self, rows: Tensor, route: Route) -> Tensor:
        """Returns a row for each that arrived by `route` to its sender, in the order it sent."""
        with in_stage("collective"):
            if not isinstance(route, Route) or route._scope is not self:
                raise ArgumentError("`route` must come from an all_to_all of this scope")
            record = self._next_record(f"send_back of {route._record.index}", route._record.role)
            check_rows("rows", rows)
            if len(rows) != sum(route._back.sent):
                raise ArgumentError(
                    f"`rows` has {len(rows)} rows, but {sum(route._back.sent)} came by this route"
                )
            _, differentiable = meet(record, route._members, rows)
            back = route._back._replace(process_group=twin_or_same(route._members.process_group))
            return self._graph.run(record, rows, back, differentiable)

    @overload
    def complete(self, loss: Terms) -> CompletedLoss: ...
    @overload
    def complete(self, loss: Tensor) -> Tensor: ...
    def complete(self, loss: Terms | Tensor) -> CompletedLoss | Tensor:
        """Agrees which collectives any rank's loss needs. Backpropagate the result, not `loss`.

        Terms are also totalled over the group. A tensor, such as a loss sum for a `Stepper`, comes
        back with its value unchanged. Either way `loss` must hold every auxiliary term.

        A rank sends fresh zeros where it has no gradient, so a NaN in a value that it did not use
        goes nowhere. What no rank used keeps a `.grad` of None; for that, skip an expert that has
        no rows. `requires_grad` may differ between ranks.
        """
        with in_stage("objective"):
            self._check_open("complete")
            values = loss.values if isinstance(loss, Terms) else loss
            if not isinstance(values, Tensor) or not values.is_floating_point():
                given = values.dtype if isinstance(values, Tensor) else type(values).__name__
                raise ArgumentError(f"`loss` is {given}; it must be Terms or a floating tensor")
            tag = "terms" if isinstance(loss, Terms) else "a tensor"
            values = self._graph.complete(values, self._group, f"scope: {tag}")
            # The autograd graph now lives only as long as the caller's tensors.
            self._state, self._graph = "completed", Graph()
            if not isinstance(loss, Terms):
                return values
            try:
                return loss._with_values(values).complete(self._group, "scope")
            except ArgumentError as error:
                # Every rank has passed agree_scope, so this is the objective's on all of them.
                make_scope_error(error, "objective", f"the objective is wrong: {error}")
                raise

    @contextlib.contextmanager
    def _run_block(self) -> Iterator[None]:
        self._state = "open"
        try:
            with guarding_stages(self._group):
                yield
                complete_collectives()
                # Without this a rank could leave before it hears that a peer's backward failed.
                self._group.barrier(tag="scope: the end of the block")
        finally:
            self._state, self._graph = "closed", Graph()

    def _next_record(self, kind: str, role: str) -> Record:
        self._check_open("a collective")
        return Record(self._group, len(self._graph.records), kind, check_role(role))

    def _check_open(self, what: str) -> None:
        if self._state == "completed":
            raise ArgumentError(
                f"{what} was called after the scope's loss was completed. Activation "
                "checkpointing does that if its region holds one of the scope's collectives"
            )
        if self._state != "open":
            raise ArgumentError(f"{what} was called outside the scope's `with` block")


def _totals(counts: Tensor) -> list[int]:
    return (counts if counts.dim() == 1 else counts.flatten(1).sum(1)).tolist()
