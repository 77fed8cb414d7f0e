"""ONNX's `Loop` and `Scan`: as a cell if the body can be one, and otherwise unrolled.

The body is converted once, with a symbol for the number of the step. So counters fold into sizes, as shapes do, and
the loop's condition into the number of steps.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.branches import choose, margins_of
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.converters.sequences import Run
from cgraph.compiler.importers.from_onnx.graphs import reads
from cgraph.compiler.importers.from_onnx.node import CONVERTERS, OnnxNode, Unconverted, converts
from cgraph.compiler.importers.from_onnx.tensors import attribute_value
from cgraph.compiler.importers.maths import size_of
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.importers.stacking import slope
from cgraph.compiler.importers.stepping import Carried, Step, run_steps
from cgraph.compiler.ir.sizes import Size, ceil_div, maximum, minimum, nonnegative, resolve, substitute, symbol
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Mistake

MAX_UNROLLED = 256
_HELP = f"use LSTM, GRU or RNN, or export it with a fixed number of steps, up to {MAX_UNROLLED}"
_COLLECTORS = ("SequenceInsert", "Concat", "ScatterND")


@dataclass(frozen=True)
class _Body:
    """The graph of one step.

    given: the values of its other inputs, by name, at a step's number.
    before, after: the names of the carried values as a step begins, and as it ends.
    collected: the names of the tensors that are stacked over the steps.
    going_on: the name of the boolean that says whether there is another step, if there is one.
    """

    node: OnnxNode
    graph: Any
    given: Callable[[Size], Mapping[str, Tensor]]
    before: Sequence[str]
    after: Sequence[str]
    collected: Sequence[str]
    going_on: str | None = None

    def run(self, index: Size, values: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        """Converts as much of one step as these `outputs` need."""
        inputs = {**self.given(index), **dict(zip(self.before, values, strict=True))}
        return self.node.walker.subgraph(self.graph, inputs, outputs)


@converts("Loop")
def loop(node: OnnxNode, most: Tensor | None, condition: Tensor | None, *initial: Any, body: Any) -> list[Any]:
    """A loop that stops after `most` steps, or once its condition is false. Either may be missing."""
    builder, count = node.builder, len(initial)
    inputs, outputs = ([each.name for each in side] for side in (body.input, body.output))
    expect(len(inputs) == count + 2 <= len(outputs) + 1, "its body does not take and give what it carries")
    true = builder.constant(np.array(True), DType.BOOL)
    help = "make it follow from the shape of the sequence, and mask the steps that a row lacks"
    expect(not most or most.known is not None, "its number of steps depends on the values of the inputs", help)
    limit = size_of(most, "the number of steps") if most else None
    limit = None if isinstance(limit, int) and limit >= moves.ENDLESS else limit

    def given(index: Size) -> dict[str, Tensor]:
        return {inputs[0]: builder.sizes(index), inputs[1]: true}

    step = _Body(node, body, given, inputs[2:], outputs[1 : count + 1], outputs[count + 1 :], outputs[0])
    return _repeated(step, initial, limit, condition or true)


@converts("Scan")
def scan(
    node: OnnxNode,
    *tensors: Tensor,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """A loop over the slices of its last inputs, each along an axis of its own, and forwards or backwards."""
    expect(node.opset >= 9, "before opset 9, it has a batch axis", "convert the model with `onnx.version_converter`")
    inputs, outputs = ([each.name for each in side] for side in (body.input, body.output))
    count = len(tensors) - num_scan_inputs
    expect(0 <= count < len(inputs) == len(tensors) and count <= len(outputs), "its body does not fit its inputs")
    expect({*scan_input_directions, *scan_output_directions} <= {0, 1}, "its directions must be 0 or 1")
    sequences = []
    options = (each or [0] * num_scan_inputs for each in (scan_input_axes, scan_input_directions))
    for tensor, axis, backward in zip(tensors[count:], *options, strict=True):
        sequence = moves.movedim(tensor, moves.axis_of(axis, tensor.rank), 0)
        sequences.append(sequence.pipe("flip", 0) if backward else sequence)
        node.builder.require(sequence.shape[0], steps := sequences[0].shape[0], steps)

    def given(index: Size) -> dict[str, Tensor]:
        return {name: each.pipe("select", 0, index) for name, each in zip(inputs[count:], sequences)}

    step = _Body(node, body, given, inputs[:count], outputs[:count], outputs[count:])
    results = _repeated(step, tensors[:count], steps, node.builder.constant(np.array(True), DType.BOOL))
    options = (each or [0] * len(step.collected) for each in (scan_output_axes, scan_output_directions))
    for k, (stack, axis, backward) in enumerate(zip(results[count:], *options, strict=True), count):
        results[k] = moves.movedim(stack.pipe("flip", 0) if backward else stack, 0, moves.axis_of(axis, stack.rank))
    return results


def _repeated(body: _Body, initial: Sequence[Any], limit: Size | None, condition: Tensor) -> list[Any]:
    """The last value of each carried tensor, and then the stack of each collected one."""
    builder = body.node.builder
    try:
        with builder.tentatively() as conditions:
            results = _Rolled(body, initial).run(limit, condition)
    except (Mistake, Unconverted) as failure:
        reason = failure
    else:
        builder.require_all(conditions)
        return results
    if (unrolled := _unrolled(body, initial, limit, condition)) is not None:
        return unrolled
    if isinstance(reason, Unconverted):
        raise reason
    raise refusal(f"it cannot be unrolled, nor be a cell: {reason.message}", _HELP)


def _unrolled(body: _Body, values: Sequence[Any], limit: Size | None, condition: Tensor) -> list[Any] | None:
    """Converts each step in turn. It gives `None` unless the steps turn out to be few, whatever the call."""
    builder, count = body.node.builder, len(values)
    if not isinstance(limit, int | None):
        return None
    bounded = limit is not None and limit <= MAX_UNROLLED
    going_on = [body.going_on] if body.going_on else []
    rows: list[Sequence[Tensor]] = []

    def step() -> list[Any]:
        results = body.run(len(rows), values, [*body.after, *body.collected, *going_on])
        return results if going_on else [*results, condition]

    def stopped() -> list[Any]:
        return [*values, builder.constant(np.array(False), DType.BOOL)]

    while (limit is None or len(rows) < limit) and condition.fill is not False:
        if len(rows) == MAX_UNROLLED:
            return None
        if condition.fill is True:
            *results, condition = step()
        elif bounded and not body.collected and all(isinstance(each, Tensor) for each in values):
            *results, condition = choose(condition, step, stopped)
        else:
            return None
        values, condition = results[:count], condition.pipe("reshape", ())
        rows.append(results[count:])
    if rows or not body.collected:
        return [*values, *(builder.call("stack", column) for column in zip(*rows))]
    with builder.tentatively():
        models = body.run(0, values, body.collected)
    return [*values, *(builder.full((0, *each.shape), 0, each.dtype) for each in models)]


class _Rolled:
    """Converts a loop without unrolling it. Each carried value is one of four kinds.

    It is unchanged, as weights are; or a counter, which grows by the same amount at each step; or a collection, to
    which each step adds without reading it; or else a state.
    """

    def __init__(self, body: _Body, initial: Sequence[Any]) -> None:
        self._body, self._initial, self._builder = body, initial, body.node.builder
        self._index = self._builder.names.fresh("step_index")
        makers = {name: each for each in body.graph.node for name in each.output}
        sources = [_source(name, makers) for name in body.after]
        changing = [k for k, name in enumerate(body.before) if sources[k] != name]
        readers = Counter(name for each in body.graph.node for name in reads(each))
        readers.update(each.name for each in body.graph.output)
        self._collectors = {
            k: maker
            for k in changing
            if (maker := makers.get(sources[k])) and _collects(maker, body.before[k], body.after[k], makers, readers)
        }
        changing = [k for k in changing if k not in self._collectors]
        expect(all(isinstance(initial[k], Tensor) for k in changing), "it reads a sequence that it changes")
        self._strides = self._counters([k for k in changing if _number(initial[k]) is not None])
        self._states = [k for k in changing if k not in self._strides]

    def run(self, limit: Size | None, condition: Tensor) -> list[Any]:
        """Adds the loop, and gives its results."""
        body, builder, index = self._body, self._builder, symbol(self._index)
        buffers = [k for k, maker in self._collectors.items() if maker.op_type == "ScatterND"]
        values = self._at(index)
        start = len(builder.statements)
        for k in (*self._states, *buffers):
            values[k] = builder.variable(self._initial[k].value.type)
        count = self._count(values, limit, condition)
        added = {k: [name for name in each.input if name != body.before[k]] for k, each in self._collectors.items()}
        stacked = [*body.collected, *(name for names in added.values() for name in names)]
        names = [*(body.after[k] for k in (*self._states, *self._strides)), *stacked]
        with builder.stepping(self._index, count) as conditions:
            results = dict(zip(names, body.run(index, values, names)))
        expect(all(isinstance(each, Tensor) for each in results.values()), "its body gives a sequence")
        for k in self._strides:
            grows_evenly = _number(results[body.after[k]]) == _number(self._at(index + 1)[k])
            expect(grows_evenly, "it carries an integer that does not grow by the same amount at each step")
        carried = [Carried(self._initial[k], values[k], results[body.after[k]]) for k in self._states]
        outputs, unread = [results[name] for name in stacked], [values[k] for k in buffers]
        step = Step(builder, start, self._index, count, conditions, carried, outputs, unread)
        lasts, stacks = run_steps(step, body.node.title)
        finals, stack_of = dict(enumerate(self._at(count))), dict(zip(stacked, stacks))
        finals |= zip(self._states, lasts)
        for k, own in added.items():
            finals[k] = self._collection(k, [results[name] for name in own], [stack_of[name] for name in own])
        return [*finals.values(), *stacks[: len(body.collected)]]

    def _counters(self, candidates: Sequence[int]) -> dict[int, Size]:
        """How much the first step adds to each of these carried numbers, where that is known."""
        with self._builder.tentatively():
            results = self._body.run(0, self._initial, [self._body.after[k] for k in candidates])
        pairs = ((k, _number(self._initial[k]), _number(each)) for k, each in zip(candidates, results))
        return {k: second - first for k, first, second in pairs if first is not None and second is not None}

    def _at(self, index: Size) -> list[Any]:
        """The carried values, with the counters as they are after `index` steps."""
        values = [*self._initial]
        for k, stride in self._strides.items():
            number = np.full(values[k].shape, values[k].fill + stride * index, object)
            values[k] = self._builder.constant(number, values[k].dtype)
        return values

    def _count(self, values: Sequence[Any], limit: Size | None, condition: Tensor) -> Size:
        """The number of steps. The condition may only compare counters with sizes."""
        builder, index = self._builder, self._index
        with builder.tentatively():
            going_on = self._body.run(symbol(index), values, [self._body.going_on]) if self._body.going_on else []
        first, later = margins_of(condition), margins_of(going_on[0]) if going_on else []
        if first is None or later is None:
            raise refusal("when it stops depends on the values of the inputs")
        bounds, assumed = [] if limit is None else [limit], []
        for margin in later:
            fall, rest = slope(-margin, index), substitute(margin, {index: 0})
            if not isinstance(fall, int):
                raise refusal("its condition does not compare a counter with a size")
            if fall <= 0:
                assumed.append(rest)
                continue
            bound = ceil_div(rest, fall) + 1  # the step after which it fails still runs
            bounds.append(bound if any(nonnegative(bound - minimum(each, 1)) for each in first) else maximum(bound, 1))
        expect(bounds, "it never stops")
        count = maximum(minimum(*bounds), 0)
        for margin in first:
            count = count if nonnegative(maximum(margin, 0) - minimum(count, 1)) else count * _unit(margin)
        for margin in (each for each in assumed if each not in first):
            count = count if builder.is_nonnegative(margin - 1) else minimum(count, 1 + count * _unit(margin))
        return resolve(count, builder.is_nonnegative)

    def _collection(self, k: int, parts: Sequence[Tensor], stacks: Sequence[Tensor]) -> Any:
        """The last value of a collection, from what a step adds to it, and the `stacks` of that."""
        maker, initial = self._collectors[k], self._initial[k]
        attributes = {each.name: attribute_value(each) for each in maker.attribute}
        if maker.op_type == "ScatterND":
            return CONVERTERS["ScatterND"](replace(self._body.node, kind="ScatterND"), initial, *stacks, **attributes)
        if maker.op_type == "SequenceInsert":
            expect(len(parts) == 1 or parts[1].fill == 0, "it inserts into the middle of a sequence")
            return (*initial, Run(stacks[0])) if len(parts) == 1 else (Run(stacks[0].pipe("flip", 0)), *initial)
        axis, appends = moves.axis_of(attributes["axis"], parts[0].rank), maker.input[0] == self._body.before[k]
        stack = moves.movedim(stacks[0] if appends else stacks[0].pipe("flip", 0), 0, axis)
        pieces = [initial] * (initial.shape != (0,)) + [moves.flatten(stack, axis, axis + 1)]
        return moves.cat(pieces if appends else pieces[::-1], axis)


def _unit(margin: Size) -> Size:
    """1 if a size is positive, and otherwise 0."""
    return minimum(maximum(margin, 0), 1)


def _number(value: object) -> Size | None:
    """The one integer that a value holds, if it is known."""
    if not isinstance(value, Tensor) or not value.dtype.is_integer or value.known is None or value.known.size != 1:
        return None
    return size_of(value, "a counter")


def _source(name: str, makers: Mapping[str, Any]) -> str:
    """The name that another stands for, through any `Identity`."""
    for _ in makers:  # they may form a cycle
        if name not in makers or makers[name].op_type != "Identity" or not makers[name].input:
            break
        name = makers[name].input[0]
    return name


def _collects(maker: Any, before: str, after: str, makers: Mapping[str, Any], readers: Counter[str]) -> bool:
    """Whether the node that gives a carried value only adds to it, and nothing else in the step reads the result."""
    if maker.op_type not in _COLLECTORS or maker.domain not in ("", "ai.onnx") or [*maker.input].count(before) != 1:
        return False
    while readers[after] == 1 and makers[after].op_type == "Identity":
        after = makers[after].input[0]
    if readers[after] != 1 or not all(maker.input):
        return False
    if maker.op_type == "Concat":
        return len(maker.input) == 2 and readers[before] == 1
    return bool(maker.input[0] == before and (readers[before] == 1 or maker.op_type == "ScatterND"))
