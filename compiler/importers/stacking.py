"""Computes a tensor of a loop's body for all steps at once, stacked along a new first axis.

That is possible for whatever reads no state, such as the frame that a step picks by its number.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.moves import along, cast, cut, flatten, movedim, reshape
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Atom, Size, Symbolic, nonnegative, substitute, symbol, symbols, terms
from cgraph.compiler.ir.trees import leaves, replace_leaves, symbols_in, with_item
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.pointwise import FORMULAS

RESHAPES = ("reshape", "squeeze", "unsqueeze")


class Stacker:
    """Stacks the tensors of one loop's body.

    index: the symbol for the number of the step.
    count: how many steps there are.
    stepwise: the tensors that change from step to step.
    backward: whether a stack has the last step first.
    stacks: those that have been stacked, with their stacks.
    """

    def __init__(self, builder: ProgramBuilder, index: str, count: Size, stepwise: set[Tensor], backward: bool) -> None:
        self._builder, self._index, self._count, self._stepwise = builder, index, count, stepwise
        self._order = {index: count - 1 - symbol(index)} if backward else {}
        self.stacks: dict[Tensor, Tensor] = {}

    def stack(self, tensor: Tensor) -> Tensor:
        """The tensor at every step, as `[count, ...]`."""
        if tensor not in self._stepwise:
            return tensor.pipe("expand", (self._count, *tensor.shape))
        waiting = [tensor]
        while waiting:
            if (each := waiting.pop()) in self.stacks:
                continue
            statement = each.statement
            assert statement, "a state is stacked by its cell"
            if missing := [t for t in statement.operands if t in self._stepwise and t not in self.stacks]:
                waiting += [each, *missing]
                continue
            for old, new in zip(statement.results, self._stacked(statement), strict=True):
                self.stacks[old] = reshape(new, (self._count, *old.shape))
        return self.stacks[tensor]

    def aligned(self, tensor: Tensor, rank: int, others: Sequence[Tensor] = ()) -> Tensor:
        """The stack of a tensor that is to broadcast to `rank` axes at each step, against some `others`."""
        stack = self.stack(tensor)
        for other in (each for each in others if each.rank and not tensor.rank):
            if other.dtype.facts.kind == tensor.dtype.facts.kind:  # as a scalar, it would not have widened the other
                stack = cast(stack, other.dtype)
        return reshape(stack, (self._count, *[1] * (rank - tensor.rank), *tensor.shape))

    def _stacked(self, statement: Statement) -> Sequence[Tensor]:
        """A statement's results at every step, in any shape that has their elements in order."""
        name, given, result = statement.operation, named(statement), statement.results[0]
        expect(name in OPERATIONS, "its body has a cell")
        if self._index in symbols_in((*given.values(),)):
            return [self._by_position(statement)]
        first, rank = statement.arguments[0], result.rank

        def changed(**changes: Any) -> list[Tensor]:
            return self._builder.results(with_arguments(statement, **changes))

        if name in FORMULAS or name == "cast" or (name == "matmul" and min(t.rank for t in statement.operands) > 1):
            tensors = {key: each for key, each in given.items() if isinstance(each, Tensor) and each in self._stepwise}
            return changed(**{key: self.aligned(each, rank, statement.operands) for key, each in tensors.items()})
        if name in ("cat", "stack"):
            return changed(tensors=tuple(map(self.stack, first)), dim=_shifted(given["dim"]))
        if name == "take_along_dim":
            return changed(input=self.stack(first), indices=self.stack(given["indices"]), dim=_shifted(given["dim"]))
        if name == "index_select" and first not in self._stepwise:
            return [movedim(changed(index=self.stack(given["index"]))[0], given["dim"] % first.rank, 0)]
        if [each for each in statement.operands if each in self._stepwise] == [first]:
            return self._of_one(statement, first, given)
        raise refusal(f"`{name}` is given several tensors that change from step to step")

    def _of_one(self, statement: Statement, input: Tensor, given: dict[str, Any]) -> Sequence[Tensor]:
        """Stacks a statement of which only the first argument changes from step to step."""
        name, result, stack = statement.operation, statement.results[0], self.stack(input)

        def changed(x: Tensor, **changes: Any) -> list[Tensor]:
            return self._builder.results(with_arguments(statement, **{next(iter(given)): x}, **changes))

        if name in RESHAPES:
            return [stack]
        if name == "expand":
            return changed(self.aligned(input, result.rank), size=(self._count, *result.shape))
        if name == "permute":
            return changed(stack, dims=(0, *_shifted(given["dims"])))
        if name == "batch_norm":  # in training, each step would have statistics of its own
            return [changed(flatten(stack, 0, 1))[0].pipe("inference_only", "it applies a batch norm at each step")]
        if axes := {key: _shifted(given[key]) for key in ("dim", "dims") if given.get(key) is not None}:
            return changed(stack, **axes)
        if name in ("linear", "layer_norm", "pad", "dropout", "detach", "inference_only") or (
            name == "matmul" and given["other"].rank <= 2
        ):
            return changed(stack)
        op = result.value.node.op
        by_rows = input.rank and op.operands[:1] == (input.value,) and op.mapped_axis(0, 0) == 0
        expect(by_rows and not any(leaves(op, Symbolic)), f"`{name}` cannot be applied to all steps at once")
        return changed(flatten(stack, 0, 1))

    def _by_position(self, statement: Statement) -> Tensor:
        """Stacks a statement that has the number of the step in its arguments."""
        name, given, result = statement.operation, named(statement), statement.results[0]
        if name == "full":
            values = along(
                cast(self._values(substitute(given["fill_value"], self._order)), result.dtype), 0, result.rank + 1
            )
            return values.pipe("expand", (self._count, *result.shape))
        input = statement.arguments[0]
        is_read = name in ("select", "slice") and input not in self._stepwise
        expect(is_read, f"`{name}` depends on the number of the step")
        axis = given["dim"] % input.rank
        start, width = (given["index"], 1) if name == "select" else (given["start"] or 0, result.shape[axis])
        start += input.shape[axis] if nonnegative(-start - 1) else 0
        start = substitute(start, self._order)
        first, step = substitute(start, {self._index: 0}), given.get("step", 1)
        stride = substitute(start, {self._index: 1}) - first
        is_linear = isinstance(stride, int) and slope(start, self._index) == stride
        if is_linear and isinstance(stride, int) and stride and (width == 1 or (stride, step) == (width, 1)):
            if stride < 0:
                input, first, stride = input.pipe("flip", axis), input.shape[axis] - 1 - first, -stride
            frames = cut(input, axis, first, first + stride * self._count, stride if width == 1 else 1)
            frames = reshape(frames, (*input.shape[:axis], self._count, *with_item(input.shape, axis, width)[axis:]))
        else:
            places = along(self._values(start), 0, 2) + self._builder.call("arange", width) * step
            frames = input.pipe("index_select", axis, places, negative=False)
        return movedim(frames, axis, 0)

    def _values(self, size: Size) -> Tensor:
        """The value of a size at every step."""
        if self._index not in symbols(size):
            return self._builder.full((self._count,), size, self._builder.sizes(0).dtype)

        def of_atom(atom: Atom) -> Tensor | Size:
            if atom.text == self._index:
                return self._builder.call("arange", self._count)
            if self._index not in symbols_in(atom.operands):
                return Symbolic((((atom,), 1),))
            combine = functools.partial(self._builder.call, "floor_divide" if atom.kind == "//" else atom.kind)
            return functools.reduce(combine, map(self._values, atom.operands))

        parts: list[Tensor | Size] = []
        for monomial, k in terms(size):
            factors = [*map(of_atom, monomial), *[k] * (k != 1 or not monomial)]
            parts.append(functools.reduce(functools.partial(self._builder.call, "mul"), factors))
        total: Any = functools.reduce(functools.partial(self._builder.call, "add"), parts)
        assert isinstance(total, Tensor)
        return total


