"""What the checker keeps track of as it works through a program."""

from __future__ import annotations

import warnings
from collections import ChainMap
from dataclasses import dataclass, field, replace

from cgraph.compiler.checker.constants import CONSTANTS, LITERALS
from cgraph.compiler.checker.step import Step
from cgraph.compiler.ops.call import Prefix
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, Mistake, Source, Span, suggest

BROKEN = object()
"""Bound to a name whose definition had a mistake."""


class Consequence(Exception):
    """Something failed only because of a mistake that has been reported."""


@dataclass(frozen=True)
class Scope:
    """`callers` are the calls that led here. `loops` has the current index of each run of a `for` around it.

    `step` is that of the cell that it lies in, if any.
    """

    names: ChainMap[str, object] = field(default_factory=ChainMap)
    prefix: Prefix = field(default_factory=Prefix)
    callers: tuple[syntax.Call, ...] = ()
    loops: tuple[tuple[object, int], ...] = ()
    step: Step | None = None

    def lookup(self, name: str) -> object:
        if name not in self.names and name not in CONSTANTS:
            raise Mistake(Code.UNKNOWN_NAME, f"`{name}` is not defined", suggest(name, [*self.names, *CONSTANTS]))
        value = self.names[name] if name in self.names else CONSTANTS[name]
        if value is BROKEN:
            raise Consequence
        return value

    def bind(self, name: str, value: object) -> None:
        if name in LITERALS:
            raise Mistake(Code.DUPLICATE, f"`{name}` is a constant, and cannot be given another value")
        if name != "_":
            self.names[name] = value

    def iteration(self, run: object, variable: str, index: int) -> Scope:
        scope = replace(self, names=self.names.new_child(), loops=(*self.loops, (run, index)))
        scope.bind(variable, index)
        return scope

    def trail(self) -> tuple[str, ...]:
        return tuple(f"in `{call.name}`, called on line {call.span.line}" for call in reversed(self.callers))


class SharingWatch:
    """Warns when a `for` gives one name to several layers, which is more often a slip than a wish."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._first_use: dict[tuple[str, tuple[Span, ...]], dict[object, int]] = {}
        self._warned: set[str] = set()

    def claim(self, name: str, scope: Scope, span: Span) -> None:
        place = (*(call.span for call in scope.callers), span)
        first = self._first_use.setdefault((name, place), dict(scope.loops))
        if name not in self._warned and any(first.get(run, index) != index for run, index in scope.loops):
            self._warned.add(name)
            message = f'every turn of a `for` shares the weights of `{name}`; put its index in the name, as in "{{i}}"'
            warnings.warn_explicit(message, UserWarning, self._source.name, span.line)
