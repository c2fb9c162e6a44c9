"""Makes the reference. A page asks for a part with `<!-- reference: KIND ARGUMENT... -->`."""

import html
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[3]
LANGUAGES = {".cc": "cpp", ".h": "cpp", ".proto": "proto", ".py": "python", ".yaml": "yaml"}
BOILERPLATE = re.compile(
    r"^(#|namespace |}  // namespace|syntax |package |import |class \w+;).*", re.M
)
DECLARED = re.compile(
    r"^(?:class|struct|enum class|enum|message|service) (\w+)|^\w.*?(\w+)\(", re.M
)
# Users never make these, so their constructors are not shown.
HANDED_OUT = {"Balance", "Epoch", "Group", "Job", "Layout", "PendingStep", "Route"}
# This paragraph is for those who read a page in the repository.
UNFILLED = re.compile(r"(?ms)^\[The site\]\(index\.md\) fills in .*?\n\n")


def fenced(text: str, suffix: str = "") -> str:
    return f"````{LANGUAGES.get(suffix, 'text')}\n{text.strip()}\n````\n"


def listing(file: Path) -> str:
    return fenced((ROOT / file).read_text(errors="replace"), file.suffix)


def matches(*patterns: str) -> list[Path]:
    found = [sorted(ROOT.glob(pattern)) for pattern in patterns]
    if not all(found):
        raise SystemExit(f"the reference finds no file for one of {patterns}")
    return list(dict.fromkeys(path for paths in found for path in paths))


def python(module: str, *first: str) -> Iterator[str]:
    """mkdocstrings reads the docstrings of the package's public names. Those in `first` lead."""
    source = (ROOT / "python" / module.replace(".", "/") / "__init__.py").read_text()
    public = re.findall(r'"(\w+)"', source.partition("__all__ = [")[2].partition("]")[0])
    only_text = "members: false, show_root_heading: false, show_root_toc_entry: false"
    yield f"::: {module}\n    options: {{{only_text}}}\n"
    for name in dict.fromkeys([*first, *public]):
        options = f"show_root_full_path: false, merge_init_into_class: {name not in HANDED_OUT}"
        yield f"::: {module}.{name}\n    options: {{{options}}}\n"


def adapters(pattern: str) -> Iterator[str]:
    """The same for each module that matches, under a heading of its own."""
    for path in matches(pattern):
        module = ".".join(path.relative_to(ROOT / "python").with_suffix("").parts)
        yield f"::: {module}\n    options: {{inherited_members: false}}\n"


def declarations(*patterns: str) -> Iterator[str]:
    """A section for each header or proto file, and in it one for each top-level declaration."""
    for path in matches(*patterns):
        yield f"## gradcoord/{path.parent.name}/{path.name}\n"
        # A declaration ends at a blank line after which the text is at the margin again.
        for part in re.split(r"\n\n+(?=\S)", BOILERPLATE.sub("", path.read_text()).strip()):
            if name := DECLARED.search(part):
                yield f"### {name[1] or name[2]}\n"
            # A comment with indented lines is a table, and stays with its code.
            if comment := re.match(r"(//( \S.*)?(\n|$))+(?!//)", part):
                prose = re.sub(r"(?m)^// ?", "", comment[0])
                yield re.sub(r"(`.*?`)|([*_\[])|<", escape, prose)
                part = part[comment.end() :]
            if part.strip():
                yield fenced(part, path.suffix)


def escape(found: re.Match[str]) -> str:
    return found[1] or ("\\" + found[2] if found[2] else "&lt;")


def commands(*programs: str) -> Iterator[str]:
    """The --help of each program, and of the commands that it lists."""
    for program in programs:
        name, *words = program.split()
        text = subprocess.check_output([ROOT / "build/bin" / name, *words, "--help"], text=True)
        yield f"## {program}\n\n{fenced(text)}"
        for command in re.findall(
            r"(?m)^  (\S+)", text.partition("\nCommands:")[2].split("\n\n")[0]
        ):
            yield from commands(f"{program} {command}")


def usages(pattern: str) -> Iterator[str]:
    """The comment that opens each script, which is its --help."""
    for path in filter(Path.is_file, matches(pattern)):
        if comment := re.match(r"#!.*\n((?:#.*\n)+)", path.read_text()):
            yield f"## {path.relative_to(ROOT)}\n\n{fenced(re.sub(r'(?m)^# ?', '', comment[1]))}"


def files(*patterns: str) -> Iterator[str]:
    for path in matches(*patterns):
        yield f"## {path.relative_to(ROOT)}\n\n{listing(path)}"


def metrics(source: str) -> Iterator[str]:
    """Each metric's name and help, which are the first two arguments of a call."""
    text = re.sub(r'"\s+"', "", (ROOT / source).read_text())
    found = dict(re.findall(r'"(gradcoord_\w+)",\s*"([^"]+)"', text))
    if missed := set(re.findall(r'"(gradcoord_\w+)"', text)) - set(found):
        raise SystemExit(f"{source} has no help right after {sorted(missed)}")
    rows = "".join(f"| `{name}` | {html.escape(said)} |\n" for name, said in found.items())
    yield f"| Metric | Meaning |\n| --- | --- |\n{rows}"


KINDS: dict[str, Callable[..., Iterator[str]]] = {
    kind.__name__: kind
    for kind in (python, adapters, declarations, commands, usages, files, metrics)
}


def expand(text: str) -> str:
    def part(asked: re.Match[str]) -> str:
        kind, *arguments = asked[1].split()
        return "\n".join(KINDS[kind](*arguments))

    return re.sub(r"(?ms)^<!-- reference: (.*?) -->$", part, UNFILLED.sub("", text))
