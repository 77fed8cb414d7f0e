"""Converts the nodes that read or give a complex tensor.

In the program such a tensor is a real one with a last axis of 2. A node here has a converter of its own, which takes
and gives a `Complex`; or else it is linear, and its real converter is applied to each part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.complexes import Complex
from cgraph.compiler.importers.converters import Converters
from cgraph.compiler.importers.from_torch.node import CONVERTERS, AtenNode, name_of
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.refusals import refusal

COMPLEX_CONVERTERS = Converters()
"""The converters that serve where a node reads or gives a complex tensor."""

# Operators that are linear in their floating-point tensors, and in any number that they fill in. Those of the first
# set leave further axes alone, once theirs are counted from the front, and so take the pairs as they are.
_BY_AXIS = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_BY_AXIS |= {"clone", "contiguous", "detach", "alias", "lift_fresh_copy", "expand", "expand_as", "flip", "roll"}
_BY_AXIS |= {"slice", "select", "slice_scatter", "select_scatter", "cat", "concat", "concatenate", "stack", "cumsum"}
_BY_AXIS |= {"chunk", "split", "split_with_sizes", "unsafe_chunk", "unsafe_split", "unbind", "index_select"}
_BY_AXIS |= {"permute", "transpose", "sum", "mean", "neg"}
_LINEAR = {"pad", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"}
_LINEAR |= {"t", "repeat", "copy", "gather", "index", "index_put", "index_add", "scatter", "scatter_add"}
_LINEAR |= {
    "unfold",
    "unfold_backward",
    "im2col",
    "col2im",
    "masked_fill",
    "where",
    "diagonal",
    "triu",
    "tril",
    "dropout",
}
_LINEAR |= {"full", "full_like", "new_full", "fill", "scalar_tensor", "zeros", "zeros_like", "new_zeros"}
_LINEAR |= {"empty", "empty_like", "new_empty", "empty_strided"}
_AXES = ("dim", "dims", "dim0", "dim1")
_FILLS = ("value", "fill_value", "s", "self", "other")


def converts_complex(*kinds: str) -> Callable[[Any], Any]:
    """A decorator that registers the converter of operators on complex tensors, which PyTorch then leaves whole."""

    def register(function: Any) -> Any:
        for kind in kinds:
            CONVERTERS.setdefault(kind, function)
        return COMPLEX_CONVERTERS.converts(*kinds)(function)

    return register


def converter_for(node: Any) -> Callable[..., Any]:
    """The converter of an exported program's node."""
    kind = name_of(node.target) or ""
    reads_values = not (kind.endswith("_like") or kind.startswith("new_"))
    operands = (node.args, node.kwargs) if reads_values else ()
    if not any(map(_is_complex, pytree.tree_leaves((node.meta["val"], operands)))):
        return CONVERTERS[kind]
    if kind not in (*COMPLEX_CONVERTERS, *_BY_AXIS, *_LINEAR):
        raise refusal("it is not supported on complex tensors", "work on `.real` and `.imag`, or on `view_as_real`")

    def convert(aten_node: AtenNode, *args: Any, **keywords: Any) -> Any:
        args, keywords = pytree.tree_map(
            lambda source, value: Complex(value) if isinstance(value, Tensor) and _is_complex(source) else value,
            ([*node.args], {key: node.kwargs[key] for key in keywords}),
            ([*args], keywords),
        )
        if kind in COMPLEX_CONVERTERS:
            results = COMPLEX_CONVERTERS[kind](aten_node, *args, **keywords)
        else:
            results = _linear(aten_node, node.target._schema.arguments, args, keywords)
        return pytree.tree_map_only(Complex, lambda each: each.pairs, results)

    return convert


def _is_complex(given: Any) -> bool:
    """Whether an argument, or a trace's result, is a complex tensor or number."""
    value = given.meta.get("val") if isinstance(given, torch.fx.Node) else given
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


@dataclass(frozen=True)
class _Part:
    """Stands for one part of a trace's complex tensor, to tell a real converter the type of its result."""

    shape: Any
    dtype: Any

    def is_complex(self) -> bool:
        return False


def for_parts(node: AtenNode) -> AtenNode:
    """The node as a real converter is to see it, for one part of its result."""
    return replace(node, results=[_Part(each.shape, each.dtype.to_real()) for each in node.results])


def _linear(node: AtenNode, schema: Sequence[Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Converts a linear operator by its real converter: on the pairs if it can, and otherwise on each part."""
    names = [each.name for each in schema]
    given = dict(zip(names, args)) | keywords

    def converted(node: AtenNode, arguments: dict[str, Any]) -> Any:
        return CONVERTERS[node.kind](
            node, *map(arguments.get, names[: len(args)]), **{k: arguments[k] for k in keywords}
        )

    def promoted(value: Tensor) -> Any:
        return Complex.of(cast(value, node.dtype)) if value.dtype.is_float or node.kind == "copy" else value

    if node.kind in _BY_AXIS:
        given = pytree.tree_map_only(Tensor, promoted, given)
        # An axis that an operator adds is counted among the result's.
        rank = max(len(node.results[0].shape), pytree.tree_leaves(given)[0].pairs.rank - 1)
        axes = {name: given[name] for name in _AXES if name in given}
        if rank and (node.kind not in ("sum", "mean", "roll") or any(each not in (None, []) for each in axes.values())):
            given |= pytree.tree_map_only(int, lambda axis: axis % rank, axes)
            if node.kind == "permute":
                given["dims"] = [*given["dims"], rank]
            return converted(node, pytree.tree_map_only(Complex, lambda each: each.pairs, given))

    def part(k: int) -> Any:
        def of(value: Any) -> Any:
            if isinstance(value, Tensor) and k and isinstance(promoted(value), Complex):
                return node.builder.full(value.shape, 0, node.dtype)
            return value.parts[k] if isinstance(value, Complex) else value

        fills = {
            name: value for name, value in given.items() if name in _FILLS and isinstance(value, int | float | complex)
        }
        numbers = {name: (value.real, value.imag)[k] for name, value in fills.items()}
        return converted(for_parts(node), pytree.tree_map(of, given) | numbers)

    return Complex.of(cast(part(0), node.dtype), cast(part(1), node.dtype))
