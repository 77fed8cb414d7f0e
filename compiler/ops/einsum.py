"""`einsum`, expanded into permutations, sums and matrix products."""

import re
from collections.abc import Collection, Sequence

from cgraph.compiler.ir.graph import Value, expect_few_axes
from cgraph.compiler.ir.sizes import Size, product, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import common_type, converted
from cgraph.compiler.ops.dense import matmul
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.pointwise import apply, broadcast
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import permuted, reshaped
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


@frozen
class _Term:
    """A tensor with a label for each axis: a letter, or for one that `...` stands for, its number from the end."""

    value: Value
    labels: Sequence[str]

    def size(self, label: str) -> Size:
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def grouped(self, call: Call, groups: Sequence[Sequence[str]]) -> Value:
        """The tensor with one axis for each group of labels. A label that it lacks has the size 1."""
        order = tuple(self.labels.index(label) for group in groups for label in group if label in self.labels)
        shape = tuple(product(map(self.size, group)) for group in groups)
        return reshaped(call, permuted(call, self.value, order), shape)


@operation("Dense")
def einsum(call: Call, equation: str, operands: tuple[Value, ...]) -> Value:
    """Sums products by an equation such as "btc,cd->btd". It multiplies the `operands` from left to right."""
    inputs, output = _parse(call, equation, operands)
    dtype = common_type(*(each.dtype for each in operands))
    call.expect(dtype != DType.BOOL, "needs numbers, found bool", code=Code.DTYPE)
    terms = [_diagonals(call, _Term(converted(call, each, dtype), labels)) for each, labels in zip(operands, inputs)]
    last_use = {label: k for k, labels in enumerate([*inputs, output]) for label in labels}
    result = terms[0]
    for k, term in enumerate(terms[1:], 1):
        result = _product(call, result, term, {label for label, last in last_use.items() if last > k})
    return _summed(call, result, output).grouped(call, [[label] for label in output])


def _parse(call: Call, equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    readable = all(map(_TERM.fullmatch, [*texts, right]))
    call.expect(
        readable, f'cannot read the equation "{equation}"', 'one looks like "bij,bjk->bik"', argument="equation"
    )
    call.expect(
        len(texts) == len(operands), f"has {len(texts)} terms for {len(operands)} operands", code=Code.ARGUMENTS
    )

    def labels(text: str, elided: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(map(str, range(-elided, 0)) if dots else ()), *after]

    inputs, most = [], 0
    for text, operand in zip(texts, operands):
        elided = operand.rank - len(text.replace("...", ""))
        fits = elided >= 0 if "..." in text else elided == 0
        call.expect(fits, f'cannot match "{text}" to the axes of {operand.type}', code=Code.RANK)
        inputs.append(labels(text, elided))
        most = max(most, elided)
    once = sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1)
    output = labels(right if arrow else "".join(["...", *once]), most)
    expect_few_axes(output)
    valid = len(set(output)) == len(output) and set(output) <= {label for each in inputs for label in each}
    call.expect(valid, f'needs each letter of "{right}" once, and in an operand too', argument="equation")
    return inputs, output


def _diagonals(call: Call, term: _Term) -> _Term:
    """The term with one axis for each label: the diagonal of those that share it."""
    value, labels = term.value, list(term.labels)
    for axis in reversed(range(value.rank)):
        if (first := labels.index(labels[axis])) != axis:
            size = value.shape[first]
            call.require_equal(size, value.shape[axis], f"`einsum` has two sizes for `{labels[axis]}` in {value.type}")
            places = reshaped(call, call.emit(Arange(size)), with_item((1,) * value.rank, first, size))
            taken = call.emit(TakeAlongDim(value, places, axis))
            value = reshaped(call, taken, (*taken.shape[:axis], *taken.shape[axis + 1 :]))
            del labels[axis]
    return _Term(value, labels)


def _summed(call: Call, term: _Term, kept: Collection[str]) -> _Term:
    """The term summed over all its labels but those `kept`."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    value = call.emit(Reduction("sum", term.value, axes, False)) if axes else term.value
    return _Term(value, [label for label in term.labels if label in kept])


def _product(call: Call, left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed` later."""
    labels = list(dict.fromkeys([*left.labels, *right.labels]))
    message = f"`einsum` cannot match the sizes of {left.value.type} and {right.value.type}"
    sizes = dict(zip(labels, broadcast(call, [tuple(map(each.size, labels)) for each in (left, right)], message)))
    shared = [label for label in left.labels if label in right.labels and left.size(label) != 1 != right.size(label)]
    kept, inner = [label for label in labels if label in needed], [label for label in shared if label not in needed]
    left, right = (_summed(call, each, [*kept, *inner]) for each in (left, right))
    if not inner or not left.value.dtype.is_float:
        factors = (each.grouped(call, [[label] for label in [*kept, *inner]]) for each in (left, right))
        return _summed(call, _Term(apply(call, "mul", *factors), [*kept, *inner]), kept)
    if not any(map(symbols, left.value.shape)) and any(map(symbols, right.value.shape)):
        left, right = right, left  # so that a matrix of weights makes a linear layer
    batch = [label for label in kept if label in shared]
    columns = [label for label in kept if label not in batch and right.size(label) != 1]
    rows = [label for label in kept if label not in (*batch, *columns)]
    outer = [[label] for label in batch]
    # Labels that a side has at the size 1 may go anywhere in it.
    first = left.grouped(call, [*outer, *([rows] if batch else ([label] for label in rows)), [*inner, *columns]])
    second = right.grouped(call, [*outer, [*inner, *rows], columns])
    order = [*batch, *rows, *columns]
    return _Term(reshaped(call, matmul(call, first, second), tuple(sizes[label] for label in order)), order)
