"""A model's parameters, under names that do not depend on its wrappers."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from gradcoord import ArgumentError, LayoutError, _native
from gradcoord.torch._internals.modules import WRAPPED, own_members

Within: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"
PatternList: TypeAlias = "Iterable[str] | Mapping[str, Within]"


@dataclasses.dataclass(eq=False)
class Named:
    """One parameter. Its aliases are all the paths to it, with and without wrappers."""

    name: str
    parameter: nn.Parameter
    aliases: set[str]
    is_sparse: bool = False  # Its gradient, as an embedding's may be.
    is_renormed: bool = False  # By each forward, in the rows that it reads.


def roots_of(model: object) -> list[tuple[str, nn.Module]]:
    """This rank's modules, each with the prefix of its names."""
    if isinstance(model, nn.Module):
        return [("", model)]
    if isinstance(model, Mapping):
        roots = [(f"{key}.", module) for key, module in model.items()]
    else:
        roots = [("", module) for module in (model if isinstance(model, Sequence) else [model])]
    for _, module in roots:
        if not isinstance(module, nn.Module):
            raise ArgumentError(
                f"`model` has a {type(module).__name__}; it must be a module, a list or "
                "dictionary of modules, or a pipeline schedule"
            )
    return roots


class Tree:
    """The modules and real or complex parameters of a model, as they were when it was made.

    `stand_ins` maps the tensors that FSDP puts in a parameter's place to the parameter.
    """

    def __init__(
        self, roots: list[tuple[str, nn.Module]], stand_ins: Mapping[torch.Tensor, nn.Parameter]
    ) -> None:
        self._stand_ins = stand_ins
        self._members: list[object] = []  # Each module's dictionaries, each before its values.
        # A scripted module has other mappings.
        self._scripted: list[tuple[Mapping[str, object], list[object]]] = []
        self._found: dict[torch.Tensor, Named] = {}
        self._constants: list[torch.Tensor] = []
        self.named: dict[str, Named] = {}
        for prefix, root in roots:
            self._walk(root, prefix, prefix)

    def is_current(self) -> bool:
        """Whether no parameter or module has been added, removed or replaced since."""
        if any(each.requires_grad for each in self._constants):
            return False
        return _native.have_same_values(self._members) and all(
            [*map(id, members.values())] == [*map(id, noted)] for members, noted in self._scripted
        )

    def _walk(self, module: nn.Module, prefix: str, full_prefix: str) -> None:
        parameters, children = own_members(module)
        for members in (parameters, children):
            if isinstance(members, dict):
                self._members += (members, *dict.values(members))
            else:
                self._scripted.append((members, list(members.values())))
        for key, parameter in parameters.items():
            if parameter is not None:
                self._add(prefix + key, full_prefix + key, parameter)
                if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
                    named := self._found.get(self._stand_ins.get(parameter, parameter))
                ):
                    named.is_sparse |= module.sparse
                    named.is_renormed |= module.max_norm is not None
        parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key, child in children.items():
            if child is not None:
                hidden = key in WRAPPED or (parallel and key == "module")
                self._walk(child, prefix if hidden else f"{prefix}{key}.", f"{full_prefix}{key}.")

    def _add(self, name: str, full_name: str, parameter: nn.Parameter) -> None:
        parameter = self._stand_ins.get(parameter, parameter)
        if isinstance(parameter, nn.UninitializedParameter):
            raise LayoutError(
                f'parameter "{name}" is lazy, and has no shape yet. Run it once first'
            )
        if parameter.is_complex() and not parameter.requires_grad:
            self._constants.append(parameter)  # As rotary tables are. No saved layout has one.
            return
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        if parameter not in self._found:
            if name in self.named:
                raise LayoutError(
                    f'two modules of this rank have a parameter "{name}". Pass the modules in a '
                    "dictionary, whose keys go before the names"
                )
            self._found[parameter] = self.named[name] = Named(name, parameter, set())
        self._found[parameter].aliases.update((name, full_name))


