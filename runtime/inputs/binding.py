"""Matches the arguments of a call to a graph's inputs, and gives its symbolic dimensions their values."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.sizes import Dims, symbols
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.ir.types import Array, DType
from cgraph.grammar.diagnostics import counted, quoted
from cgraph.grammar.text import Source, Span
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.inputs.arrays import UNREADABLE, as_array, convert, library_of

Shapes = tuple[tuple[int, ...], ...]
Inputs = Mapping[str, Value]


def arguments_in_order(callee: str, inputs: Inputs, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One array for each of the `inputs`, in their order. `callee` names what was called, in errors."""
    if named or len(positional) != len(inputs):
        given = dict(zip(inputs, positional), **named)
        if given.keys() != inputs.keys() or len(given) != len(positional) + len(named):
            raise InputError(f"`{callee}` {_misfit(inputs, positional, named)}; it takes {_signature(inputs)}")
        positional = [given[name] for name in inputs]
    arrays: list[Any] = []
    for name, value in inputs.items():
        try:
            arrays.append(as_array(positional[len(arrays)], value.dtype))
        except ValueError as error:
            raise InputError(f"the input `{name}` cannot be used: {error}") from None
    return arrays


def shapes_of(arrays: Sequence[Any]) -> Shapes:
    return tuple([tuple(array.shape) for array in arrays])


def on_host(name: str, array: Any, dtype: DType) -> Array:
    """An input as a NumPy array of `dtype`."""
    try:
        return _converted(array, dtype)
    except UNREADABLE as error:
        raise InputError(f"the input `{name}` has the wrong type: {error}") from None
    except MemoryError:
        raise DeviceError(f"the host has no memory for a copy of the input `{name}`") from None


def integers(name: str, given: Any) -> Array:
    """An argument that is a list of integers, as a NumPy vector of i64."""
    try:
        vector = _converted(as_array(given, DType.I64), DType.I64)
    except UNREADABLE as error:
        raise InputError(f"`{name}` must be a list of integers: {error}") from None
    except MemoryError:
        raise DeviceError(f"the host has no memory for a copy of `{name}`") from None
    if vector.ndim != 1:
        raise InputError(f"`{name}` must be a list of integers, found the shape {list(vector.shape)}")
    return vector


def _converted(array: Any, dtype: DType) -> Array:
    host = library_of(array).to_host(array)
    return convert(host, dtype) if host.size else np.empty(host.shape, dtype.numpy)  # `[]` has no type of its own


def whole_number(what: str, given: object, least: int, most: int | None = None) -> int:
    """An argument that is an integer within these bounds. `what` names it in the error."""
    if isinstance(given, int | np.integer) and not isinstance(given, bool) and least <= given <= (most or given):
        return int(given)
    raise InputError(f"{what} must be an integer from {least} {f'to {most:,}' if most else 'up'}, found {given!r}")


def dimension(graph: Graph, taker: str, name: object, purpose: str = "") -> str:
    """Checks the name of one of the inputs' dimensions. A `purpose` follows the name in the error."""
    if not isinstance(name, str):
        raise InputError(f"`{taker}` takes the name of a dimension, found {type(name).__name__}")
    if name not in (known := dimensions(graph)):
        there = f"its inputs have {quoted(known)}" if known else "its inputs have only fixed sizes"
        raise InputError(f"`{graph.name}` has no dimension {name!r}{purpose}; {there}")
    return name


def dimensions(graph: Graph) -> list[str]:
    return [name for name in graph.symbols() if name not in graph.measured]


def bind_shapes(graph: Graph, source: Source, shapes: Shapes) -> dict[str, int]:
    """The dimensions that the inputs' shapes fix, checked against the program's conditions."""
    dims = dims_of(graph.inputs, shapes)
    check_conditions(graph, source, dims)
    return dims


def named_dims(declared: Inputs, shapes: Shapes) -> dict[str, int]:
    """The values of the dimensions that stand alone as the size of some input's axis."""
    dims: dict[str, int] = {}
    for value, shape in zip(declared.values(), shapes):
        for size, found in zip(value.shape, shape) if value.rank == len(shape) else ():
            if symbols(size) == {str(size)}:
                dims.setdefault(str(size), found)
    return dims


def dims_of(declared: Inputs, shapes: Shapes, known: Dims | None = None) -> dict[str, int]:
    """The dimensions that the shapes fix. Raises `InputError` if any shape does not fit its declared type.

    `known` has values for any that the shapes do not name.
    """
    dims = {**(known or {}), **named_dims(declared, shapes)}
    inputs = zip(declared.items(), shapes)
    # An input of the wrong rank is reported first, since it may have left a dimension without a value.
    for (name, value), shape in sorted(inputs, key=lambda each: each[0][1].rank == len(each[1])):
        if with_dims(value.shape, dims) != shape:
            values = where(symbols_in(value.shape), dims) if value.rank == len(shape) else ""
            raise InputError(f"the input `{name}` must be {value.type}{values}, found the shape {list(shape)}")
    return dims


def check_dims(graph: Graph, source: Source, dims: Mapping[str, Any]) -> dict[str, int]:
    """Validates dimensions that are given by name, not through arrays."""
    known, checked = graph.symbols(), {}
    for name, value in dims.items():
        if name not in known:
            raise InputError(f"`{graph.name}` has no dimension `{name}`; it takes {_signature(graph.inputs)}")
        checked[name] = whole_number(f"the dimension `{name}`", value, 0)
    check_conditions(graph, source, checked)
    return checked


def check_conditions(graph: Graph, source: Source, dims: Dims) -> None:
    """Raises a located `InputError` if `dims` violate one of the program's conditions on sizes."""
    for condition in graph.conditions.values():
        if condition.fails(dims):
            raise located(source, condition.span, condition.message + where(symbols(condition.slack), dims))


def checked_dims(graph: Graph, source: Source, items: tuple[tuple[str, int], ...]) -> Dims:
    """The dimensions, once they have passed `check_conditions`. They come as pairs, to be cached."""
    check_conditions(graph, source, dims := dict(items))
    return dims


def located(source: Source, span: Span, message: str) -> InputError:
    """An `InputError` that shows the place in the source."""
    return InputError(f"{message}\n{source.excerpt(span)}", span.line, span.column)


def _misfit(inputs: Inputs, positional: Sequence[Any], named: Mapping[str, Any]) -> str:
    """What is wrong with a call whose arguments do not match the inputs, as the rest of a sentence."""
    by_position = list(inputs)[: len(positional)]
    if len(positional) > len(inputs):
        return f"is given {counted(len(positional), 'input')}"
    if unknown := [name for name in named if name not in inputs]:
        return f"has no input {quoted(unknown)}"
    if twice := [name for name in named if name in by_position]:
        return f"is given {quoted(twice)} twice"
    return f"needs {quoted(name for name in inputs if name not in (*by_position, *named))}"


def _signature(inputs: Inputs) -> str:
    return ", ".join(f"{name}: {value.type}" for name, value in inputs.items()) or "no inputs"


def where(names: Container[str], dims: Dims) -> str:
    """A clause for an error, such as " where N = 2", with the values of these dimensions. It may be empty."""
    values = ", ".join(f"{name} = {value}" for name, value in dims.items() if name in names)
    return f" where {values}" if values else ""
