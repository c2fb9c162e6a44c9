"""The entry point of `torchrun --rdzv-backend=gradcoord`.

torch loads it in the middle of its own imports, whatever the back end, so it imports no torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous.api import RendezvousHandler, RendezvousParameters


def _create(parameters: "RendezvousParameters") -> "RendezvousHandler":
    from gradcoord.torch._elastic.rendezvous import Rendezvous

    return Rendezvous(parameters)


def creator() -> "Callable[[RendezvousParameters], RendezvousHandler]":
    return _create
