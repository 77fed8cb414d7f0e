"""Joins like branches that end in one concatenation, such as the bands of a band-split model, into one branch.

The branches' values are stacked on a new first axis. Their layers become the groups of one convolution, so no element
of one branch ever meets another's.
"""

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from cgraph.compiler.ir.fusion import is_light
from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.sizes import fixed, product
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.frames import Unfold
from cgraph.compiler.ops.normalization import GroupNorm, LayerNorm
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Cat, Permute, Reshape, Slice, permuted, reshaped
from cgraph.grammar import limits

_MANY = 3  # fewer branches than this run well enough side by side
_MAX_STEPS = 8  # how far back a branch's last layer is looked for

_Peers = tuple[Value, ...]
"""The values that have the same place in each branch."""
_JOINABLE = Elementwise | Reshape | Permute | Slice | Cat | Reduction | LayerNorm | GroupNorm | Linear | Convolution


def join_branches(graph: Graph) -> Graph:
    """Computes as one the neighbouring tensors of a concatenation that come from like operations and light layers."""
    if not any(isinstance(node.op, Cat) and len(node.op.tensors) >= _MANY for node in graph):
        return graph
    constants, current = graph.constants(), dict[Value, Value]()

    def join(builder: Builder, op: Op, node: Node) -> Value | None:
        current.update(zip(node.op.operands, op.operands))
        if not isinstance(op, Cat) or not isinstance(node.types[0].shape[op.dim], int):
            return None
        pieces: list[Value] = []
        for _, run in itertools.groupby(node.op.operands, lambda end: (_likeness(end), _last_layer(end, constants))):
            ends = tuple(run)
            steps = _joinable(graph, constants, ends, node) if len(ends) >= _MANY else []
            if any(peers[0].node.op.is_layer for peers in steps):
                pieces.append(_merged(builder, _joined(builder, steps, current.__getitem__), op.dim))
            else:
                pieces += map(current.__getitem__, ends)
        if len(pieces) == len(op.tensors):
            return None
        whole = builder.emit(Cat(tuple(pieces), op.dim)) if len(pieces) > 1 else pieces[0]
        return reshaped(builder, whole, node.types[0].shape)

    return rewrite(graph, join)


def _likeness(value: Value) -> str:
    """A key that is equal for values that come from the same operation, on operands of the same types."""
    return repr((replace_leaves(value.node.op, Value, lambda operand: operand.type), value.type))


def _last_layer(value: Value, constants: Container[Node]) -> str | None:
    """The likeness of the layer that a value comes from, by which a concatenation is cut into runs of like branches."""
    for _ in range(_MAX_STEPS):
        if value.node.op.is_layer:
            return _likeness(value)
        value = next((operand for operand in value.node.op.operands if operand.node not in constants), value)
    return None


def _operands(peers: _Peers) -> list[_Peers]:
    return list(zip(*(value.node.op.operands for value in peers)))


def _joinable(graph: Graph, constants: Container[Node], ends: _Peers, cat: Node) -> list[_Peers]:
    """The peers that can be computed as one and that nothing else needs, from the `ends` backwards."""
    steps, joined, waiting = list[_Peers](), {cat}, [ends]
    while waiting:
        peers = waiting.pop()
        nodes = {value.node for value in peers}
        if len(nodes) < len(peers) or not joined.isdisjoint(nodes) or not joined.issuperset(graph.users(*peers)):
            continue
        if any(map(graph.is_output, peers)) or not all(_can_join(node, constants) for node in nodes):
            continue
        # A layer whose branches all read one tensor would need a copy of it for each group.
        shares_input = peers[0].node.op.is_layer and len({*_operands(peers)[0]}) == 1
        if not shares_input and len({*map(_likeness, peers)}) == 1:
            steps.append(peers)
            joined |= nodes
            waiting += _operands(peers)
    return steps


def _can_join(node: Node, constants: Container[Node]) -> bool:
    op, values = node.op, (*node.op.operands, *node.results)
    if node in constants or not isinstance(op, _JOINABLE):
        return False
    if any(0 in value.shape or value.rank + 2 > limits.RANK for value in values):
        return False
    return not op.is_layer or (is_light(node) and all(value.node in constants for value in op.operands[1:]))


def _joined(builder: Builder, steps: Sequence[_Peers], current: Callable[[Value], Value]) -> Value:
    """Emits the steps for all the branches at once, and gives the stack of their ends."""
    stacks: dict[_Peers, Value] = {}
    for peers in reversed(steps):
        there = Builder(builder.graph, peers[0].node.span)
        for operands in _operands(peers):
            if operands not in stacks:
                stacks[operands] = _stacked(there, tuple(map(current, operands)))
        result = _on_stacks(there, peers[0], [stacks[operands] for operands in _operands(peers)])
        stacks[peers] = reshaped(there, result, (len(peers), *peers[0].shape))
    return stacks[steps[0]]


