"""Merges the programs of several paths through a module into one that serves them all.

Statements that the paths share are written once. Where only a size differs, it becomes one that is right on each path,
and a pad, a slice or a resizing that some paths lack is taken to be one that changes nothing. Whatever else differs is
chosen with `where`, which streams and takes lengths, or with `cond` if one side cannot run at the other's sizes.

Samples suggest the sizes and the tests. A call is refused wherever those cannot be proved right and are not, and
wherever it is on none of the paths.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cgraph.compiler.importers.branches import choose
from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.from_torch.regions import Region
from cgraph.compiler.importers.from_torch.samples import Samples
from cgraph.compiler.importers.from_torch.sizes import TRACED, Assumed
from cgraph.compiler.importers.moves import reshape
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.sizes import Size, Symbolic, atoms, ceil_div, maximum, minimum, nonnegative, symbols
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Mistake

_RESHAPES = ("reshape", "squeeze", "unsqueeze")
_UNLIKE = "the two give tensors of different ranks or types"
_SIZED = ("reshape", "pad", "slice", "interpolate", "expand", "full", "arange", "split")  # their integers may be sizes


@dataclass(frozen=True)
class Path:
    """One way through the module, as a program.

    places: which leaves of the module's result are its outputs.
    assumed: the conditions on sizes under which the module goes this way, in order.
    measured: the dimensions in those that a call measures from its lengths.
    """

    builder: ProgramBuilder
    outputs: Mapping[str, Tensor]
    places: Sequence[int]
    assumed: Sequence[Assumed]
    measured: frozenset[str] = frozenset()

    @property
    def slacks(self) -> list[Size]:
        """Sizes that are all at least 0 just in the calls that the program accepts."""
        bounds = (side for each in self._conditions for side in (each.slack, -each.slack)[: 1 + each.exact])
        return [*(each.slack for each in self.assumed), *bounds]

    @property
    def _conditions(self) -> Iterator[Condition]:
        """Those on the inputs' shapes and the `measured` dimensions alone."""
        given = {name for each in self.builder.inputs.values() for size in each.shape for name in symbols(size)}
        return (each for each in self.builder.conditions.values() if symbols(each.slack) <= given | self.measured)


_Group = tuple[tuple[int, Tensor], ...]
"""Tensors that are to become one, each with the number of its path."""


def merged(paths: Sequence[Path], samples: Samples) -> Path:
    """One program for all the paths. Raises a `Mistake` if there is none that is right at all the `samples`."""
    try:
        return _Merger(paths, samples, is_lazy=False).run()
    except Mistake:
        return _Merger(paths, samples, is_lazy=True).run()


