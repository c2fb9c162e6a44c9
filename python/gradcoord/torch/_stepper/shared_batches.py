"""Which ranks work on the same batch, and so report the same loss."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradcoord import LayoutError
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._stepper.parameters import Named


def model_parallel_ranks(
    parameters: Iterable[Named], rank: int, data_ranks: Collection[int]
) -> tuple[list[int], str | None]:
    """The ranks that work on one batch with this one, and a parameter that shows it.

    They lie along the mesh dimensions over which neither FSDP nor DDP sums any parameter.
    """
    others = set(data_ranks) - {rank}
    spans: dict[frozenset[int], str] = {frozenset([rank]): ""}
    mixed: str | None = None
    meshes = {p.parameter.device_mesh: p.name for p in parameters if is_dtensor(p.parameter)}
    for mesh, name in meshes.items():
        here = mesh.get_coordinate()
        if here is None:
            continue
        index: list[int | slice] = list(here)
        for dimension in range(mesh.ndim):
            along: list[int | slice] = [
                slice(None) if d == dimension else at for d, at in enumerate(here)
            ]
            line = mesh.mesh[tuple(along)].tolist()
            if others.isdisjoint(line):
                index[dimension] = slice(None)
            elif not set(line).issubset(data_ranks):
                mixed = name
        spans.setdefault(frozenset(mesh.mesh[tuple(index)].flatten().tolist()), name)
    widest = max(spans, key=len)
    unclear = next((name for span, name in spans.items() if not span <= widest), None)
    if unclear := unclear or (mixed if len(widest) == 1 else None):
        raise LayoutError(
            f'the mesh of parameter "{unclear}" does not show which ranks work on the same batch. '
            "Give `loss_replicas`: how many ranks report each loss"
        )
    return sorted(widest), spans[widest] or None
