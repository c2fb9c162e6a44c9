"""The `gradcoord` command, which is a program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, which the program and its workers would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "gradcoord", ["gradcoord", *sys.argv[1:]])


if __name__ == "__main__":
    main()
