"""Keeps the dimensions dynamic where the module branches on a size, or else says which line prevents that.

A trace follows one path. So sizes are looked for at which the module takes another, that is traced too, and the
programs are merged. A call checks only lower bounds, and the conditions without which the module itself fails.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.merging import Path, merged, slack_of
from cgraph.compiler.importers.from_torch.places import shown
from cgraph.compiler.importers.from_torch.samples import Samples
from cgraph.compiler.importers.from_torch.sizes import TRACED, Assumed, Cause
from cgraph.compiler.importers.refusals import MALFORMED, expect, failure
from cgraph.compiler.ir.sizes import Dims, evaluate, product, symbols
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Code, CompileError, Mistake, quoted

_MOST_PATHS = 32
_MOST_ELEMENTS = 1 << 22  # in the inputs of another path, unless the example is near that itself
_TRIES = 3  # the sizes at which a module has to fail before it is taken to refuse all that are like them
_NARROW_HELP = 'name the sizes that you need, as with `Dim("T", max=100)` or `8 * Dim("K")`, or leave the axis fixed'


def all_paths(
    eager: Eager, first: Path, asked: Mapping[str, Sequence[Any]], follow: Callable[[Sequence[Any]], Path]
) -> tuple[Path, list[Sequence[Any]]]:
    """One program for every path that the dynamic sizes lead to, and inputs that take each path but the `first`.

    asked: the `Dim`s that the user gave for each of the program's dimensions.
    follow: imports the path that some inputs take.
    """
    if not (first.assumed and asked):
        return first, []
    return _Explorer(eager, first, asked, follow).run()


def refuse_fixed(title: str, names: Sequence[str], cause: str, help: str, place: str) -> NoReturn:
    """Raises the error for dimensions that were asked to be dynamic, and cannot be."""
    raise failure(f"cannot import `{title}` with {quoted(names)} dynamic: {cause}", help, shown(place))


class _Explorer:
    """Follows paths until no sample is `_open`: asked for, but neither on a known path nor refused by the module."""

    def __init__(
        self, eager: Eager, first: Path, asked: Mapping[str, Sequence[Any]], follow: Callable[[Sequence[Any]], Path]
    ) -> None:
        self._eager, self._asked, self._follow = eager, asked, follow
        self._paths, self._program = [first], first
        self._inputs: list[Sequence[Any]] = []
        self._shapes = [each.shape[: x.ndim] for each, x in zip(first.builder.inputs.values(), eager.examples)]
        example = eager.dims(self._shapes)
        self._samples = samples = Samples(example, first.slacks)
        elements = sum(map(product, self._shapes))
        self._open = samples.of(elements) <= max(_MOST_ELEMENTS, 16 * evaluate(elements, example))
        for name, dim in ((name, dim) for name, dims in asked.items() for dim in dims):
            self._open &= _allows(dim, samples.values[name])
        steps = [(samples.values[name] - size) / max(size, 1) for name, size in example.items()]
        self._smaller = np.any([step < 0 for step in steps], 0)
        self._distance = np.abs(steps).sum(0)

    def run(self) -> tuple[Path, list[Sequence[Any]]]:
        for path in self._paths:  # which grow meanwhile
            self._close(path)
            reached = self._samples.holding([])
            for assumed in path.assumed:
                holds = self._samples.of(assumed.slack) >= 0
                while (others := self._open & reached & ~holds).any():
                    self._explore(path, assumed, others)
                reached &= holds
        return self._program, self._inputs

    def _close(self, path: Path) -> None:
        """Takes out of the open samples those on a path, and those that are under its lower bounds and the example."""
        self._open &= ~self._samples.holding(each.slack for each in path.assumed)
        for holds in (self._samples.of(each.slack) >= 0 for each in path.assumed):
            if self._samples.only_grows(holds):
                self._open &= holds | ~self._smaller

    def _explore(self, path: Path, assumed: Assumed, others: Array) -> None:
        """Deals with some of the `others`: the samples that leave a path where it `assumed` something.

        If they cannot be served, a call may refuse them only if they are all small, or were not clearly asked for.
        """
        tries = ((index, self._eager.accepted(self._sized(index))) for index in self._nearest(path, assumed, others))
        index, inputs = next(((index, inputs) for index, inputs in tries if inputs), (0, None))
        names = sorted(symbols(assumed.slack))
        try:
            if inputs:
                return self._add(assumed, index, inputs)
        except (Mistake, CompileError, *MALFORMED) as error:
            is_asked = any(dim != torch.export.Dim.AUTO for name in names for dim in self._asked[name])
            if is_asked and not (self._smaller[others].all() and len(names) == 1):
                self._refuse(assumed, {name: self._samples.at(index)[name] for name in names}, error)
        self._open &= ~others
        return None

    def _add(self, assumed: Assumed, index: int, inputs: Sequence[Any]) -> None:
        """Merges in the path that these inputs take, which are those of a sample."""
        expect(assumed.cause != Cause.READING, "each value needs a program of its own")
        expect(len(self._paths) < _MOST_PATHS, f"there are more than {_MOST_PATHS} paths")
        path = self._follow(inputs)
        expect(self._samples.holding(path.slacks)[index], "that path's trace does not suit its own sizes")
        self._program = merged([*self._paths, path], self._samples)
        self._paths.append(path)
        self._inputs.append(inputs)
        self._close(path)

    def _nearest(self, path: Path, assumed: Assumed, samples: Array) -> Iterator[int]:
        """The first few of these samples to try. They suit the path's operations and are no smaller, if that can be."""
        own = [each for each in path.builder.conditions.values() if each.message != TRACED]
        unmet = sum((self._samples.of(slack_of(each)) < 0 for each in own), 0 * self._distance)
        if assumed.cause == Cause.SHAPE:  # the module runs the same operations there
            samples = samples & (unmet == 0)
        order = np.lexsort((self._distance, self._smaller, unmet))
        return map(int, order[samples[order]][:_TRIES])

    def _sized(self, index: int) -> list[list[int]]:
        return [[max(evaluate(size, self._samples.at(index)), 0) for size in shape] for shape in self._shapes]

    def _refuse(self, assumed: Assumed, dims: Dims, error: Exception) -> NoReturn:
        """Raises the error for sizes that leave a path where it `assumed` something, and that cannot be served."""
        title, sizes = self._eager.root.title, ", ".join(f"{name} = {size}" for name, size in dims.items())
        if isinstance(error, CompileError):  # it says what is wrong with the other path
            (cause, *_), note = error.diagnostics, f"that is at {sizes}, where `{title}` takes another path"
            raise failure(
                cause.message, f"{cause.help}; or {_NARROW_HELP}", [*cause.notes, note, *shown(assumed.place)]
            )
        if assumed.cause == Cause.READING:
            reason = f"it needs a size as a plain number, which is another at {sizes}"
            help = "use a tensor operation in place of a loop or a list"
        else:
            is_ours = isinstance(error, Mistake) and error.code == Code.IMPORT
            reason = f"it takes another path at {sizes}, and {error if is_ours else 'no one program serves both'}"
            help = "take one path at every size, as a pad by `-T % 8` does"
        refuse_fixed(title, [*dims], reason, f"{help}; or {_NARROW_HELP}", assumed.place)


def _allows(dim: Any, sizes: Array) -> Array:
    """Whether a `Dim` allows each of these sizes. One such as `8 * Dim("K")` allows only some in its range."""
    most = math.inf if dim.max is None else float(dim.max)
    allowed = (sizes >= int(dim.min or 0)) & (sizes <= most)
    if hasattr(dim, "root"):
        allowed &= (sizes - dim.fn(0)) % (dim.fn(1) - dim.fn(0)) == 0
    return np.asarray(allowed)
