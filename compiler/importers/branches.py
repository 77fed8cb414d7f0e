"""Writes a choice between two branches, so that only the one that is taken can reject a call.

If the host knows the condition, from sizes or from small inputs, the choice is a `cond`, and only that branch runs. If
it comes from the data, both run, and `where` picks. In a call whose sizes do not suit both, the host then computes the
condition after all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.folding import Ratio
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.sizes import Size, Symbolic, maximum, minimum, never_equal, product, resolve, symbol
from cgraph.compiler.ir.types import DType

Branch = Callable[[], Sequence[Tensor] | None]
"""Adds a branch's statements, and gives its results, or `None` if it suits no call."""

# The sizes that are all positive where a comparison holds, from the difference of its two sides.
_COMPARISONS: dict[str, Callable[[Size], list[Size]]] = {
    "gt": lambda difference: [difference],
    "ge": lambda difference: [difference + 1],
    "lt": lambda difference: [-difference],
    "le": lambda difference: [1 - difference],
    "eq": lambda difference: [difference + 1, 1 - difference],
    "ne": lambda difference: [maximum(difference, -difference)],
}
_MAX_DEPTH = 8
_LONG = 100  # characters of a size. A choice by a longer one has a flag of its own, or sizes would grow by each choice


@dataclass(frozen=True)
class _Side:
    """A branch's results, and what it demands of the sizes."""

    results: Sequence[Tensor] | None
    conditions: Sequence[Condition]

    @property
    def margins(self) -> list[Size]:
        """Sizes that are all positive in the calls that it suits."""
        margins = [_COMPARISONS["eq" if each.exact else "ge"](each.slack) for each in self.conditions]
        return [0] if self.results is None else [size for each in margins for size in each]


def choose(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    """The results of one branch or the other, as a condition says that is not known until the call."""
    builder, condition = condition.builder, condition.pipe("reshape", ())
    margins = margins_of(condition)
    on_host = not builder.steps and (margins is not None or _is_cheap(condition))  # a cell has only `where`
    sides = [_side(condition, wanted, each, on_host) for wanted, each in ((True, then), (False, otherwise))]
    first, second = (side.results for side in sides)
    expect(first is not None or second is not None, "neither of its branches suits the sizes of its inputs")
    pairs = list(zip(first or second or (), second or first or (), strict=True))
    for a, b in pairs:
        help = "export it with the condition fixed, or with results of one rank"
        expect((a.rank, a.dtype) == (b.rank, b.dtype), f"its branches give {a} and {b}, as the call decides", help)
    if on_host:
        is_short = margins is not None and len(str(margin := minimum(*margins))) <= _LONG
        return _lazily(margin if is_short else condition, sides, pairs)
    sizes = [sizes for a, b in pairs for sizes in zip(a.shape, b.shape)]
    alike = (size for a, b in sizes for size in _COMPARISONS["eq"](a - b))
    shared = {(each.slack, each.exact) for each in sides[1].conditions}
    builder.require_all(each for each in sides[0].conditions if (each.slack, each.exact) in shared)
    margins = [resolve(size, builder.is_nonnegative) for size in (*sides[0].margins, *sides[1].margins, *alike)]
    doubts = [size for size in margins if not builder.is_nonnegative(size - 1)]
    suits_both = minimum(1, *doubts)
    if suits_both == 0 or any(never_equal(a, b) or len(str(a - b)) > _LONG for a, b in sizes):
        return _lazily(condition, sides, pairs)
    with builder.tentatively(trusting=False):
        picked = [condition.pipe("where", a, b) for a, b in pairs]
    if not doubts:
        return picked
    return [builder.call("cond", suits_both, *each) for each in zip(picked, _lazily(condition, sides, pairs))]


def _side(condition: Tensor, wanted: bool, branch: Branch, on_host: bool) -> _Side:
    """Adds the branch that is taken where `condition` is `wanted`. Unless that is known `on_host`, it always runs."""
    builder, depth = condition.builder, len(condition.builder.branches)
    builder.branches += [] if on_host else [(condition, wanted)]
    try:
        with builder.tentatively(trusting=False) as conditions:
            results = branch()
    finally:
        del builder.branches[depth:]
    return _Side(results, conditions)


def _lazily(pred: Tensor | Size, sides: Sequence[_Side], pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """A `cond` for each pair of results. Each side's conditions then count only in the calls that take it."""
    builder, keywords = pairs[0][0].builder, {}
    if isinstance(pred, Tensor):
        if pred not in builder.flags:
            builder.flags[pred] = builder.names.fresh("K")
        keywords["size_name"] = builder.flags[pred]
    flag = symbol(builder.flags[pred]) if isinstance(pred, Tensor) else minimum(maximum(pred, 0), 1)
    results = []
    for a, b in pairs:
        results.append(builder.call("cond", pred, a, b, **keywords))
        if a.dtype.is_integer and a.shape == b.shape and a.known is not None and b.known is not None:
            results[-1] = b + (a - b) * flag  # it stays known, and so may be a shape or a bound
    for side, taken in zip(sides, (flag, 1 - flag)):
        if side.results is None:
            builder.require(taken, most=0, reason="this call takes a branch that cannot take the sizes of its inputs")
        else:
            builder.require_all(replace(each, slack=each.slack * taken) for each in side.conditions)
    return results


def margins_of(condition: Tensor, depth: int = 0) -> list[Size] | None:
    """Sizes that are all positive just where a boolean of one element holds, if it only compares sizes."""
    if condition.numbers is not None:
        return [int(condition.numbers.item())]
    statement = condition.statement
    if not statement or depth > _MAX_DEPTH or any(product(each.shape) != 1 for each in statement.operands):
        return None
    operation, arguments = statement.operation, statement.arguments
    if operation == "cast" and arguments[0].dtype != DType.BOOL:
        operation, arguments = "ne", (arguments[0], 0)
    if operation in _COMPARISONS:
        left, right = map(_as_size, arguments)
        return None if left is None or right is None else _COMPARISONS[operation](left - right)
    if statement.only_moves:
        return margins_of(arguments[0], depth + 1)
    if operation not in ("logical_and", "logical_or", "logical_not"):
        return None
    parts = [margins_of(each, depth + 1) if isinstance(each, Tensor) else [int(each)] for each in arguments]
    if len(known := [part for part in parts if part is not None]) < len(parts):
        return None
    if operation == "logical_and":
        return [size for part in known for size in part]
    least = [minimum(*part) for part in known]
    return [maximum(*least) if operation == "logical_or" else 1 - least[0]]


def _as_size(operand: object) -> Size | None:
    """An operand of a comparison as a size, if it is a whole number that is known."""
    item = operand.fill if isinstance(operand, Tensor) else operand
    if isinstance(item, Ratio):
        return item.numerator if item.denominator == 1 else None
    if isinstance(item, int | float):
        return int(item) if float(item).is_integer() else None
    return item if isinstance(item, Symbolic) else None


def _is_cheap(condition: Tensor) -> bool:
    """Whether the host can compute a tensor in no time: from scalars, and from vectors that are not floats."""
    waiting, seen = [condition], {condition}
    while waiting:
        condition.builder.budget.spend(work=1 << 10)
        tensor = waiting.pop()
        if not tensor.varies:
            continue
        if product(tensor.shape) != 1 and (tensor.dtype.is_float or tensor.rank > 1):
            return False
        operands = set(tensor.statement.operands if tensor.statement else ()) - seen
        seen |= operands
        waiting += operands
    return True
