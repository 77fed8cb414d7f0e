"""`rearrange`: an einops pattern, expanded into a reshape, a permutation and a reshape."""

import re

from cgraph.compiler.ir.graph import Value, expect_few_axes
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import permuted, reshaped
from cgraph.grammar.diagnostics import Code, quoted

_AXIS = r"(?:[^\W\d]\w*|1)\b|\.\.\."
_GROUP = re.compile(rf"\((?:\s|{_AXIS})*\)|{_AXIS}")
_Side = list[list[str]]


@operation("Shape")
def rearrange(call: Call, /, input: Value, pattern: str, **lengths: Size) -> Value:
    """Splits, reorders and merges axes by an einops pattern such as "n c t -> t n c". Keywords size split axes."""
    left, right = _parse(call, pattern, input)
    axes, wanted = ([axis for group in side for axis in group] for side in (left, right))
    expect_few_axes(axes)
    distinct = len(set(axes)) == len(axes) and len(set(wanted)) == len(wanted)
    call.expect(distinct, f'names an axis twice in "{pattern}"', argument="pattern")
    unpaired, strays = sorted(set(axes) ^ set(wanted)), sorted(set(lengths) - set(axes))
    call.expect(not unpaired, f"has {quoted(unpaired)} on one side only", argument="pattern")
    call.expect(not strays, f"has no axis {quoted(strays)} in its pattern", argument=min(strays, default=None))
    for group, size in zip(left, input.shape):
        unknown = [axis for axis in group if axis not in lengths]
        help = "give all but one as keywords"
        call.expect(len(unknown) <= 1, f"cannot infer the sizes of {quoted(unknown)}", help, Code.ARGUMENTS)
        known = product(lengths[axis] for axis in group if axis in lengths)
        call.expect(not unknown or known != 0, f"cannot infer {quoted(unknown)} beside an axis of size 0")
        if unknown:
            lengths[unknown[0]] = size // known
        message = f"`rearrange` cannot read the size `{size}` of {input.type} as ({' '.join(group)})"
        message += f" with a factor of {known}" if group else ""
        call.require_equal(product(lengths[axis] for axis in group), size, message)
    split = reshaped(call, input, tuple(lengths[axis] for axis in axes))
    moved = permuted(call, split, tuple(map(axes.index, wanted)))
    return reshaped(call, moved, tuple(product(lengths[axis] for axis in group) for group in right))


def _parse(call: Call, pattern: str, input: Value) -> tuple[_Side, _Side]:
    """The two sides of a pattern, each as groups of axis names, with any `...` spelled out."""
    sides = pattern.split("->")
    readable = len(sides) == 2 and not any(_GROUP.sub("", side).strip() for side in sides)
    call.expect(readable, f'cannot read the pattern "{pattern}"', 'a pattern looks like "n c h w -> w n (c h)"')
    left, right = map(_GROUP.findall, sides)
    extra = input.rank - len(left) + 1
    fits = extra >= 0 if "..." in left else len(left) == input.rank
    call.expect(fits, f'cannot match "{sides[0].strip()}" to the axes of {input.type}', code=Code.RANK)
    call.expect(sides[0].count("...") == left.count("...") == sides[1].count("...") <= 1, "has a misplaced `...`")
    elided = [f"...{k}" for k in range(extra)]

    def groups(text: str) -> _Side:
        names = [name for axis in re.findall(_AXIS, text) for name in {"...": elided, "1": []}.get(axis, [axis])]
        return [[name] for name in names] if text == "..." else [names]

    return [group for text in left for group in groups(text)], [group for text in right for group in groups(text)]