def reads_backward(body: Sequence[Statement], index: str) -> bool:
    """Whether the statements of a step read frames by its number, and always earlier ones than the step before."""
    cuts = (named(each) for each in body if each.operation in ("select", "slice"))
    slopes = [own for given in cuts if (own := slope(given.get("index", given.get("start")) or 0, index)) != 0]
    return bool(slopes) and all(isinstance(each, int) and each < 0 for each in slopes)


def slope(size: Size, name: str) -> Size | None:
    """How much a size grows as a symbol does by 1, if that is the same everywhere."""
    mentions = [(m, k) for m, k in terms(size) if any(name in {a.text, *symbols_in(a.operands)} for a in m)]
    if any([a.text for a in m if name in {a.text, *symbols_in(a.operands)}] != [name] for m, _ in mentions):
        return None
    return substitute(size, {name: 1}) - substitute(size, {name: 0})


def named(statement: Statement) -> dict[str, Any]:
    """The arguments of a call of an operation by their names, in order, with the defaults and without the weights."""
    operation = OPERATIONS[statement.operation]
    defaults = {name: each.default for name, each in operation.signature.parameters.items()}
    return defaults | dict(zip(operation.positional_parameters, statement.arguments)) | statement.keywords


def with_arguments(statement: Statement, **changes: Any) -> Statement:
    """A new call of the same operation, with some of its arguments changed."""
    names = OPERATIONS[statement.operation].positional_parameters
    arguments = tuple(changes.pop(name, each) for name, each in zip(names, statement.arguments))
    return replace(statement, arguments=arguments, keywords=statement.keywords | changes, results=[])


def _shifted(axes: Any) -> Any:
    """Axes as they are numbered once there is a new first one."""
    return replace_leaves(axes, int, lambda axis: axis + 1 if axis >= 0 else axis)
