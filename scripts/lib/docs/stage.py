"""Lays out the site's pages in a folder, as they lie in the repository, and writes its settings.

The generator then checks every link. So that it can, a source file that a page links to becomes a
page too, and so does the list of the pages that source files name.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from reference import ROOT, expand, listing

HERE = Path(__file__).parent
LINK = re.compile(r"(?<=\]\()(?!\w+:|#)([^)#\s]+)")
NAMED_PAGE = r"(^|[^/[:alnum:]])docs/[[:alnum:]/_-]+\.md(#[[:alnum:]_-]+)?"
# Room for code of 100 columns, whose comments are the text of the reference.
STYLE = ".md-grid { max-width: 72rem } body[dir] { --md-code-hl-comment-color: #2e8b57 }\n"


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True).splitlines()


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def stage_page(page: Path, pages: Path) -> list[str]:
    """Returns the page's links that lead nowhere."""
    faults = []

    def follow(link: re.Match[str]) -> str:
        target = Path(os.path.normpath(page.parent / link[1]))
        if not (ROOT / target).exists():
            faults.append(f"{page} links to {target}, which does not exist")
        elif target.suffix in (".png", ".svg"):
            (pages / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / target, pages / target)
        elif target.suffix != ".md":
            shown = Path("source", re.sub(r"\W", "-", str(target)) + ".md")
            files = [
                Path(name) for name in git("ls-files", "-co", "--exclude-standard", f"{target}")
            ]
            parts = [f"## {file}\n\n{listing(file)}" for file in files]
            body = listing(target) if files == [target] else "\n".join(parts)
            write(pages / shown, f"---\nsearch: {{exclude: true}}\n---\n# {target}\n\n{body}")
            return os.path.relpath(shown, page.parent)
        return link[1]

    # The odd parts are code, which has no links.
    parts = re.split(r"(?ms)(^```.*?^```)", (ROOT / page).read_text())
    parts[::2] = [expand(LINK.sub(follow, part)) for part in parts[::2]]
    write(pages / page, "".join(parts))
    return faults


def navigation() -> tuple[str, set[Path]]:
    """The headings of docs/index.md, with the page that begins each row or item under them."""
    lines = ["nav:", "  - Overview: README.md", "  - Contents: docs/index.md"]
    listed = {Path("README.md"), Path("docs/index.md")}
    for line in (ROOT / "docs/index.md").read_text().splitlines():
        if line.startswith("## "):
            lines.append(f"  - {line[3:]!r}:")
        elif row := re.match(r"[|-] \[(.+?)\]\(([^)#]+\.md)\)", line):
            page = Path(os.path.normpath(f"docs/{row[2]}"))
            listed.add(page)
            lines.append(f"    - {row[1].replace('`', '')!r}: {page}")
    return "\n".join(lines) + "\n", listed


def stage_mentions(pages: Path) -> list[str]:
    """Returns the places in source files that name a page which does not exist."""
    faults, links = [], []
    for hit in git("grep", "--untracked", "-IonE", NAMED_PAGE, "--", ":!*.md", ":!tests/data"):
        place, named = hit.rsplit("docs/", 1)
        place = ":".join(place.split(":")[:2])
        if (ROOT / "docs" / named.partition("#")[0]).exists():
            links.append(f"- [{place}](docs/{named})\n")
        else:
            faults.append(f"{place} names docs/{named}, which does not exist")
    title = "---\nsearch: {exclude: true}\n---\n# Sources that name a page\n\n"
    write(pages / "mentions.md", title + "".join(links))
    return faults


def main(work: Path) -> int:
    nav, listed = navigation()
    write(work / "mkdocs.yml", (HERE / "site.yml").read_text() + nav)
    write(work / "pages/site.css", STYLE)
    faults = stage_mentions(work / "pages")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]):
        page = path.relative_to(ROOT)
        faults += stage_page(page, work / "pages")
        if page not in listed:
            faults.append(f"docs/index.md does not list {page}")
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
