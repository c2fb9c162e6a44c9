"""Tells every rank what every other holds, at a cost that grows with the kinds of rank."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import zlib
from typing import Any

from gradcoord import Group


def fingerprint(value: object) -> int:
    """48 bits of a hash, which a float64 holds exactly."""
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:6])


@dataclasses.dataclass
class Kind:
    """Members that gave the same description, such as those of one pipeline stage."""

    description: dict[str, Any]
    members: list[int]


def gather_kinds(
    group: Group, description: dict[str, Any], numbers: list[int]
) -> tuple[list[Kind], list[list[int]]]:
    """One round. Returns the kinds, in the same order on every rank, and each member's numbers."""
    text = json.dumps(description, sort_keys=True)
    gathered = group.all_gather([fingerprint(text), fingerprint([text]), *numbers], tag="stepper")
    rows = [[int(value) for value in row] for row in gathered]
    keys = [f"stepper/{row[0]:012x}{row[1]:012x}" for row in rows]
    members: dict[str, list[int]] = {}
    for member, key in enumerate(keys):
        members.setdefault(key, []).append(member)
    mine, job = keys[group.rank], group.job
    if len(members) > 1 and members[mine][0] == group.rank:
        job.set_key(mine, zlib.compress(text.encode()))
    kinds = [
        Kind(json.loads(text if key == mine else zlib.decompress(job.get_key(key))), held)
        for key, held in members.items()
    ]
    return kinds, [row[2:] for row in rows]