class _Merger:
    """Walks the paths' programs side by side, back from their outputs. One that `is_lazy` chooses with `cond`."""

    def __init__(self, paths: Sequence[Path], samples: Samples, is_lazy: bool) -> None:
        self._paths, self._samples, self._is_lazy = paths, samples, is_lazy
        self._accepted = [samples.holding(path.slacks) for path in paths]
        self._claims: dict[tuple[int, Size], None] = {}  # sizes that are not negative on a path, going by the samples
        self._builder = ProgramBuilder()
        self._builder.names, self._builder.cells = paths[0].builder.names, paths[0].builder.cells
        for name, tensor in paths[0].builder.inputs.items():
            self._builder.input(name, tensor.value.type)
        self._done: dict[_Group, Tensor] = {}
        self._calls: dict[object, list[Tensor]] = {}  # of cells
        self._stored: dict[str, list[Tensor]] = {}  # parameters and constants, by their labels
        self._extents = {size: None for each in self._builder.inputs.values() for size in each.shape}

    def run(self) -> Path:
        first = self._paths[0]
        results = {(*path.outputs, *path.places) for path in self._paths}
        expect(len(results) == 1, "the two give different results")
        measuring = ([s.results[0] for s in p.builder.statements if "size_name" in s.keywords] for p in self._paths)
        for tensors in zip(*measuring, strict=True):
            self._tensor((*enumerate(tensors),))
        outputs = {
            name: self._tensor((*enumerate(path.builder.computed(path.outputs[name]) for path in self._paths),))
            for name in first.outputs
        }
        result = Path(self._builder, outputs, first.places, [], first.measured)
        accepted = np.any(self._accepted, 0)
        expect(self._samples.holding(result.slacks)[accepted].all(), "no one program serves both")
        self._restrict(result, accepted)
        return result

    def _restrict(self, result: Path, accepted: Array) -> None:
        """Has the program refuse the calls that no path accepts, and those in which a claim fails."""
        enforced = self._samples.holding(result.slacks)
        for each in (condition for path in self._paths for condition in path.builder.conditions.values()):
            holds = self._samples.holding([slack_of(each)])
            is_measured = not symbols(each.slack) <= self._samples.values.keys()
            if is_measured or (holds[accepted].all() and (each.message == TRACED or not holds[enforced].all())):
                self._builder.require(each.slack, 0, 0 if each.exact else None, each.message)
        checked = Region().where(*result.slacks)
        regions = [checked.where(*path.slacks) for path in self._paths]
        wrong = (regions[k].where(-1 - slack) for k, slack in self._claims if not regions[k].implies(slack))
        for region in (*checked.outside([path.slacks for path in self._paths]), *wrong):
            self._builder.require(region.escape(checked), 0, reason=TRACED)

    def _tensor(self, wanted: _Group) -> Tensor:
        """The merged tensor. It keeps its own stack, since a program may be deeper than Python's."""
        waiting = [wanted]
        while waiting:
            if (group := waiting[-1]) in self._done:
                waiting.pop()
                continue
            statements = _aligned([tensor for _, tensor in group])
            numbers = [number for number, _ in group]
            parts = [(*zip(numbers, each),) for each in zip(*(s.operands for s in statements))]
            if missing := [part for part in parts if part not in self._done]:
                waiting += reversed(missing)
                continue
            self._done[group] = result = self._made(group, statements)
            self._extents |= dict.fromkeys(result.shape)
            for number, tensor in group:
                same = (self._fits(a, {number: b}) for a, b in zip(result.shape, tensor.shape, strict=True))
                expect(result.dtype == tensor.dtype and all(same), _UNLIKE)
        return self._done[wanted]

    def _made(self, group: _Group, statements: Sequence[Statement]) -> Tensor:
        """The merged tensor of a group. If it has aligned `statements`, their operands are done."""
        numbers, first = [number for number, _ in group], group[0][1]
        if statements:
            operation = statements[0].operation
            fields = zip(*((each.arguments, each.keywords, each.weights) for each in statements))
            arguments, keywords, weights = (self._argument(numbers, each) for each in fields)
            if operation in self._builder.cells.texts:
                call = Statement(operation, arguments, keywords, weights, statements[0].title)
                return self._scanned(call, numbers, statements)[_position(first)]
            if operation == "reshape":
                return reshape(*arguments)
            if operation == "slice" and keywords.get("start") == 0:
                del keywords["start"]
            while operation == "pad" and len(arguments[1]) > 2 and arguments[1][-2:] == (0, 0):
                arguments = arguments[0], arguments[1][:-2]
            results = self._builder.results(Statement(operation, arguments, keywords, weights, statements[0].title))
            return results[_position(first) if len(results) > 1 else 0]
        if len({_identity(tensor) for _, tensor in group}) == 1:
            return self._leaf(first)
        expect(len({(each.rank, each.dtype) for _, each in group}) == 1, _UNLIKE)
        parting = self._parting(numbers)
        then, otherwise = (tuple(pair for pair in group if pair[0] in side) for side in parting.sides)
        if self._is_lazy:
            test = self._builder.computed(self._builder.sizes(parting.slack)).pipe("ge", 0)
            return choose(test, lambda: [self._tensor(then)], lambda: [self._tensor(otherwise)])[0]
        # As an index, unlike as an element, a size that settles does not make a stream wait for its end.
        test = self._builder.call("arange", 2).pipe("select", 0, parting.flag).pipe("eq", 1)
        return test.pipe("where", self._tensor(then), self._tensor(otherwise))

    def _scanned(self, call: Statement, numbers: Sequence[int], statements: Sequence[Statement]) -> list[Tensor]:
        """The results of the one call of a cell that stands for these paths' `statements`."""
        if call.identity not in self._calls:
            shapes = self._argument(numbers, [tuple(each.shape for each in own.results) for own in statements])
            types = [replace(each.value.type, shape=shape) for each, shape in zip(statements[0].results, shapes)]
            cells = self._builder.cells
            results = self._builder.scan(call, cells.texts[call.operation], types, cells.callees[call.operation])
            self._calls[call.identity] = results
        return self._calls[call.identity]

    def _leaf(self, tensor: Tensor) -> Tensor:
        """An input, a parameter or a constant, in the merged program."""
        if tensor.known is None and tensor.parameter is None:
            return self._builder.inputs[_input_name(tensor)]
        alike = self._stored.setdefault(tensor.label, [])
        if (found := next((each for each in alike if _identity(each) == _identity(tensor)), None)) is None:
            if tensor.parameter is not None:
                found = self._builder.parameter(tensor.label, tensor.parameter, tensor.dtype)
            else:
                assert tensor.known is not None
                found = self._builder.constant(tensor.known, tensor.dtype, tensor.label)
            alike.append(found)
        return found

    def _argument(self, numbers: Sequence[int], given: Sequence[Any]) -> Any:
        """One argument, from what each of these paths gives for it."""
        first = given[0]
        if isinstance(first, Tensor):
            return self._done[(*zip(numbers, given),)]
        if isinstance(first, tuple):
            return tuple(self._argument(numbers, each) for each in zip(*given))
        if isinstance(first, Mapping):
            return {key: self._argument(numbers, [each[key] for each in given]) for key in first}
        return self._size(dict(zip(numbers, given))) if _is_size(first) else first

    def _size(self, sizes: Mapping[int, Size]) -> Size:
        """A size that equals each path's on that path: a plain one if there is one, and else a choice between them."""
        own = [*dict.fromkeys(sizes.values())]
        if len(own) == 1:
            return own[0]
        tested = (each.slack for number in sizes for each in self._paths[number].assumed)
        divisors = {atom.operands[1]: None for size in (*own, *tested) for atom in atoms(size) if atom.kind == "//"}
        guesses = itertools.chain(
            own,
            self._extents,
            (ceil_div(size, divisor) * divisor - size for size in reversed(self._extents) for divisor in divisors),
            (size // divisor for size in reversed(self._extents) for divisor in divisors),
            (size % divisor for size in own for divisor in divisors),
            (extreme(*pair) for pair in itertools.combinations(own[:4], 2) for extreme in (maximum, minimum)),
            (a - b for a, b in itertools.permutations(reversed(self._extents), 2)),
        )
        for guess in guesses:
            if self._fits(guess, sizes):
                return guess
        parting = self._parting([*sizes])
        holding, failing = (self._size({number: sizes[number] for number in side}) for side in parting.sides)
        return failing + parting.flag * (holding - failing)

    def _fits(self, guess: Size, sizes: Mapping[int, Size]) -> bool:
        """Whether a size equals each path's at the samples on that path. If so, it is claimed to everywhere on it."""
        gaps = {number: guess - size for number, size in sizes.items() if size != guess}
        if any(self._samples.of(gap)[self._accepted[number]].any() for number, gap in gaps.items()):
            return False
        self._claims |= {(number, side): None for number, gap in gaps.items() for side in (gap, -gap)}
        return True

    def _parting(self, numbers: Sequence[int]) -> "_Parting":
        """The first test that sends some of these paths one way and the rest the other."""
        for slack in (each.slack for number in numbers for each in self._paths[number].assumed):
            holds = self._samples.of(slack) >= 0
            holding = [number for number in numbers if holds[self._accepted[number]].all()]
            failing = [number for number in numbers if not holds[self._accepted[number]].any()]
            if holding and failing and sorted(holding + failing) == sorted(numbers):
                self._claims |= {(number, slack if number in holding else -1 - slack): None for number in numbers}
                return _Parting(slack, (holding, failing))
        raise refusal("no test of sizes tells the two apart")


@dataclass(frozen=True)
class _Parting:
    """A test, as a size that is negative where it fails, with the paths on which it holds and those where it fails."""

    slack: Size
    sides: tuple[list[int], list[int]]

    @property
    def flag(self) -> Size:
        """1 where it holds, and else 0. Unlike the slack, this settles in a stream that has passed a lower bound."""
        return minimum(maximum(self.slack + 1, 0), 1)


def _aligned(tensors: Sequence[Tensor]) -> list[Statement]:
    """A statement for each tensor, such that they differ in their operands and sizes alone. It is empty if none do."""
    statements = [tensor.statement and _spelt_in_full(tensor.statement) for tensor in tensors]
    forms = [statement and (_form(statement), _position(tensor)) for statement, tensor in zip(statements, tensors)]
    if all(forms) and len(set(forms)) == 1:
        return [each for each in statements if each]
    for model, form in zip(statements, forms):
        if model and all(idle := [_idle(model, tensor) for tensor in tensors]):
            chosen = (own if own_form == form else other for own, own_form, other in zip(statements, forms, idle))
            found = [each for each in chosen if each]
            if len(set(map(_form, found))) == 1:
                return found
    return []


def _spelt_in_full(statement: Statement) -> Statement:
    """A statement that moves elements, with each of its sizes given, and counted from the start."""
    if not statement.arguments:
        return statement
    x, result = statement.arguments[0], statement.results[0]
    if statement.operation in _RESHAPES:
        return Statement("reshape", (x, result.shape), {})
    if statement.operation == "cat" and (padding := _as_pad(statement)):
        return padding
    if statement.operation == "pad":
        amounts = statement.arguments[1]
        return replace(statement, arguments=(x, (*amounts, *[0] * (2 * x.rank - len(amounts)))))
    if statement.operation == "interpolate" and "size" in statement.keywords:
        return replace(statement, keywords=statement.keywords | {"size": result.shape[2:]})
    if statement.operation == "slice" and "step" not in statement.keywords:
        dim, start = statement.keywords.get("dim", 0), statement.keywords.get("start", 0)
        start = x.shape[dim] - result.shape[dim] if "stop" not in statement.keywords else start
        if start == 0 or not nonnegative(-start):
            return Statement("slice", (x,), {"dim": dim, "start": start, "stop": start + result.shape[dim]})
    return statement


def _as_pad(cat: Statement) -> Statement | None:
    """A `cat` as a `pad`, if all that it joins to one tensor is zeros."""
    parts, axis = cat.arguments[0], cat.keywords.get("dim", 0) % cat.results[0].rank
    real = [place for place, part in enumerate(parts) if part.fill != 0]
    if len(real) != 1 or (x := parts[real[0]]).dtype != cat.results[0].dtype:
        return None
    before, after = (sum(part.shape[axis] for part in side) for side in (parts[: real[0]], parts[real[0] + 1 :]))
    return Statement("pad", (x, (*(0, 0) * (x.rank - 1 - axis), before, after, *(0, 0) * axis)), {})


def _idle(model: Statement, x: Tensor) -> Statement | None:
    """A statement like `model` that gives `x` as it is, if there is one."""
    source = next(iter(model.arguments), None)
    if not isinstance(source, Tensor) or source.rank != x.rank:
        return None
    if model.operation == "reshape":
        return Statement("reshape", (x, x.shape), {})
    if model.operation == "pad":
        return Statement("pad", (x, (0,) * 2 * x.rank), model.keywords)
    if model.operation == "interpolate" and "size" in model.keywords:
        return Statement("interpolate", (x,), model.keywords | {"size": x.shape[2:]})
    if model.operation == "slice" and model.keywords.keys() == {"dim", "start", "stop"}:
        return Statement("slice", (x,), model.keywords | {"start": 0, "stop": x.shape[model.keywords["dim"]]})
    return None


def _form(statement: Statement) -> object:
    """All of a statement that two must share in order to merge: everything but their operands and their sizes."""

    def form(part: Any, name: str = "") -> object:
        if isinstance(part, Tensor):
            return part.dtype, part.rank, part.parameter is not None and part.label
        if isinstance(part, tuple):
            return tuple(form(each, name) for each in part)
        if isinstance(part, Mapping):
            return tuple((key, form(each, key)) for key, each in part.items())
        is_free = _is_size(part) and statement.operation in _SIZED and name not in ("dim", "step")
        return Symbolic if is_free or isinstance(part, Symbolic) else repr(part)

    return statement.operation, form((statement.arguments, statement.keywords, statement.weights))


def _identity(tensor: Tensor) -> object:
    """What tells a tensor that no statement gives from any other, in any path."""
    if tensor.statement:
        return tensor
    if tensor.known is None:
        return (tensor.label,) if tensor.parameter is not None else _input_name(tensor)
    return tensor.value.type, tensor.known.tobytes() if tensor.numbers is not None else repr(tensor.known.tolist())


def _input_name(tensor: Tensor) -> str:
    return next(name for name, each in tensor.builder.inputs.items() if each is tensor)


def _position(tensor: Tensor) -> int:
    """Which of its statement's results a tensor is."""
    return tensor.statement.results.index(tensor) if tensor.statement else 0


def _is_size(value: object) -> bool:
    return isinstance(value, Size) and not isinstance(value, bool)


def slack_of(condition: Condition) -> Size:
    """A size that is negative just where the condition fails."""
    return minimum(condition.slack, -condition.slack) if condition.exact else condition.slack
