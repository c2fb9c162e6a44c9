"""Derives a group's layout from the names and placements of its ranks' parameters."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradcoord import Group, Layout, LayoutError, Shard
from gradcoord.torch._internals.groups import registered
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor
from gradcoord.torch._placements import Order, mesh_ranks, order_of, shard_of, sharded_dimensions
from gradcoord.torch._ranks import holding
from gradcoord.torch._ranks.agreement import Kind, fingerprint, gather_kinds
from gradcoord.torch._stepper.engines.engine import Engine
from gradcoord.torch._stepper.held import wide_dtype
from gradcoord.torch._stepper.parameters import Named, Patterns, Ties, Tree
from gradcoord.torch._stepper.replicas import Replicas
from gradcoord.torch._stepper.shared_batches import model_parallel_ranks

# A rank has one position for each way in which its summed parameters are spread.
_POSITIONS = 8
_RANK, _LEADER, _RIGID, _FIRST_POSITION = range(4)


Rules = tuple[Patterns, Ties, Patterns, Patterns]  # Distinct, tied, summed and edited.


@dataclasses.dataclass(eq=False)
class Partition:
    name: str
    # More than one if a tie has several ends on this rank. The first is measured.
    ends: list[Named]
    # Ranks of the default process group, as are all ranks in this file.
    holders: list[int] | None = None
    summed: bool = False
    sum_group: dist.ProcessGroup | None = None
    is_listed: bool = False  # In `summed`, with no group.
    edited: bool = False
    # The sets of holders that neither an engine, a mesh nor the Stepper sums across,
    loose: float = 1
    # and how many of those the caller must, as they work on different batches.
    by_hand: float = 1
    order: Order = None  # In which all holders lay out its gradient for the checks.

    @property
    def parameter(self) -> Tensor:
        return self.ends[0].parameter

    def shard(self, *, frozen: bool = False) -> Shard:
        assert self.holders is not None
        return shard_of(self.name, self.parameter, self.holders, frozen=frozen)


class Derivation:
    """The constructor needs no other rank. Its errors and those of `resolve` are local."""

    def __init__(
        self,
        group: Group,
        tree: Tree,
        engine: Engine,
        rules: Rules,
        loss_replicas: int | None,
    ) -> None:
        self._group = group
        self._distinct, self._ties, self._summed, self._edited = self._rules = rules
        self._rank = dist.get_rank() if dist.is_initialized() else group.job.rank
        self._ddp, self._fsdp = engine.ddp_ranks(), engine.fsdp.ranks()
        self.copies = [self._rank]
        self._copies_example: str | None = None
        self._loss_replicas = loss_replicas
        if loss_replicas != 1:
            self._find_copies(tree)
        self._partitions: dict[str, Partition] = {}
        for named in tree.named.values():
            self._add(named)
        self.partitions = list(self._partitions.values())
        meshes = any(len(self._mesh(each.parameter)) > 1 for each in self.partitions)
        self.is_rigid = engine.is_rigid or meshes
        self._positions: list[int] = []
        self._description: dict[str, Any] = {
            "names": {p.name: self._describe(p) for p in self.partitions if p.holders is None},
            "rules": {
                f'`{rule.argument}` has "{pattern}"': example is not None
                for rule in rules
                for pattern, example in rule.examples.items()
            },
        }

    def exchange(self) -> None:
        """One round."""
        positions = self._positions + [0] * (_POSITIONS - len(self._positions))
        numbers = [self._rank, self.copies[0], self.is_rigid, *positions]
        self._kinds, self._rows = gather_kinds(self._group, self._description, numbers)
        self.is_rigid = any(row[_RIGID] for row in self._rows)

    def resolve(self) -> list[Shard]:
        """Finds each partition's holders, and returns this rank's shards."""
        self._check_rules()
        known: dict[tuple[int, ...], list[int]] = {}
        for partition in self.partitions:
            if partition.holders is None:
                kinds = self._kinds_holding(partition.name)
                key = tuple(kind.members[0] for kind in kinds)
                if key not in known:
                    known[key] = self._ranks([m for kind in kinds for m in kind.members])
                partition.holders = known[key]
                self._check_sum(partition, kinds)
        if not set(self.copies).issubset(row[_RANK] for row in self._rows):
            raise LayoutError(
                f'parameter "{self._copies_example}" is spread over the ranks {self.copies}, '
                "which are not all in the Stepper's group"
            )
        return [
            partition.shard(frozen=not any(e.parameter.requires_grad for e in partition.ends))
            for partition in self.partitions
        ]

    def note_holders(self) -> None:
        """Tells an elastic loop which parameters not every rank of the job has."""
        everyone = self._group.job.world_size
        is_even = len(self._kinds) == 1 and all(
            len(each.holders or ()) == everyone for each in self.partitions
        )
        for partition in self.partitions:
            for end in partition.ends:
                is_common = len(partition.holders or ()) == everyone and end.name == partition.name
                holding.note(end.parameter, end.name if is_common else None, is_even=is_even)

    def connect(self) -> list[tuple[dist.ProcessGroup, list[Partition]]]:
        """The sums that are the Stepper's to make, in an order that cannot deadlock.

        Every member calls it, since making a process group is a collective on the whole world.
        """
        sets = self._sum_sets()
        whole_world = dist.is_initialized() and self._group.world_size == dist.get_world_size()
        everyone = sorted({ranks for each in sets.values() for ranks in each if len(ranks) > 1})
        made = {ranks: _process_group(ranks, whole_world) for ranks in everyone}
        sums: dict[tuple[int, ...], tuple[dist.ProcessGroup, list[Partition]]] = {}
        for partition in sorted(self.partitions, key=lambda each: each.name):
            group = partition.sum_group
            if group is not None:
                ranks = tuple(sorted(dist.get_process_group_ranks(group)))
            else:
                ranks = next((r for r in sets.get(partition.name, ()) if self._rank in r), ())
                group = made.get(ranks)
            if len(ranks) < 2:
                continue
            if group is None:
                raise LayoutError(
                    f'parameter "{partition.name}" must be summed over the ranks {list(ranks)}. '
                    "A Stepper on part of the world cannot make their process group: make it first"
                )
            sums.setdefault(ranks, (group, []))[1].append(partition)
        summed_over = {each: len(ranks) for ranks in sums for each in sums[ranks][1]}
        for partition in self.partitions:
            self._count_copies(partition, summed_over.get(partition, 1))
        return [sums[ranks] for ranks in sorted(sums)]

    def shared_sums(self) -> tuple[dist.ProcessGroup, list[Partition]] | None:
        """The ranks that share this one's batch, and the listed partitions that each has whole."""
        ranks = tuple(self.copies)
        partitions = [
            each
            for each in sorted(self.partitions, key=lambda each: each.name)
            if each.is_listed
            and set(ranks) <= set(each.holders or ())
            and set(ranks).intersection(self._mesh(each.parameter)) == {self._rank}
        ]
        group = _process_group(ranks, may_make=False) if partitions and len(ranks) > 1 else None
        return None if group is None else (group, partitions)

    def unsummed(self) -> list[Partition]:
        """Those with copies that neither an engine nor the Stepper sums."""
        return [each for each in self.partitions if self._unsummed_copies(each) > 1]

    def replicas(self) -> Replicas:
        """One round."""
        unseen = self._unseen_copies()
        names = [each.name for each in self.partitions if self._unsummed_copies(each) > unseen]
        apart = unseen * len(self.copies) > 1 or any(map(self._is_replicated, self.partitions))
        flags = self._group.all_reduce([float(bool(names)), float(apart)], "max", tag="stepper")
        return Replicas(names, flags[0] > 0, flags[1] > 0)

    def share_loss(self, layout: Layout, unsummed: bool) -> None:
        """Placements cannot show whether a loss was gathered or left in parts, so it is checked."""
        has_copies = any(row[_LEADER] != row[_RANK] for row in self._rows)
        if self._loss_replicas is not None or not (has_copies or unsummed):
            return
        advice = (
            f'They share the mesh of parameter "{self._copies_example}". Give tensor-parallel '
            "ranks the same batch. If each reports its own part of the loss, as when the output "
            "stays split along the sequence, pass loss_replicas=1"
        )
        warning = (
            "ranks that no engine connects report the same loss, and each is counted. If they "
            "work on one batch, pass `loss_replicas`; if not, pass loss_replicas=1"
        )
        first = [row[_RANK] for row in self._rows].index(self.copies[0])
        layout.share_loss(first, advice=advice, warning_if_equal=warning if unsummed else "")

    def _unseen_copies(self) -> int:
        """Ranks that share a batch, though no mesh shows it. They need no sum."""
        given = self._loss_replicas if isinstance(self._loss_replicas, int) else 1
        return max(given // len(self.copies), 1)

    def _count_copies(self, partition: Partition, summed_over: int) -> None:
        parameter = partition.parameter
        mesh, ddp, _ = self._spread(parameter)
        partition.loose = max(len(partition.holders or ()) / len(mesh) / len(ddp) / summed_over, 1)
        if parameter not in self._ddp and parameter not in self._fsdp and summed_over == 1:
            partition.by_hand = max(self._unsummed_copies(partition) / self._unseen_copies(), 1)
        # Only an engine sees to it that all holders have the same strides.
        if partition.loose == 1 and summed_over == 1 and not is_dtensor(parameter):
            partition.order = order_of(local_tensor(parameter))

    def _find_copies(self, tree: Tree) -> None:
        data = {self._rank}.union(*map(tuple, [*self._ddp.values(), *self._fsdp.values()]))
        try:
            found = model_parallel_ranks(tree.named.values(), self._rank, data)
        except LayoutError:
            if self._loss_replicas is None:
                raise
        else:
            self.copies, self._copies_example = found

    def _add(self, named: Named) -> None:
        tie = self._ties.match(named)
        distinct, within = self._distinct.match(named)
        summed, sum_group = self._summed.match(named)
        if is_dtensor(named.parameter):
            sharded_dimensions(named.name, named.parameter)
        partition = Partition(tie or named.name, [named], None, summed or bool(tie), sum_group)
        partition.is_listed = summed and sum_group is None
        if distinct and tie is None:
            self._make_distinct(partition, within)
        known = self._partitions.setdefault(partition.name, partition)
        # The balance leaves out a sparse gradient. A tie's other holders would not know to.
        known.edited |= self._edited.match(named)[0] or (named.is_sparse and not tie)
        if known is not partition:
            if self._form(known.parameter) != self._form(named.parameter):
                raise LayoutError(
                    f'parameter "{named.name}" is {self._form(named.parameter)}, but it is tied '
                    f'to "{known.ends[0].name}", which is {self._form(known.parameter)}'
                )
            known.ends.append(named)

    def _make_distinct(self, partition: Partition, within: dist.ProcessGroup | None) -> None:
        parameter, name = partition.parameter, partition.name
        mesh = self._mesh(parameter)
        others = set() if within is None else set(dist.get_process_group_ranks(within))
        others.discard(self._rank)
        ddp = set(self._ddp.get(parameter, ())) - {self._rank}
        if ddp if within is None else ddp & others:
            raise LayoutError(
                f'parameter "{name}" is distinct, but DDP broadcasts it from one rank and sums its '
                "gradient. Before wrapping the model, name it to DistributedDataParallel."
                "_set_params_and_buffers_to_ignore_for_model. If DDP's ranks do hold copies, give "
                "the pattern the group within which it differs"
            )
        if within is not None:
            shared = bool(others.intersection(mesh))
        else:
            # On a mesh of all ranks, a DTensor that is only split is already distinct on each.
            everywhere = 1 < len(mesh) == self._group.world_size
            copied = everywhere and shard_of(name, parameter, mesh).replicas > 1
            shared = copied or (everywhere and parameter in self._fsdp)
        if shared:
            raise LayoutError(
                f'parameter "{name}" is distinct, but the ranks {mesh} hold it as one DTensor. '
                "Leave it out of `distinct`, or put it in fully_shard's ignored_params"
            )
        if within is None:
            partition.name, partition.holders, partition.summed = f"{name}@{min(mesh)}", mesh, False
            partition.sum_group = None
        else:
            partition.name = f"{name}@{within.rank()}"

    def _mesh(self, parameter: Tensor) -> list[int]:
        return mesh_ranks(parameter) if is_dtensor(parameter) else [self._rank]

    def _spread(self, parameter: Tensor) -> list[list[int]]:
        """The ranks among which the gradient is already whole, or equal."""
        return [self._mesh(parameter), self._ddp.get(parameter, [self._rank]), self.copies]

    def _form(self, parameter: Tensor) -> str:
        """Copies can be summed element by element only if they agree in this."""
        form = f"{list(parameter.shape)} of {wide_dtype(parameter)}"
        if is_dtensor(parameter):
            form += f", placed {parameter.placements} on a mesh of {parameter.device_mesh.shape}"
        _, ddp, copies = map(len, self._spread(parameter))
        return f"{form}, under DDP on {ddp} and tensor parallelism on {copies} ranks"

    def _describe(self, partition: Partition) -> dict[str, Any]:
        if not partition.summed:
            return {}
        if partition.sum_group is not None:
            return {"form": self._form(partition.parameter)}
        if self._loss_replicas not in (None, len(self.copies)):
            raise LayoutError(
                f'parameter "{partition.name}" is to be summed, but no mesh shows which '
                f"{self._loss_replicas} ranks report the same loss, and so have the same gradient. "
                "Give its process group in `summed`"
            )
        spread = self._spread(partition.parameter)
        position = fingerprint([r.index(self._rank) for r in spread if self._rank in r])
        if position not in self._positions:
            self._positions.append(position)
        if len(self._positions) > _POSITIONS:
            raise LayoutError(
                f'parameter "{partition.name}" is to be summed on yet another mesh; the limit is '
                f"{_POSITIONS}. Give its process group in `summed`"
            )
        return {"form": self._form(partition.parameter), "slot": self._positions.index(position)}

    def _kinds_holding(self, name: str) -> list[Kind]:
        return [kind for kind in self._kinds if name in kind.description["names"]]

    def _ranks(self, members: list[int]) -> list[int]:
        return sorted(self._rows[member][_RANK] for member in members)

    def _check_rules(self) -> None:
        for rule in self._rules:
            for pattern, example in rule.examples.items():
                key = f'`{rule.argument}` has "{pattern}"'
                matched = [kind.description["rules"].get(key) for kind in self._kinds]
                if None in matched:
                    lacking = self._ranks(self._kinds[matched.index(None)].members)
                    match = f', which matches parameter "{example}",' if example else ""
                    raise LayoutError(
                        f"{key}{match} here but not on rank {lacking[0]}. Give every rank the same"
                    )
                if not any(matched):
                    names = [each.ends[0].name for each in self.partitions]
                    raise LayoutError(
                        f"{key}, which matches no parameter on any rank. It must match a whole "
                        f"name, such as {names[:2] + names[2:][-2:]}"
                    )

    def _check_sum(self, partition: Partition, kinds: list[Kind]) -> None:
        mine = self._description["names"][partition.name]
        for kind in kinds if partition.summed else ():
            theirs = kind.description["names"][partition.name]
            if theirs.keys() != mine.keys() or theirs["form"] != mine["form"]:
                raise LayoutError(
                    f'parameter "{partition.name}" is to be summed, and is {mine["form"]} here. '
                    f"On rank {self._ranks(kind.members)[0]} it is "
                    f"{theirs.get('form', 'not summed')}. Its copies must be alike"
                )
        if partition.sum_group is not None:
            ranks = set(dist.get_process_group_ranks(partition.sum_group))
            mesh, ddp, _ = self._spread(partition.parameter)
            if not ranks.issubset(partition.holders or ()) or len(ranks & {*mesh, *ddp}) > 1:
                raise LayoutError(
                    f'parameter "{partition.name}" is to be summed over the ranks {sorted(ranks)}, '
                    "but they do not all hold copies of it that the engine leaves apart"
                )

    def _sum_sets(self) -> dict[str, list[tuple[int, ...]]]:
        """For each summed partition of any rank, the sets of ranks in the same position."""
        slots: dict[str, list[tuple[int, int]]] = {}
        for index, kind in enumerate(self._kinds):
            for name, entry in kind.description["names"].items():
                if "slot" in entry:
                    slots.setdefault(name, []).append((index, entry["slot"]))
        sets: dict[tuple[tuple[int, int], ...], list[tuple[int, ...]]] = {}
        for key in set(map(tuple, slots.values())):
            by_position: dict[int, list[int]] = {}
            for index, slot in key:
                for member in self._kinds[index].members:
                    position = self._rows[member][_FIRST_POSITION + slot]
                    by_position.setdefault(position, []).append(member)
            sets[key] = [tuple(self._ranks(members)) for members in by_position.values()]
        return {name: sets[tuple(key)] for name, key in slots.items()}

    def _is_replicated(self, partition: Partition) -> bool:
        """Whether its mesh has copies beside those that FSDP makes."""
        parameter = partition.parameter
        mesh = self._mesh(parameter)
        is_wider = len(mesh) > len(self._fsdp.get(parameter, [self._rank]))
        return is_wider and shard_of(partition.name, parameter, mesh).replicas > 1

    def _unsummed_copies(self, partition: Partition) -> float:
        if partition.summed and partition.sum_group is None:
            return 1
        mesh, ddp, copies = self._spread(partition.parameter)
        covered = len(mesh) * len(ddp) * len(copies) // max(len(set(mesh) & set(copies)), 1)
        if partition.sum_group is not None:
            ranks = set(dist.get_process_group_ranks(partition.sum_group))
            covered = covered * len(ranks) // max(len(ranks & set(copies)), 1)
        return len(partition.holders or ()) / covered


_made: weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def _process_group(ranks: tuple[int, ...], may_make: bool) -> dist.ProcessGroup | None:
    if not dist.is_initialized():
        return None
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    if not may_make:
        ranks_of = dist.get_process_group_ranks
        return next((g for g in registered() if tuple(sorted(ranks_of(g))) == ranks), None)
    made = _made.setdefault(dist.group.WORLD, {})
    if ranks not in made:
        made[ranks] = dist.new_group(list(ranks))
    group: dist.ProcessGroup = made[ranks]
    return group
