"""Values that are computed once, at load: what depends on weights alone, and the contents of constant buffers."""

import math
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cgraph.compiler.forks import delays_forks
from cgraph.compiler.ir.graph import Arrays, Graph, Node, Value, Weight
from cgraph.compiler.ir.interpreter import interpret, rounded, unrounded
from cgraph.compiler.ir.sizes import Dims, all_fixed, fixed
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.views import Buffer, Derived, View
from cgraph.grammar.diagnostics import Mistake
from cgraph.runtime.errors import DeviceError, input_error_at


def fold_weights(graph: Graph, weights: Mapping[str, Array]) -> dict[Value, Array]:
    """Constant folding: runs whatever depends on weights alone, and keeps what the rest of the graph reads."""
    constants = graph.constants()
    read = [
        *(operand for node in graph if node not in constants for operand in node.op.operands),
        *graph.outputs.values(),
    ]
    known = {value: rounded(weights[name], value.dtype) for name, value in graph.weights.items()}
    nodes = [node for node in graph if node in constants and not isinstance(node.op, Weight)]
    wanted = {value for value in read if value.node in constants}
    return interpreted(nodes, known, wanted, {}, stored=wanted)


def interpreted(
    nodes: Sequence[Node], known: Arrays, wanted: set[Value], dims: Dims, stored: Container[Value] = ()
) -> dict[Value, Array]:
    """Runs nodes once on the NumPy interpreter, with the errors of `on_numpy`."""
    return on_numpy(lambda: interpret(nodes, known, wanted, dims, stored))


@delays_forks  # a fork stops BLAS's threads, even in the middle of a product
def on_numpy(work: Callable[[], dict[Value, Array]]) -> dict[Value, Array]:
    """Does work with the NumPy interpreter, and turns its failures into the errors that a caller expects."""
    try:
        return work()
    except Mistake as mistake:
        assert mistake.span
        raise input_error_at(mistake.span.line, mistake.message) from None
    except MemoryError as error:
        raise DeviceError(f"the host is out of memory: {error}") from None


class MadeUp(dict[Value, Array]):
    """Random stand-ins for the float constants, each drawn when it is first read.

    They are as large as a layer's default weights, under which no recurrence magnifies its rounding.
    """

    def __init__(self, real: Arrays) -> None:
        self._real, self._seeds = real, {value: seed for seed, value in enumerate(real)}

    def __missing__(self, value: Value) -> Array:
        real = np.asarray(self._real[value])
        if not value.dtype.is_float:
            return real
        drawn = np.random.default_rng(self._seeds[value]).random(real.shape)
        fan_in = math.prod(real.shape[1:])
        scaled = (2 * drawn - 1) / math.sqrt(fan_in) if fan_in > 1 else drawn  # a vector may be a variance
        return self.setdefault(value, np.asarray(scaled, real.dtype))


def contents(buffer: Buffer, constants: Arrays) -> Array:
    """A constant buffer's elements, flat and in its own type, ready to upload."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(_widened(buffer, constants), buffer.dtype.numpy).reshape(-1)


def values(view: View, constants: Arrays) -> Array:
    """The elements of a view of a constant buffer, with halves as f32."""
    return read(view, np.ascontiguousarray(_widened(view.buffer, constants), view.dtype.compute_type.numpy).reshape(-1))


def read(view: View, flat: Array) -> Array:
    """A view's elements, given the `flat` array of its buffer's."""
    strides = [stride * flat.itemsize for stride in all_fixed(view.strides)]
    # NumPy cannot take a strided view of bf16, so it is done on the bits.
    bits = flat.view(f"u{flat.itemsize}")[fixed(view.offset) :]
    return as_strided(bits, all_fixed(view.shape), strides).view(flat.dtype)


def _widened(buffer: Buffer, constants: Arrays) -> Array:
    """A constant buffer's elements, not yet rounded to its type."""
    match source := buffer.constant:
        case Value():
            return constants[source]
        case View():
            return values(source, constants)
        case Derived():
            return _derived(source.value, source, constants, {})
    return np.asarray(source)


def _derived(value: Value, origin: Derived, constants: Arrays, known: dict[Value, Array]) -> Array:
    """Computes a value of a `Derived` constant from its sources. `known` has the values computed so far."""
    if value in origin.sources:
        return values(origin.sources[value], constants)
    if value not in known:
        operands = {operand: _derived(operand, origin, constants, known) for operand in value.node.op.operands}
        with np.errstate(all="ignore"):
            known |= unrounded(value.node, operands)  # NumPy is slow to round, so the upload does it once
    return known[value]
