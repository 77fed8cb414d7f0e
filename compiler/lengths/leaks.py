"""Finds padding that reaches a marked tensor by way of one that has no mark."""

from cgraph.compiler.ir.graph import Graph, Node, Value
from cgraph.compiler.ir.sizes import is_ragged, padded, symbols
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.ops.axes import followed
from cgraph.compiler.ops.sequences import WithLengths
from cgraph.compiler.ops.shape import Reshape, Slice
from cgraph.grammar.diagnostics import Code, Diagnostic, warn
from cgraph.grammar.text import Source


def warn_of_leaks(graph: Graph, source: Source) -> None:
    """It is no error, since a program may mark only its later layers, and still skip over them."""
    dims = {name for node in graph if isinstance(node.op, WithLengths) for name in symbols(padded(node.op.size))}
    readers: dict[Value, Node] = {}
    for node in graph if dims else ():
        operands = node.op.operands
        reader = next((readers[value] for value in operands if value in readers), None)
        if isinstance(node.op, WithLengths):
            readers = {value: each for value, each in readers.items() if value not in operands}
        elif not any(is_ragged(size) for value in (*operands, *node.results) for size in value.shape):
            if reader or _reads_padding(node, dims):
                readers |= dict.fromkeys(node.results, reader or node)
        elif reader:
            message = (
                f"`{reader.op.name}` works on the padded size here, so a row of the marked tensor that it meets on "
                f"line {node.span.line} may not be as if run alone"
            )
            warn(Diagnostic(Code.LEAK, message, reader.span, help="use `with_lengths` before it"), source)
            readers = {value: each for value, each in readers.items() if each is not reader}


def _reads_padding(node: Node, dims: set[str]) -> bool:
    op = node.op
    if isinstance(op, Slice):
        return bool(dims & symbols(op.extent()[0]))
    across = (size for k, v in enumerate(op.operands) for a, size in enumerate(v.shape) if followed(node, k, a) is None)
    return bool(op.operands) and not isinstance(op, Reshape) and not dims.isdisjoint(symbols_in((op, *across)))
