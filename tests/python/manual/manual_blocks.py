"""Finds the manual's code blocks, and the marks on them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
# scripts/docs sees to it that the index lists every page, and no other.
_LISTED = re.findall(r"\]\((\w[^)#]*\.md)\)", (ROOT / "docs/index.md").read_text())
PAGES = [ROOT / "README.md", *filter(Path.exists, (ROOT / "docs" / page for page in _LISTED))]
MARKS = ("not run", "file", "output", "fails", "from", "given")

_BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>[a-z ]+?)(?:: (?P<value>[^\n]+?))? -->\n+)?"
    r"(?:```(?P<language>\w*)\n(?P<code>.*?)^```|(?<=\n\n)(?P<indented>(?:    [^\n]*\n)+))",
    re.MULTILINE | re.DOTALL,
)
_PROCESS = re.compile(r"\([\w.-]+, pid \d+\)")
_FRACTION = r"\d+\.\d+"


@dataclass(frozen=True)
class Block:
    place: str
    language: str | None  # None if it is indented, and not fenced.
    code: str
    mark: str | None
    value: str | None


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            f"{page.relative_to(ROOT)}:{text.count(chr(10), 0, found.start()) + 1}",
            found["language"],
            found["code"] or found["indented"],
            *((found["mark"], found["value"]) if found["mark"] in MARKS else (None, None)),
        )
        for found in _BLOCK.finditer(text)
    ]


def side(diff, sign):
    """A diff's text before the change, for "-", or after it, for "+"."""
    return "".join(f"{line[1:]}\n" for line in diff.splitlines() if line[:1] in ("", " ", sign))


def patched(text, diff):
    """Makes a diff's changes as a reader would. A line of `@@` parts one from the next."""
    for hunk in re.split(r"(?m)^@@.*\n", diff):
        assert text.count(side(hunk, "-")) == 1, f"this is not in the file just once:\n{hunk}"
        text = text.replace(side(hunk, "-"), side(hunk, "+"))
    return text


def shows(output, shown):
    """Whether the output has the shown text, in which `...` stands for anything.

    White space, hosts and process ids may differ, and fractions by 1%, as on another processor.
    """
    output, shown = (" ".join(_PROCESS.sub("(process)", t).split()) for t in (output, shown))
    start = 0
    for part in map(str.strip, shown.split("...")):
        pattern = f"({_FRACTION})".join(map(re.escape, re.split(_FRACTION, part)))
        numbers = [float(number) for number in re.findall(_FRACTION, part)]
        for found in re.compile(pattern).finditer(output, start):
            pairs = zip(map(float, found.groups()), numbers, strict=True)
            if all(math.isclose(*pair, rel_tol=0.01) for pair in pairs):
                start = found.end()
                break
        else:
            return False
    return True
