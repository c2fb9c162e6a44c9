"""A fault of the program or its checkpoint, on which every rank gives up."""

from gradcoord import Job, _checks, _native

Refused = _native.Refused
"""Leaves the caller's function on all ranks, and becomes an ArgumentError.

It is no Exception, which would be taken for one worker's failure, after which the others go on.
"""


def refuse_together(job: Job, tag: str, problem: str | None) -> None:
    """One round. If any rank has a problem, all raise the lowest one's."""
    job._round(_native.refuse_together, job._membership, tag, _checks.printable(problem or ""))
