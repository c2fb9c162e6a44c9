"""A fault of the program or its checkpoint, on which every rank gives up."""

from gradcoord import Job


class Refused(BaseException):
    """Leaves the caller's function on all ranks, and becomes an ArgumentError.

    An exception would be taken for one worker's failure, after which the others go on.
    """


def refuse_together(job: Job, tag: str, problem: str | None) -> None:
    """One round. If any rank has a problem, all raise the lowest one's."""
    (first,) = job.all_reduce([job.rank if problem else job.world_size], "min", tag=tag)
    if first == job.world_size:
        return
    if problem and job.rank == first:
        job.set_key("elastic/refusal", problem.encode(errors="backslashreplace"))
    problem = job.get_key("elastic/refusal").decode()
    job.barrier("refused")  # The keys go with the first rank that leaves.
    raise Refused(problem)
