"""The collective scope: one forward pass's differentiable collectives, and its backward."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Literal, Self, overload

import torch
import torch.distributed as dist
from torch import Tensor

from gradcoord import ArgumentError, Group
from gradcoord.torch._ranks.guards import checked_group, complete_collectives
from gradcoord.torch._scope.checks import check_counts, check_dim, check_role, check_tensor
from gradcoord.torch._scope.collectives import AllToAll, Gather
from gradcoord.torch._scope.graph import Graph
from gradcoord.torch._scope.meeting import Agreement, Members, meet
from gradcoord.torch._scope.stages import Stages, blame_objective
from gradcoord.torch.losses import CompletedLoss, Terms


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The way that an all-to-all's rows came, by which `Scope.send_back` returns results.

    `counts` has the shape of the counts that were given, and says what each member sent to this
    rank. It is an int64 tensor on the CPU.
    """

    counts: Tensor
    _scope: "Scope" = dataclasses.field(repr=False)
    _index: int = dataclasses.field(repr=False)
    _role: str = dataclasses.field(repr=False)
    _members: Members = dataclasses.field(repr=False)
    _back: AllToAll = dataclasses.field(repr=False)


class Scope:
    """Records the differentiable collectives of one forward pass, and keeps ranks in step.

    Every rank of `group`, by default the job, enters the `with` block, runs the same collectives
    in the same order, completes its loss and backpropagates it. An exception on any rank leaves
    the block on all of them, as a `ScopeError`.
    """

    def __init__(self, group: Group | None = None) -> None:
        self._group = checked_group(group)
        self._state: Literal["new", "open", "completed", "closed"] = "new"
        self._graph = Graph()
        self._stages = Stages(self._group)
        self._verdict = _Verdict()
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._block.__exit__(kind, error, traceback)

    def objective(self) -> contextlib.AbstractContextManager[None]:
        """A block whose failures are told as the objective's rather than the model's."""
        return self._stages.stage("objective")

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
        with self._collective():
            check_tensor("shard", shard)
            dim = check_dim(dim, shard)
            members = Members.of(process_group)
            rows = shard.movedim(dim, 0) if dim else shard
            agreed = self._meet("gather", check_role(role), members, rows, f" along dim {dim}")
            traffic = Gather(members.process_group, members.rank, agreed.rows)
            whole = self._record("gather", role, rows, traffic, agreed)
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
        with self._collective():
            check_tensor("rows", rows)
            members = Members.of(process_group)
            sent = check_counts(counts, members.size, len(rows))
            index = len(self._graph)
            detail = f" and counts of shape {list(sent.shape)}"
            agreed = self._meet("all_to_all", check_role(role), members, rows, detail)
            ones = [1] * members.size
            exchange = AllToAll(members.process_group, ones, ones)
            received = exchange.forward(sent.to(rows.device)).cpu()
            traffic = AllToAll(members.process_group, _totals(sent), _totals(received))
            arrived = self._record("all_to_all", role, rows, traffic, agreed)
            return arrived, Route(received, self, index, role, members, traffic.reversed())

    def send_back(self, rows: Tensor, route: Route) -> Tensor:
        """Returns a row for each that arrived by `route` to its sender, in the order it sent."""
        with self._collective():
            check_tensor("rows", rows)
            if not isinstance(route, Route) or route._scope is not self:
                raise ArgumentError("`route` must come from an all_to_all of this scope")
            if len(rows) != sum(route._back.sent):
                raise ArgumentError(
                    f"`rows` has {len(rows)} rows, but {sum(route._back.sent)} came by this route"
                )
            kind = f"send_back of {route._index}"
            agreed = self._meet(kind, route._role, route._members, rows, "")
            return self._record(kind, route._role, rows, route._back, agreed)

    @overload
    def complete(self, loss: Terms) -> CompletedLoss: ...
    @overload
    def complete(self, loss: Tensor) -> Tensor: ...
    def complete(self, loss: Terms | Tensor) -> CompletedLoss | Tensor:
        """Agrees which collectives any rank's loss needs. Backpropagate the result, not `loss`.

        Terms are also totalled over the group. A tensor, such as a loss sum for a `Stepper`, comes
        back with its value unchanged. Either way `loss` must hold every auxiliary term.
        """
        with self._stages.stage("objective"):
            self._check_open("complete")
            values = loss.values if isinstance(loss, Terms) else loss
            if not isinstance(values, Tensor) or not values.is_floating_point():
                given = values.dtype if isinstance(values, Tensor) else type(values).__name__
                raise ArgumentError(f"`loss` is {given}; it must be Terms or a floating tensor")
            tag = "terms" if isinstance(loss, Terms) else "a tensor"
            needed = self._group.agree_scope(self._graph.claims(values), tag=f"scope: {tag}")
            self._state, self._verdict.needed = "completed", needed
            values = self._graph.attach(values, needed)
            self._graph.release()
            if not isinstance(loss, Terms):
                return values
            try:
                return Terms(values, loss.normalizers, loss.valid).complete(self._group, "scope")
            except ArgumentError as error:
                # Every rank has passed agree_scope, so this is the objective's on all of them.
                blame_objective(error)
                raise

    @contextlib.contextmanager
    def _run_block(self) -> Iterator[None]:
        self._state = "open"
        try:
            with self._stages.guard():
                yield
                complete_collectives()
                # Without this a rank could leave before it hears that a peer's backward failed.
                self._group.barrier(tag="scope: the end of the block")
        finally:
            self._state = "closed"
            self._graph.release()

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        with self._stages.stage("collective"):
            self._check_open("a collective")
            yield

    def _check_open(self, what: str) -> None:
        if self._state == "completed":
            raise ArgumentError(
                f"{what} was called after the scope's loss was completed. Activation "
                "checkpointing does that if its region holds one of the scope's collectives"
            )
        if self._state != "open":
            raise ArgumentError(f"{what} was called outside the scope's `with` block")

    def _name(self, kind: str, role: str) -> str:
        return f"record {len(self._graph)} ({kind} in '{role}')"

    def _meet(self, kind: str, role: str, members: Members, rows: Tensor, detail: str) -> Agreement:
        recording = torch.is_grad_enabled()
        tag = f"scope: {self._name(kind, role)}"
        form = f"{rows.dtype} rows of shape {list(rows.shape[1:])} on {rows.device.type}{detail}"
        return meet(
            self._group,
            tag if recording else f"{tag}, under no_grad",
            members,
            form,
            len(rows),
            recording and rows.requires_grad,
        )

    def _record(
        self, kind: str, role: str, rows: Tensor, traffic: Gather | AllToAll, agreed: Agreement
    ) -> Tensor:
        if not (agreed.differentiable and (rows.is_floating_point() or rows.is_complex())):
            output = traffic.forward(rows.detach())
            self._graph.add_constant(kind, role)
            return output
        name = self._name(kind, role)
        back = _Backward(self._stages, self._verdict, len(self._graph), name, traffic)
        output = self._graph.add(kind, role, rows, traffic.forward, back)
        back.zero = output.new_zeros(()).expand(output.shape)
        return output


