"""torch's private names are in one package, and one that is missing is an error that says so."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Stepper, guard
from gradcoord.torch._internals import _check_once, names
from gradcoord.torch._internals.fsdp import _groups_of

from ranks import run_ranks
from stepper_support import failure_of

PACKAGE = Path(__file__).parents[3] / "python" / "gradcoord"
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
INTERNALS = {path: tree for path, tree in TREES.items() if "_internals" in path.parts}
RANGE = "gradcoord needs a release of torch from 2.11 to 2.16"


@functools.cache
def defined_by_the_package():
    # Python's, and a mark of ours.
    found = {"_current_frames", "_getframe", "_exit", "_replace", "_gradcoord_original"}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            found.add(node.attr)
    return found


def private_names(tree):
    """Attributes that the package does not define, and what it imports from torch."""
    own, found = defined_by_the_package(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr not in own:
            found.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            found.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            found.update({ast.unparse(node.args[1]).strip("'")} - own)
    return {name for name in found if re.match("_[^_]", name)}


def test_no_private_name_is_used_outside_internals():
    found = {path.name: private_names(TREES[path]) for path in TREES.keys() - INTERNALS.keys()}
    assert {name: used for name, used in found.items() if used} == {}


@pytest.mark.parametrize("path", INTERNALS, ids=lambda path: path.name)
def test_internals_check_each_name_and_default_none(path):
    nodes = list(ast.walk(INTERNALS[path]))
    texts = " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    imported = {"_C", "_distributed_c10d", "_pytree"}  # An import that fails is an error already.
    assert private_names(INTERNALS[path]) - imported <= set(re.findall(r"\w+", texts))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    assert not [call for call in calls if ast.unparse(call.func) == "getattr" and call.args[2:]]


def test_a_name_may_be_missing_only_before_the_release_that_brought_it():
    assert not names.has(nn, "_later", since="99.0")
    with pytest.raises(gradcoord.ArgumentError, match=rf"has no torch\.nn\._later\. {RANGE}"):
        names.has(nn, "_later", since="2.11")


def with_names_missing(rank):
    failures = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(dist.distributed_c10d, "_abort_process_group")
        _check_once.cache_clear()
        failures["_abort_process_group"] = failure_of(guard)
    with pytest.MonkeyPatch.context() as patch:
        model = DistributedDataParallel(nn.Linear(2, 2))
        patch.delattr(model, "_has_rebuilt_buckets")
        failures["_has_rebuilt_buckets"] = failure_of(Stepper, model)
    with pytest.MonkeyPatch.context() as patch:
        model = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
        (group,) = _groups_of(model._get_fsdp_state())
        patch.delattr(group, "force_sum_reduction_for_comms")
        failures["force_sum_reduction_for_comms"] = failure_of(Stepper, model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.10.0"))
        _check_once.cache_clear()
        failures["torch 2.10.0 is too old"] = failure_of(Stepper, nn.Linear(2, 2))
    return failures


def test_a_missing_name_is_refused_when_a_stepper_or_a_guard_is_made():
    for name, (kind, text, _) in run_ranks(with_names_missing, 1)[0].items():
        assert kind == "ArgumentError" and name in text and RANGE in text
