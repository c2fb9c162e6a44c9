"""The round that ranks hold before each collective, so that none enters the engine alone."""

import collections
import hashlib
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from gradcoord import ArgumentError, Group, _native
from gradcoord.torch._scope.graph import Record
from gradcoord.torch._scope.twins import make_twin, needs_twin


class Members(NamedTuple):
    """A process group as this rank sees it."""

    process_group: dist.ProcessGroup | None  # None in a process that has none.
    rank: int
    size: int
    name: str  # The same on all its members, and different for every other process group.

    @staticmethod
    def of(process_group: dist.ProcessGroup | None) -> "Members":
        if process_group is None:
            if not (dist.is_available() and dist.is_initialized()):
                return Members(None, 0, 1, "no process group")
            process_group = dist.group.WORLD
        if not isinstance(process_group, dist.ProcessGroup):
            raise ArgumentError(
                f"`process_group` is {process_group!r}; it must be a torch.distributed "
                "ProcessGroup to which this rank belongs"
            )
        ranks = dist.get_process_group_ranks(process_group)
        name = f"process group {process_group.group_name} of ranks {ranks}"
        return Members(process_group, process_group.rank(), len(ranks), name)


class _Claim(NamedTuple):
    members: float
    size: float
    rank: float
    form: float
    rows: float
    differentiable: float
    world_rank: float
    needs_twin: float


def meet(
    record: Record, members: Members, rows: Tensor, detail: str = ""
) -> tuple[list[int], bool]:
    """Returns once every rank of the scope has come to this record, and can run the collective.

    `detail` says what else the members of a process group must share, besides the kind of `rows`.
    Returns each member's number of rows, and whether they have a derivative on any rank.
    """
    group, recording = record.group, torch.is_grad_enabled()
    tag = f"scope: {record}" if recording else f"scope: {record}, under no_grad"
    form = f"{rows.dtype} rows of shape {list(rows.shape[1:])} on {rows.device.type}{detail}"
    differentiable = recording and rows.requires_grad
    own = _Claim(
        _digest(members.name),
        members.size,
        members.rank,
        _digest(form),
        len(rows),
        differentiable,
        0 if members.process_group is None else dist.get_rank(),
        needs_twin(members.process_group),
    )
    claims = [_Claim(*each) for each in group.all_gather(map(float, own), tag=tag)]
    parties: dict[float, list[_Claim]] = collections.defaultdict(list)
    for claim in sorted(claims, key=lambda claim: claim.rank):
        parties[claim.members].append(claim)
    party = parties[own.members]

    # Every rank has the same claims, so all of them take the same branch.
    if not all(map(_is_whole, parties.values())):
        _refuse_members(group, members, _is_whole(party))
    if any(len({claim.form for claim in each}) > 1 for each in parties.values()):
        if members.rank in _native.at_fault([repr(claim.form) for claim in party]):
            raise ArgumentError(f"it has {form}, unlike other ranks of its process group")
        group.barrier(tag=tag)  # Fails, since the odd ranks abort it.
    differentiable = any(claim.differentiable for claim in claims)
    if differentiable:
        for each in parties.values():
            if any(claim.needs_twin for claim in each):
                _leave_to_ddp(group, members, each, tag)
    return [int(claim.rows) for claim in party], differentiable


def _leave_to_ddp(group: Group, members: Members, party: list[_Claim], tag: str) -> None:
    """Makes the twin of the party's process group. torch needs its whole world for that."""
    ranks = [int(claim.world_rank) for claim in party]
    own = members.process_group
    if own is not None and group.world_size == dist.get_world_size() and ranks == sorted(ranks):
        make_twin(ranks, own)
    elif own is not None and dist.get_rank() in ranks:
        raise ArgumentError(
            f"{members.name} is also DDP's, whose sums could be mixed up with the scope's "
            "collectives in backward. Give them a process group of their own, from `new_group`"
        )
    else:
        group.barrier(tag=tag)  # Fails, since the party aborts it.


def _is_whole(party: list[_Claim]) -> bool:
    return len(party) == party[0].size


def _refuse_members(group: Group, members: Members, whole: bool) -> NoReturn:
    # Tags that differ make the coordinator tell who used what, in an OrderError.
    name = members.name if len(members.name) <= 200 else f"{members.name[:180]}..."
    group.barrier(tag="a process group whose ranks all use it" if whole else name)
    if members.process_group is None:
        raise ArgumentError(
            f"the scope has {group.world_size} ranks, but torch.distributed is not initialised"
        )
    raise ArgumentError(f"{name} has ranks that are not in the scope's group")


def _digest(text: str) -> int:
    # 48 bits, which a float64 holds exactly.
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())