@dataclasses.dataclass
class _Verdict:
    """Which records are needed, once the loss is completed."""

    needed: list[bool] | None = None


@dataclasses.dataclass
class _Backward:
    """One record's backward. It does not hold the scope, which would keep the graph alive."""

    stages: Stages
    verdict: _Verdict
    index: int
    name: str
    traffic: Gather | AllToAll
    zero: Tensor = dataclasses.field(init=False)  # In the output's shape, but one element.

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        # Guarded here too, since backward may run after the scope's block.
        with self.stages.guard():
            with self.stages.stage("objective"):
                if not self._is_needed(gradient):
                    return None
            with self.stages.stage("collective"):
                self.stages.group.barrier(tag=f"scope: backward of {self.name}")
                return self.traffic.backward(self.zero if gradient is None else gradient)

    def _is_needed(self, gradient: Tensor | None) -> bool:
        if self.verdict.needed is None:
            raise ArgumentError(
                f"backward reached {self.name}, but the scope's loss was not completed. "
                "Backpropagate what `scope.complete` returns"
            )
        needed = self.verdict.needed[self.index]
        if gradient is not None and not needed:
            raise ArgumentError(
                f"backward reached {self.name}, on which no rank's completed loss depends. "
                "Add every auxiliary term before `scope.complete`"
            )
        return needed


def _totals(counts: Tensor) -> list[int]:
    return counts.unsqueeze(-1).flatten(1).sum(1).tolist()