def _stacked(builder: Builder, peers: _Peers) -> Value:
    """Stacks the branches' inputs. That takes no copy if they are one tensor, or evenly spaced slices of one."""
    count, first, shape = len(peers), peers[0].node.op, peers[0].shape
    if len({*peers}) == 1:
        return builder.emit(Expand(peers[0], (count, *[-1] * len(shape))))
    if isinstance(first, Slice) and first.step == 1:
        slices = (op for value in peers if isinstance(op := value.node.op, Slice))
        starts = [op.extent()[0] for op in slices if (op.input, op.dim, op.step) == (first.input, first.dim, 1)]
        steps, axis, size = {b - a for a, b in itertools.pairwise(starts)}, first.dim, shape[first.dim]
        is_even = len(starts) == count and len(steps) == 1 and all(isinstance(n, int) for n in (size, *starts))
        if is_even and isinstance(step := steps.pop(), int) and step > 0:
            span = builder.emit(Slice(first.input, axis, starts[0], starts[-1] + size))
            frames = builder.emit(Unfold(span, axis, size, step))
            return permuted(builder, frames, (axis, *with_item(tuple(range(len(shape))), axis, len(shape))))
    return builder.emit(Cat(tuple(reshaped(builder, value, (1, *shape)) for value in peers), 0))


def _on_stacks(builder: Builder, result: Value, stacks: Sequence[Value]) -> Value:
    """Emits the operation that gives one branch's `result`, on the stacks of its operands."""
    op, input, count = result.node.op, stacks[0], fixed(stacks[0].shape[0])

    def given(operands: Sequence[Value]) -> Op:
        waiting = iter(operands)
        return replace_leaves(op, Value, lambda _: next(waiting))

    def aligned(stack: Value) -> Value:
        return reshaped(builder, stack, (count, *[1] * (result.rank + 1 - stack.rank), *stack.shape[1:]))

    match given(stacks):
        case Reshape(shape=shape):
            return reshaped(builder, input, (count, *shape))
        case Permute(dims=dims):
            return permuted(builder, input, (0, *(axis + 1 for axis in dims)))
        case Slice() | Cat() as move:
            return builder.emit(replace(move, dim=move.dim + 1))
        case Reduction() as reduction:
            return builder.emit(replace(reduction, dim=tuple(axis + 1 for axis in reduction.dim)))
        case LayerNorm() as norm:
            normal = builder.emit(replace(norm, weight=None, bias=None))
            scaled = apply(builder, "mul", normal, aligned(norm.weight)) if norm.weight else normal
            return apply(builder, "add", scaled, aligned(norm.bias)) if norm.bias else scaled
        case GroupNorm() as grouped:
            weight, bias = (each and _merged(builder, each, 0) for each in (grouped.weight, grouped.bias))
            whole = replace(grouped, input=_merged(builder, input, 1), weight=weight, bias=bias)
            return _split(builder, builder.emit(replace(whole, num_groups=grouped.num_groups * count)), count)
        case Convolution() as convolution:
            return _convolved(builder, convolution)
        case Linear() as linear:
            return _multiplied(builder, linear)
    return builder.emit(given([*map(aligned, stacks)]))


def _multiplied(builder: Builder, op: Linear) -> Value:
    """Emits a linear layer whose operands are stacks, as a convolution of rows that have one position each."""
    (count, *rows, features), width = op.input.shape, op.weight.shape[1]
    input = reshaped(builder, _moved(builder, op.input, 0, len(rows)), (product(rows), count, features, 1))
    point = Convolution(
        input=_moved(builder, input, 1, 0),
        weight=reshaped(builder, op.weight, (*op.weight.shape, 1)),
        bias=op.bias,
        stride=(1,),
        dilation=(1,),
        padding=((0, 0),),
        allow_tf32=False,
    )
    output = reshaped(builder, _moved(builder, _convolved(builder, point), 0, 1), (*rows, count, width))
    return _moved(builder, output, len(rows), 0)


def _convolved(builder: Builder, op: Convolution) -> Value:
    """Emits a convolution whose operands are stacks, with the branches as groups."""
    count = fixed(op.input.shape[0])
    weight, bias = _merged(builder, op.weight, 0), op.bias and _merged(builder, op.bias, 0)
    whole = replace(op, input=_merged(builder, op.input, 1), weight=weight, bias=bias, groups=op.groups * count)
    return _split(builder, builder.emit(whole), count)


def _moved(builder: Builder, value: Value, source: int, destination: int) -> Value:
    others = [axis for axis in range(value.rank) if axis != source]
    return permuted(builder, value, (*others[:destination], source, *others[destination:]))


def _merged(builder: Builder, stack: Value, axis: int) -> Value:
    """The tensors of a stack, end to end along one of their axes."""
    count, *shape = stack.shape
    return reshaped(builder, _moved(builder, stack, 0, axis), with_item(tuple(shape), axis, count * shape[axis]))


def _split(builder: Builder, value: Value, count: int) -> Value:
    """The stack of the tensors that lie end to end along a value's channels."""
    batch, channels, *rest = value.shape
    return _moved(builder, reshaped(builder, value, (batch, count, channels // count, *rest)), 1, 0)