class _PatternIndex:
    """A name can only match a pattern if it holds each run of the pattern's plain characters.

    So a pattern is filed under its rarest run, and is tried only on the names that hold it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: place for place, pattern in enumerate(patterns)}
        runs = {
            pattern: re.split(r"[*?]", pattern.partition("[")[0])
            for pattern in self._order
            if re.search(r"[*?[]", pattern)
        }
        self._exact = self._order.keys() - runs.keys()
        counts = collections.Counter(run for each in runs.values() for run in each)
        self._by_run: dict[str, list[str]] = {}
        for pattern, each in runs.items():
            rarest = min(each, key=lambda run: (not run, counts[run], -len(run)))
            self._by_run.setdefault(rarest, []).append(pattern)
        self._lengths = set(map(len, self._by_run))

    def matching(self, names: Collection[str]) -> list[str]:
        """The patterns that match any of the names, in the order in which they were given."""
        found = self._exact.intersection(names)
        for name in names:
            held = {name[i : i + n] for n in self._lengths for i in range(len(name) - n + 1)}
            for run in held & self._by_run.keys():
                found.update(p for p in self._by_run[run] if fnmatch.fnmatchcase(name, p))
        return sorted(found, key=self._order.__getitem__)


class Patterns:
    """Shell-style patterns of whole names, each with an optional process group."""

    def __init__(self, argument: str, patterns: PatternList) -> None:
        self.argument = argument
        if isinstance(patterns, str) or not isinstance(patterns, Iterable):
            raise ArgumentError(f"`{argument}` is {patterns!r}; it must be a list of patterns")
        given = patterns.items() if isinstance(patterns, Mapping) else ((p, None) for p in patterns)
        self.groups: dict[str, dist.ProcessGroup | None] = {}
        for pattern, within in given:
            if not isinstance(pattern, str):
                raise ArgumentError(f"`{argument}` has {pattern!r}; a pattern must be a string")
            self.groups[pattern] = self._group_of(pattern, within)
        # For each pattern, a parameter that it has matched.
        self.examples: dict[str, str | None] = dict.fromkeys(self.groups)
        self._index = _PatternIndex(self.groups)

    def match(self, named: Named) -> tuple[bool, dist.ProcessGroup | None]:
        """Whether a pattern matches, and its group."""
        matches = self._index.matching(named.aliases)
        self.examples.update(dict.fromkeys(matches, named.name))
        if len({self.groups[pattern] for pattern in matches}) > 1:
            raise LayoutError(
                f'parameter "{named.name}" matches the `{self.argument}` patterns {matches}, '
                "which have different groups"
            )
        return (True, self.groups[matches[0]]) if matches else (False, None)

    def _group_of(self, pattern: str, within: Within) -> dist.ProcessGroup | None:
        if within is None or isinstance(within, dist.ProcessGroup):
            return within
        if isinstance(within, DeviceMesh) and within.ndim == 1:
            return within.get_group()
        raise ArgumentError(
            f'`{self.argument}` has {within!r} for "{pattern}"; it must be a process group that '
            'this rank is in, or one dimension of a mesh, such as mesh["expert"]'
        )


class Ties:
    """Sets of names that are each one parameter, which takes the first name."""

    argument = "tied"

    def __init__(self, ties: Iterable[Sequence[str]]) -> None:
        self._first: dict[str, str] = {}
        for tie in ties:
            if (
                isinstance(tie, str)
                or not isinstance(tie, Sequence)
                or not all(isinstance(name, str) for name in tie)
            ):
                raise ArgumentError(
                    f"`tied` has {tie!r}; each tie must be a tuple of names, as in "
                    '[("embed.weight", "head.weight")]'
                )
            for name in tie:
                if self._first.setdefault(name, tie[0]) != tie[0]:
                    raise ArgumentError(f'`tied` has "{name}" in two ties; make them one')
        self.examples: dict[str, str | None] = dict.fromkeys(self._first)

    def match(self, named: Named) -> str | None:
        """The name of the parameter's tie, if it has one."""
        names = named.aliases & self._first.keys()
        self.examples.update(dict.fromkeys(names, named.name))
        ties = {self._first[name] for name in names}
        if len(ties) > 1:
            raise LayoutError(f'parameter "{named.name}" is in two ties; make them one')
        return ties.pop() if ties else None
