"""Agrees which records any rank's loss needs. A set of records is the bits of an integer.

On a residual stream each record depends on all before it. To list those would take the square of
their number, so a rank sends only what the coordinator cannot work out.
"""

from collections.abc import Sequence

from gradcoord import Group, ScopeRecord

_MOST_INPUTS = 1 << 19  # In one message, for all its records.


def agree(
    group: Group, labels: Sequence[tuple[str, str]], inputs: Sequence[int], used: int, tag: str
) -> list[bool]:
    """`labels` has each record's kind and role, and `inputs` the records that it reads here."""
    most = _MOST_INPUTS // max(len(labels), 1)
    direct, behind = _reduced(inputs, most)
    own = _with_inputs(used, behind)
    while True:
        # All that is behind a record which is needed here is marked as needed too.
        claims = [
            ScopeRecord(kind, role, True, [])
            if own >> i & 1
            else ScopeRecord(kind, role, False, direct[i])
            for i, (kind, role) in enumerate(labels)
        ]
        needed = group.agree_scope(claims, tag)
        if len(labels) <= most:
            return needed
        # Some rank's lists may have been cut short.
        agreed = sum(1 << i for i, is_needed in enumerate(needed) if is_needed)
        own = _with_inputs(agreed, behind)
        if not group.all_reduce([own != agreed], "max", tag)[0]:
            return needed


def _reduced(inputs: Sequence[int], most: int) -> tuple[list[list[int]], list[int]]:
    """For each record, up to `most` inputs that no other leads to, and all that is behind it."""
    direct: list[list[int]] = []
    behind: list[int] = []
    known: dict[int, tuple[list[int], int]] = {}  # Many records may read one tensor.
    for each in inputs:
        if each not in known:
            listed, reached = [], 0
            while rest := each & ~reached:
                listed.append(last := rest.bit_length() - 1)
                reached |= 1 << last | behind[last]
            known[each] = listed[:most], reached
        direct.append(known[each][0])
        behind.append(known[each][1])
    return direct, behind


def _with_inputs(records: int, behind: Sequence[int]) -> int:
    reached = 0
    while rest := records & ~reached:
        last = rest.bit_length() - 1
        reached |= 1 << last | behind[last]
    return reached
