"""Writes a loop that fills tensors a frame at a time, as with `out[t] = h`, without making states of those.

As a state, such a tensor would be copied whole at each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.moves import cut, flatten, movedim
from cgraph.compiler.importers.scatters import overwrite, written_frame
from cgraph.compiler.importers.stacking import named, slope
from cgraph.compiler.importers.stepping import Carried, Step, needed, run_steps
from cgraph.compiler.ir.sizes import Size, nonnegative, substitute


@dataclass(frozen=True)
class _Buffer:
    """A carried tensor in which a step puts a `frame` along an `axis`, at a `start` that moves on by `stride`."""

    carried: Carried
    axis: int
    start: Size
    stride: int
    frame: Tensor

    @property
    def width(self) -> Size:
        return self.frame.shape[self.axis]

    def lead(self, statement: Statement) -> Size | None:
        """How far ahead of the step's own frame a statement reads, if it reads a frame."""
        if statement.operation not in ("select", "slice"):
            return None
        given, result = named(statement), statement.results[0]
        is_frame = result.shape == self.frame.shape if "start" in given else self.width == 1
        start = given.get("index", given.get("start")) or 0
        if not is_frame or given["dim"] % self.frame.rank != self.axis or given.get("step", 1) != 1:
            return None
        start += self.carried.before.shape[self.axis] if nonnegative(-start - 1) else 0
        return (start - self.start) * (1 if self.stride > 0 else -1)


def run_filling(step: Step, title: str) -> tuple[list[Tensor], list[Tensor]]:
    """Like `run_steps`. A step may read such a tensor at the frame before its own, at its own, and at later ones."""
    buffers = [buffer for each in step.carried if (buffer := _buffer(each, step.index))]
    while (kept := [each for each in buffers if _is_read_nearby(each, _body(step, buffers), step)]) != buffers:
        buffers = kept
    body, filled = _body(step, buffers), [each.carried for each in buffers]
    states = [each for each in step.carried if each not in filled]
    delays = [delay for each in buffers for delay in _redirect(each, body, step.index)]
    outputs = [*step.outputs, *(each.frame for each in buffers)]
    lasts, stacks = run_steps(replace(step, carried=[*states, *delays], outputs=outputs), title)
    finals = dict(zip(states, lasts))
    finals |= {each.carried: _filled(each, stack, step) for each, stack in zip(buffers, stacks[len(step.outputs) :])}
    return [finals[each] for each in step.carried], stacks[: len(step.outputs)]


def _buffer(carried: Carried, index: str) -> _Buffer | None:
    if not (found := written_frame(carried.after)) or found[0] is not carried.before:
        return None
    _, axis, start, frame = found
    stride = slope(start, index)
    if not (isinstance(stride, int) and stride and frame.shape[axis] in (1, abs(stride))):
        return None
    return _Buffer(carried, axis, start, stride, frame)


def _body(step: Step, buffers: Sequence[_Buffer]) -> list[Statement]:
    """The statements that a step needs, if it gives only the frames of these buffers."""
    frames = {each.carried: each.frame for each in buffers}
    wanted = [*step.outputs, *(frames.get(each, each.after) for each in step.carried)]
    return needed(step.builder.statements[step.start :], wanted)


def _reads(buffer: _Buffer, body: Sequence[Statement]) -> list[Statement]:
    whole = buffer.carried.before, buffer.carried.after
    return [each for each in body if each is not whole[1].statement and not {*whole}.isdisjoint(each.operands)]


def _is_read_nearby(buffer: _Buffer, body: Sequence[Statement], step: Step) -> bool:
    """Whether a step reads no frame that an earlier step than the last has written."""
    ends = [*step.outputs, buffer.frame, *(each.after for each in step.carried if each is not buffer.carried)]
    leads = [*map(buffer.lead, _reads(buffer, body))]
    stride = abs(buffer.stride)
    is_nearby = all(isinstance(each, int) and (each in (-stride, 0) or each >= stride) for each in leads)
    return is_nearby and {buffer.carried.before, buffer.carried.after}.isdisjoint(ends)


def _redirect(buffer: _Buffer, body: Sequence[Statement], index: str) -> list[Carried]:
    """Has each read of a buffer take its frame from where that comes from. The one before is then carried."""
    initial, delays = buffer.carried.initial, list[Carried]()
    for statement in _reads(buffer, body):
        lead, whole = buffer.lead(statement), statement.arguments[0]
        if lead == -abs(buffer.stride):
            if not delays:
                start = substitute(buffer.start, {index: 0}) - buffer.stride
                first = cut(initial, buffer.axis, start, start + buffer.width).pipe("reshape", buffer.frame.shape)
                delays.append(Carried(first, initial.builder.variable(first.value.type), buffer.frame))
            _reshape(statement, delays[0].before)
        elif lead == 0 and whole is buffer.carried.after:
            _reshape(statement, buffer.frame)
        else:
            statement.arguments = initial, *statement.arguments[1:]
    return delays


def _reshape(statement: Statement, frame: Tensor) -> None:
    statement.operation, statement.arguments, statement.keywords = "reshape", (frame, statement.results[0].shape), {}


def _filled(buffer: _Buffer, stack: Tensor, step: Step) -> Tensor:
    """A buffer after the loop, given the stack of its frames."""
    first = substitute(buffer.start, {step.index: 0 if buffer.stride > 0 else step.count - 1})
    ordered = stack if buffer.stride > 0 else stack.pipe("flip", 0)
    frames = flatten(movedim(ordered, 0, buffer.axis), buffer.axis, buffer.axis + 1)
    return overwrite(buffer.carried.initial, buffer.axis, first, abs(buffer.stride) if buffer.width == 1 else 1, frames)
