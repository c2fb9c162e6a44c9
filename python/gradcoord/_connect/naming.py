"""What only Python can tell the extension, for the name of a job that is given none."""

import hashlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradcoord import _native
from gradcoord._errors import Unavailable

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def default_options(command: Sequence[str] = ()) -> _native.Options:
    """With the environment's defaults, and this program's command unless another is given."""
    options = _native.Options()
    for word in command or _own_command():
        options.add_to_command(os.fsencode(word))
    return options


def name_after_group(options: _native.Options, group: "ProcessGroup") -> None:
    """The ranks of a process group are one run for certain, so the first to come names it."""
    if options.job or not options.address:
        return
    try:
        name = group.get_group_store().compare_set("gradcoord/name", "", options.new_job_name())
    except RuntimeError as error:
        raise Unavailable(f"could not reach the other ranks: {error}") from error
    options.job = name.decode()


def _own_command() -> list[str]:
    """Not the process's: `multiprocessing` gives each child its own, and then restores this."""
    command = [str(word) for word in sys.argv] or [""]
    if command[0] == "-c" and "--multiprocessing-fork" not in sys.orig_argv:
        source = sys.orig_argv[-len(command) :][0]
        command[0] = f"python -c {hashlib.sha256(os.fsencode(source)).hexdigest()}"
    return command
