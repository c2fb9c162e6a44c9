"""Runs the manual's code blocks. A comment on the line before a block says how.

An unmarked `sh` block runs in the page's shell, on a host with no route out, in a folder that has
README.md and examples/. An unmarked `python` block, or the new side of a `diff`, runs on two ranks
among the names that `ddp` of manual_given.py makes. Text, JSON and YAML are only shown.

    <!-- given: NAME -->      The Python runs among the names of that function instead.
    <!-- file: NAME -->       It is saved under that name. A diff changes or makes that file.
    <!-- fails -->            The commands must fail.
    <!-- output -->           The page's commands print this, from the last `sh` block on.
    <!-- from: PATH -->       It quotes that file, which another test runs. `// ...` skips lines.
    <!-- not run: REASON -->  It cannot run here.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from manual_blocks import PAGES, ROOT, blocks_of, patched, shows, side
from manual_given import run_fragment

from processes import wait_for
from ranks import run_ranks

BLOCKS = {str(page.relative_to(ROOT)): blocks_of(page) for page in PAGES}
SHOWN = ("text", "json", "yaml")


def chosen(test):
    blocks = [block for blocks in BLOCKS.values() for block in blocks if test(block)]
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.place)


def new(block):
    return side(block.code, "+") if block.language == "diff" else block.code


def is_command(block):
    return block.language == "sh" and block.mark in (None, "fails")


def test_every_block_is_run_or_says_why_not():
    def is_settled(block):
        if block.mark in ("not run", "from", "file"):
            return block.value is not None
        return block.language in (*SHOWN, "sh", "python", "diff")

    assert [b.place for blocks in BLOCKS.values() for b in blocks if not is_settled(b)] == []


@chosen(lambda block: block.mark == "from")
def test_quotation(block):
    source = " ".join((ROOT / block.value).read_text().split())
    for part in re.split(r"(?m)^ *(?://|#) \.\.\..*", block.code):
        assert " ".join(part.split()) in source


@chosen(lambda block: block.language in ("python", "diff") and block.mark in (None, "given"))
def test_fragment(block, tmp_path, serve):
    given = block.value or "ddp"
    address = serve().address if given == "elastic" else None
    run_ranks(run_fragment, 2, new(block), block.place, given, tmp_path, address, timeout=60)


@pytest.mark.parametrize(
    "page", [p for p, blocks in BLOCKS.items() if any(map(is_command, blocks))]
)
def test_commands(page, hosts, build_dir, tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "build").mkdir()
    (tmp_path / "build/bin").symlink_to(build_dir / "bin")
    path = [os.path.dirname(sys.executable), str(build_dir / "bin"), os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(path), "PYTHONPATH": build_dir / "python", "HOME": tmp_path}
    shell = hosts.add("node-a").start(
        "bash", env=env, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
    )
    start = 0
    with shell.popen.stdin as keyboard:
        for block in BLOCKS[page]:
            if is_command(block):
                start = len(shell.stdout)
                keyboard.write(
                    f"failed=no; trap failed=yes ERR\n{{\n{block.code}}} </dev/null\n"
                    f"echo {block.place} failed=$failed\n".encode()
                )
                failed = shell.wait_for_output(rf"{block.place} failed=(\w+)\n")[1]
                assert (failed == "yes") == (block.mark == "fails"), f"{block.place}: {shell}"
            elif block.mark == "output":
                wait_for(
                    lambda block=block, start=start: shows(shell.stdout[start:], block.code),
                    lambda block=block: f"the output of {block.place} from {shell}",
                )
            elif block.mark == "file":
                file = tmp_path / block.value
                is_edit = block.language == "diff" and file.exists()
                file.write_text(patched(file.read_text(), block.code) if is_edit else new(block))
        keyboard.write(b"sleep infinity\n")  # The fixture ends it, with all that it has started.


def test_shown_output_must_match():
    output = "step 1 loss 2.501\nrank 1 (here, pid 7)\n  failed"
    assert shows(output, "step 1 loss 2.500 ... rank 1 (node-a, pid 4102) failed")
    for wrong in ("step 1 loss 2.600", "rank 0 (node-a, pid 7)", "failed ... step 1"):
        assert not shows(output, wrong)
