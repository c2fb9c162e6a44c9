"""The checkpoints' disk, which can be filled."""

import contextlib
import ctypes
import itertools
import os
import shutil
import subprocess

_CLONE_NEWNS = 0x20000


class Disk:
    """With `can_fill`, a small file system that only this process and its children see."""

    def __init__(self, path, *, can_fill):
        self.path = path
        self.can_fill = can_fill

    def __enter__(self):
        self.path.mkdir()
        if self.can_fill:
            if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS) != 0:
                raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=128m,nr_inodes=1000", "none", self.path],
                check=True,
            )
        return self

    def __exit__(self, *_):
        if self.can_fill:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self):
        (folder := self.path / "filler").mkdir()
        filler = os.open(folder / "bytes", os.O_WRONLY | os.O_CREAT)
        with contextlib.suppress(OSError):
            while True:
                os.write(filler, bytes(1 << 20))
        os.close(filler)
        # On most file systems a new folder needs room too.
        with contextlib.suppress(OSError):
            for number in itertools.count():
                (folder / str(number)).touch()

    def clear(self):
        shutil.rmtree(self.path / "filler")
