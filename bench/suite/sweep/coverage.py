"""Finds the public calls that no row makes. `--smoke` fails for any that is not excused here."""

import contextlib
import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from types import CodeType, FrameType

ROOT = Path(__file__).parents[3]
PACKAGES = ["gradcoord", "gradcoord.torch", "gradcoord.torch.losses"]
WORKER = ["accumulator", "balance", "cross_entropy", "group", "job", "layout", "lone_step", "loss"]
HEADERS = [f"worker/include/gradcoord/worker/{name}.h" for name in WORKER]
HEADERS += ["client/include/gradcoord/client/reporter.h"]

# By reason. Properties, constructors and C++'s accessors in lower case need no row either.
EXCUSED = {
    "It fails a round or ends a job": """
        Group.abort Group.refuse_layout Stepper.abort Job.close Job.request_leave
        Abort RefuseLayout Close CloseAfter MarkFinished RequestLeave""",
    "It reads, sets or clears a few fields": """
        Balance.clear Epoch.share Layout.share_loss Layout.veto_next_step PendingStep.ready
        Scope.objective was_preempted
        Check CheckFreshStart Clear ClearSums ExpectIdenticalCopies FindEndpoint ForgetWeights Hold
        LoneThreads ReadLoss RehearseNextStep SetRole SetWork ShareLoss Skip ThreadsOverride
        VetoNextStep""",
    "It copies at most 1,024 norms": """
        Layout.state_dict Layout.load_state_dict Stepper.state_dict Stepper.load_state_dict
        SetSpikeHistory""",
    "It runs only while a rank is silent": "Saw SawStack",
    "It is the work of a call that has a row, or of Python's form of it": """
        AnnounceWeight AnnounceWeights BackwardSumAsync CompleteTotals Due Finish FinishTotals
        NoteUnused OpenGroup Rejoin SetAliases StepTotals""",
}


def _label(code: CodeType) -> str:
    return f"{Path(code.co_filename).name}:{code.co_qualname}"


@contextlib.contextmanager
def noting(called: set[str]) -> Iterator[None]:
    """Adds a label for each function of Python's that this thread calls in the block."""
    codes = set[CodeType]()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            codes.add(frame.f_code)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        called.update(_label(code) for code in codes if "gradcoord" in code.co_filename)


def python_calls() -> dict[str, str]:
    """The label of each public function and method, by its name."""
    found: dict[str, object] = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            found[name] = value = getattr(package, name)
            members = inspect.getmembers(value) if inspect.isclass(value) else []
            found |= {f"{name}.{member}": each for member, each in members if member[0] != "_"}
    functions = {
        name: inspect.unwrap(each) for name, each in found.items() if inspect.isroutine(each)
    }
    return {
        name: _label(each.__code__)
        for name, each in functions.items()
        if (getattr(each, "__module__", None) or "").startswith("gradcoord")
    }


def _cpp_calls(header: str) -> Iterator[str]:
    text = re.sub(r"//.*", "", header)
    text = re.sub(r"^ private:.*?^};", "", text, flags=re.DOTALL | re.MULTILINE)
    yield from re.findall(r"^ {0,2}(?!explicit|return)\w[^(=\n]* ([A-Z]\w+)\(", text, re.MULTILINE)


def problems(python: dict[str, str], called: Set[str]) -> list[str]:
    """C++'s rows are only read, for the names that they call."""
    made = re.findall(r"(\w+)\(", (ROOT / "bench/sweep.cc").read_text())
    cpp = {name for header in HEADERS for name in _cpp_calls((ROOT / header).read_text())}
    lacking = {name for name, label in python.items() if label not in called} | cpp - set(made)
    excused = " ".join(EXCUSED.values()).split()
    # A method that a subclass inherits is excused with it.
    labels = {python[name] for name in excused if name in python}
    return [
        *(f"{n} has no row" for n in sorted(lacking - set(excused)) if python.get(n) not in labels),
        *(
            f"{name} is excused, but has a row or is gone"
            for name in excused
            if name not in lacking
        ),
    ]
