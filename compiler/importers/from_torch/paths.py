"""Keeps the dimensions dynamic where the module branches on a size, or else says which line prevents that.

A trace follows one path. So sizes are looked for at which the module takes another, that is traced too, and the
programs are merged. A call checks only some lower bounds, and the conditions without which the module itself fails.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch

from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.merging import Path, merged, slack_of
from cgraph.compiler.importers.from_torch.places import shown
from cgraph.compiler.importers.from_torch.regions import Region
from cgraph.compiler.importers.from_torch.samples import Samples
from cgraph.compiler.importers.from_torch.sizes import TRACED, Assumed, Cause
from cgraph.compiler.importers.refusals import MALFORMED, expect, failure
from cgraph.compiler.ir.sizes import Dims, Size, evaluate, product, symbol, symbols
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Code, CompileError, Mistake, quoted

_MOST_PATHS = 32
_MOST_ELEMENTS = 1 << 22  # in the inputs of another path, unless the example is near that itself
_TRIES = 3  # the sizes at which a module has to fail before it is taken to refuse all that are like them
_FEW_BOUNDS = 4  # the most tests of a lower bound whose other sides are followed unasked
LENGTH_HELP = "pass `total_length` to `pad_packed_sequence`"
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


def at_any_lengths(eager: Eager, ways: Sequence[Path]) -> Path:
    """One path for all the `ways` that a call of one shape may go, as the lengths in it decide."""
    path, measured = ways[0], frozenset().union(*(each.measured for each in ways))
    if measured:
        example = eager.dims([each.shape for each in path.builder.inputs.values()])
        example |= dict.fromkeys(sorted(measured), max(example.values(), default=1))
        possible = (way for way in ways if not Region().where(*(each.slack for each in way.assumed)).is_empty)
        ways = [replace(way, measured=measured) for way in possible]
        try:
            path = merged(ways, Samples([example], {slack for each in ways for slack in each.slacks}))
        except (Mistake, *MALFORMED):
            place = next(each.place for way in ways for each in way.assumed if each.cause == Cause.CHOICE)
            message = "it branches on the length of an unpacked batch, and no one program serves both sides"
            raise failure(f"cannot import `{eager.root.title}`: {message}", LENGTH_HELP, shown(place)) from None
    assumed = (each for way in ways for each in way.assumed if measured.isdisjoint(symbols(each.slack)))
    return replace(path, assumed=[*dict.fromkeys(assumed)], measured=frozenset())


def refuse_fixed(title: str, names: Sequence[str], cause: str, help: str, place: str) -> NoReturn:
    """Raises the error for dimensions that were asked to be dynamic, and cannot be."""
    raise failure(f"cannot import `{title}` with {quoted(names)} dynamic: {cause}", help, shown(place))


class _Explorer:
    """Follows paths until no sample is left open."""

    def __init__(
        self, eager: Eager, first: Path, asked: Mapping[str, Sequence[Any]], follow: Callable[[Sequence[Any]], Path]
    ) -> None:
        self._eager, self._asked, self._follow = eager, asked, follow
        self._shapes = [each.shape[: x.ndim] for each, x in zip(first.builder.inputs.values(), eager.examples)]
        self._example = eager.dims(self._shapes)
        self._paths, self._program = [first], first
        self._inputs: list[Sequence[Any]] = [eager.examples]  # that take each path
        self._refused: list[list[Size]] = []  # sets of sizes that a call refuses, as slacks that all hold there
        self._samples = self._sampled(self._paths, self._inputs)
        tests = {each.slack for each in first.assumed if each.cause == Cause.BRANCH}
        self._has_few_bounds = (
            sum(self._samples.only_grows(self._samples.of(each) >= 0) for each in tests) <= _FEW_BOUNDS
        )

    def run(self) -> tuple[Path, list[Sequence[Any]]]:
        for path in self._paths:  # which grow meanwhile
            slacks = [each.slack for each in path.assumed]
            for count, assumed in enumerate(path.assumed):
                leaving = [*slacks[:count], -1 - assumed.slack]
                while (others := self._samples.holding(leaving)).any() and (others := others & self._open()).any():
                    if not self._explore(path, assumed, others):
                        self._refused.append(leaving)
        return self._program, self._inputs[1:]

    def _sampled(self, paths: Sequence[Path], inputs: Sequence[Sequence[Any]]) -> Samples:
        """Samples around the inputs that take these paths."""
        centres = [self._eager.dims(self._shapes, each) for each in inputs]
        return Samples(centres, {slack for path in paths for slack in path.slacks})

    def _open(self) -> Array:
        """The samples that are asked for, and not on a known path, refused, or under a lower bound and the example."""
        samples, elements = self._samples, sum(map(product, self._shapes))
        result = samples.of(elements) <= max(_MOST_ELEMENTS, 16 * sum(each.numel() for each in self._eager.examples))
        for name, dim in ((name, dim) for name, dims in self._asked.items() for dim in dims):
            result &= _allows(dim, samples.values[name])
        known = [[each.slack for each in path.assumed] for path in self._paths]
        for slacks in (*known, *self._refused):
            result &= ~samples.holding(slacks)
        # The small sizes are open too if a `Dim` has a `min`, or if the module's own branches to them are few.
        least = {name: 0 if any(dim.min for dim in self._asked[name]) else size for name, size in self._example.items()}
        larger = samples.holding(symbol(name) - size for name, size in least.items())
        assumed = (each for path in self._paths for each in path.assumed)
        bounds = {each.slack for each in assumed if not (self._has_few_bounds and each.cause == Cause.BRANCH)}
        for holds in (samples.of(slack) >= 0 for slack in bounds):
            result &= (holds | larger) if samples.only_grows(holds) else True
        return np.asarray(result)

    def _steps(self) -> Array:
        """How far each dimension of each sample is from the example's, as a share of that."""
        return np.array([(self._samples.values[name] - size) / max(size, 1) for name, size in self._example.items()])

    def _explore(self, path: Path, assumed: Assumed, others: Array) -> bool:
        """Adds a path for some of the `others`, the samples that leave a path where it `assumed` something.

        It gives false if a call is to refuse them: since the module does, or else since they cannot be served, and are
        all small or were not clearly asked for.
        """
        tries = ((dims, self._eager.accepted(self._sized(dims))) for dims in self._nearest(path, assumed, others))
        dims, inputs = next(((dims, inputs) for dims, inputs in tries if inputs), ({}, None))
        if not inputs:
            return False
        try:
            self._add(assumed, dims, inputs)
        except (Mistake, CompileError, *MALFORMED) as error:
            names = sorted(symbols(assumed.slack))
            is_asked = any(dim != torch.export.Dim.AUTO for name in names for dim in self._asked[name])
            is_small = not (others & self._samples.holding(symbol(name) - self._example[name] for name in names)).any()
            if is_asked and not is_small:
                self._refuse(assumed, {name: dims[name] for name in names}, error)
            return False
        return True

    def _add(self, assumed: Assumed, dims: Dims, inputs: Sequence[Any]) -> None:
        """Merges in the path that these inputs take."""
        expect(assumed.cause != Cause.READING, "each value needs a program of its own")
        expect(len(self._paths) < _MOST_PATHS, f"there are more than {_MOST_PATHS} paths")
        path = self._follow(inputs)
        expect(all(evaluate(slack, dims) >= 0 for slack in path.slacks), "that path's trace refuses its own sizes")
        samples = self._sampled([*self._paths, path], [*self._inputs, inputs])
        self._program, self._samples = merged([*self._paths, path], samples), samples
        self._paths.append(path)
        self._inputs.append(inputs)

    def _nearest(self, path: Path, assumed: Assumed, samples: Array) -> Iterator[Dims]:
        """The first few of these samples to try. They suit the path's operations and are no smaller, if that can be."""
        own = [each for each in path.builder.conditions.values() if each.message != TRACED]
        steps = self._steps()
        unmet = sum((self._samples.of(slack_of(each)) < 0 for each in own), np.zeros(len(samples)))
        if assumed.cause == Cause.SHAPE:  # the module runs the same operations there
            samples = samples & (unmet == 0)
        order = np.lexsort((np.abs(steps).sum(0), (steps < 0).any(0), unmet))
        return map(self._samples.at, order[samples[order]][:_TRIES])

    def _sized(self, dims: Dims) -> list[list[int]]:
        return [[max(evaluate(size, dims), 0) for size in shape] for shape in self._shapes]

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
