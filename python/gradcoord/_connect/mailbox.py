"""How torch's ranks talk before they have a coordinator.

They use the process group's store. A collective would stay queued after a timeout or Ctrl-C, and
be mixed with the caller's next one. The store is not encrypted, so nothing secret goes through it.
"""

import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradcoord._errors import Unavailable

if TYPE_CHECKING:
    from gradcoord.torch._internals.groups import Store


class Mailbox:
    """`name` tells these ranks from others on the same store."""

    def __init__(
        self, store: "Store", name: str, rank: int, world_size: int, timeout_s: float
    ) -> None:
        self._store = store
        self._prefix = f"gradcoord/{name}"
        self._rank = rank
        self._world_size = world_size
        self._timeout_s = timeout_s

    def exchange(self, question: str, answer: Callable[[list[str]], str]) -> str:
        """Rank 0 calls `answer` on every rank's question, and all get what it returns.

        A rank that gives up leaves nothing behind, so any of them may try again.
        """
        deadline = time.monotonic() + self._timeout_s
        try:
            if self._rank == 0:
                return self._serve(question, answer, deadline)
            return self._ask(question, deadline)
        except RuntimeError as error:
            raise Unavailable(f"could not reach the other ranks: {error}") from error

    def _ask(self, question: str, deadline: float) -> str:
        ticket = secrets.token_hex(8)
        self._put(f"question/{self._rank}", f"{ticket} {question}")
        try:
            reply = self._wait(f"answer/{ticket}", deadline, "rank 0, which waits for all,", [])
        finally:
            # Unless rank 0 has taken it already.
            key = f"{self._prefix}/question/{self._rank}"
            self._store.compare_set(key, f"{ticket} {question}", " ")
        self._put(f"answer/{ticket}", " ")  # Or the store would keep a copy for every rank.
        return reply.removeprefix("=")

    def _serve(self, own: str, answer: Callable[[list[str]], str], deadline: float) -> str:
        others = range(1, self._world_size)
        asked: list[str] = []
        # Until two passes agree, since a rank may give up and ask again while another is awaited.
        while asked != (
            again := [self._wait(f"question/{r}", deadline, f"rank {r}", [r]) for r in others]
        ):
            asked = again
        tickets, _, questions = zip(*(text.partition(" ") for text in asked), strict=True)
        reply = answer([own, *questions])
        for rank, ticket in zip(others, tickets, strict=True):
            self._put(f"question/{rank}", " ")
            self._put(f"answer/{ticket}", f"={reply}")
        return reply

    def _put(self, name: str, text: str) -> None:
        self._store.set(f"{self._prefix}/{name}", text)

    def _wait(self, name: str, deadline: float, whom: str, ranks: list[int]) -> str:
        """Polls, because the store's own wait does not answer Ctrl-C. A blank means nothing."""
        key = f"{self._prefix}/{name}"
        pause = 0.001
        while not (self._store.check([key]) and (text := self._store.get(key).decode().strip())):
            if time.monotonic() >= deadline:
                raise Unavailable(
                    f"could not share a coordinator: {whom} did not come within "
                    f"{self._timeout_s:g} s. Every rank of the process group must connect",
                    ranks,
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)
        return text
