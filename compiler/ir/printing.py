"""Prints the IR as `.cgraph` text that compiles back."""

import itertools
import math
import re
from collections.abc import Mapping

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.sizes import Dims, Size, ragged_symbols, symbol
from cgraph.compiler.ir.trees import as_padded, leaves, with_dims
from cgraph.grammar.text import printable

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floor_divide": "//",
    "remainder": "%",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
FROZEN = ", requires_grad=false"
"""What ends the declaration of a weight that training leaves alone."""
_SHOWN_CHARACTERS = 200
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t", "{": "{{", "}": "}}"})


def value_names(graph: Graph) -> dict[Value, str]:
    """Names each value for a dump. Inputs keep their names, weights are `w0`, `w1`..., and the rest `v0`, `v1`..."""
    names = {value: name for name, value in graph.inputs.items()}
    taken = {*graph.inputs, *graph.outputs, *graph.symbols()}
    fresh = {
        letter: filter(lambda name: name not in taken, map(f"{letter}{{}}".format, itertools.count()))
        for letter in "vw"
    }
    for node in graph:
        for value in node.results:
            if value not in names:
                names[value] = next(fresh["w" if isinstance(node.op, Weight) else "v"])
    return names


def to_text(graph: Graph, dims: Dims) -> str:
    """Prints a graph as a program with one statement for each node, after its cells. `dims` fill in dimensions."""
    names = value_names(graph)
    cells: list[str] = []
    dims = {name: size for name, size in dims.items() if name not in graph.measured}  # no source can fix those
    spellings = {**dims, **_ragged_spellings(names)}

    def typed(name: str, value: Value) -> str:
        return f"{name}: {with_dims(as_padded(value.type), dims)}"

    def statement(node: Node) -> str:
        targets = ", ".join(typed(names[value], value) for value in node.results)
        if isinstance(node.op, Weight):
            keyword = "init" if node.op.init.explicit else "default"
            frozen = "" if node.op.requires_grad else FROZEN
            return f"weight {targets}, name={literal(node.op.label)}, {keyword}={node.op.init}{frozen}"
        op = with_dims(node.op, spellings)
        return f"{targets} = {call_text(_callee(op, cells, graph.name), op, names)}"

    lines = [f"{statement(node)}  # line {node.span.line}" for node in graph if not isinstance(node.op, Input)]
    # Naming an output may rebind an input that a later output still has to read.
    for name, value in graph.inputs.items():
        if name in graph.outputs and graph.is_output(value):
            names[value] = "_" * max(map(len, [*graph.inputs, *graph.outputs, *graph.symbols()])) + name
            lines.append(f"{typed(names[value], value)} = {name}")
    lines += [f"{name} = {names[value]}" for name, value in graph.outputs.items()]
    return "\n".join([*cells, _definition(f"graph {signature(graph, dims)}", lines)])


def _ragged_spellings(names: Mapping[Value, str]) -> dict[str, Size]:
    """How to write each ragged symbol, which is a row's length: as the `size` of the first axis to have it."""
    spellings: dict[str, Size] = {}
    for value, name in names.items():
        for axis, size in enumerate(value.shape):
            if str(size) in ragged_symbols(size):
                spellings.setdefault(str(size), symbol(f"size({name}, {axis})"))
    return spellings


def _callee(op: Op, cells: list[str], taken: str) -> str:
    """The name by which a dump calls an operation. If that has a cell, it adds the definition to the `cells`."""
    for cell in leaves(op, Cell):
        text = _cell_text(cell, cells, taken)
        name = f"{re.sub(r'(?<=.)_[0-9]+_?$', '', op.name)}_{len(cells)}"  # a dump's own number is not kept
        name += "_" if name == taken else ""
        cells.append(f"cell {name}{text}")
        return name
    return op.name


def _cell_text(cell: Cell, cells: list[str], taken: str) -> str:
    """Prints what follows a cell's name. The call gives its weights, and any dimensions but a batch, which is `N`."""
    dimensions = {name: symbol(f"d{k}") for k, name in enumerate(cell.dimensions)}
    cell = with_dims(cell, dimensions) if dimensions else cell.with_sizes(lambda size: symbol("N"))
    parameters = {value: f"p{k}" for k, value in enumerate((*cell.sequences, *cell.shared))}
    weights = {value: f"w{k}" for k, value in enumerate(cell.weights)}
    nodes = [node for node in cell.nodes() if not isinstance(node.op, Input)]
    values = [*(state.before for state in cell.states), *(value for node in nodes for value in node.results)]
    names = parameters | weights | {value: f"v{k}" for k, value in enumerate(values)}
    outputs = ["y"] if len(cell.outputs) == 1 else [f"y{k}" for k in range(len(cell.outputs))]

    def typed(*values: Value) -> str:
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    lines = [f"state s{k}: {state_type(cell, state.before)}" for k, state in enumerate(cell.states)]
    lines += [f"weight {typed(value)}" for value in weights]
    lines += [f"{typed(state.before)} = s{k}" for k, state in enumerate(cell.states)]
    for node in nodes:
        call = call_text(_callee(node.op, cells, taken), node.op, names)
        lines.append(f"{typed(*node.results)} = {call}  # line {node.span.line}")
    lines += [f"s{k} = {names[state.after]}" for k, state in enumerate(cell.states)]
    lines += [f"{name} = {names[value]}" for name, value in zip(outputs, cell.outputs)]
    head = ", ".join([typed(*parameters), *map(str, dimensions.values())])
    return _definition(f"({head}) -> ({', '.join(outputs)})", lines)


def state_type(cell: Cell, state: Value) -> str:
    """How a state is declared: without the batch, and without an element type if that is the input's."""
    is_usual = state.dtype == cell.sequences[0].dtype and state.dtype.is_float
    return f"{'' if is_usual else state.dtype}{list(state.shape[1:])}"


def _definition(head: str, lines: list[str]) -> str:
    return "\n  ".join([f"{head} {{", *lines]) + "\n}\n"


def signature(graph: Graph, dims: Dims | None = None) -> str:
    """A graph's name with its typed inputs and outputs, such as `g(x: f32[N]) -> (y: f32[N])`."""
    inputs, outputs = (
        ", ".join(f"{name}: {with_dims(as_padded(value.type), dims or {})}" for name, value in side.items())
        for side in (graph.inputs, graph.outputs)
    )
    return f"{graph.name}({inputs}) -> ({outputs})"


def call_text(callee: str, op: Op, names: Mapping[Value, str]) -> str:
    """Prints an operation as a call of `callee`, or with its infix operator if it has one."""
    texts = {keyword: literal(argument, names) for keyword, argument in op.arguments().items()}
    if callee in INFIX:
        return f" {INFIX[callee]} ".join(texts.values())
    (_, first), *others = texts.items()
    return f"{callee}({', '.join([first, *(f'{keyword}={text}' for keyword, text in others)])})"


def literal(value: object, names: Mapping[Value, str] | None = None) -> str:
    """A value as it is written in the language. A tensor with no name shows as its type."""
    match value:
        case Value():
            return names[value] if names else str(value.type)
        case tuple():
            return f"[{', '.join(literal(item, names) for item in value)}]"
        case str():
            return f'"{printable(value.translate(_ESCAPES))}"'
        case bool() | None:
            return str(value).lower()
        case int() if value == -(1 << 63):  # its magnitude is too large to be written
            return f"({value + 1} - 1)"
        case float() if math.isnan(value):
            return "(inf - inf)"
    return repr(value)


def shown(value: object) -> str:
    """A `literal` for a message. A long list or string is cut short."""
    if isinstance(value, str):
        return literal(value[:_SHOWN_CHARACTERS] + "..." if len(value) > _SHOWN_CHARACTERS else value)
    if not isinstance(value, tuple):
        return literal(value)
    text = ""
    for item in value:
        text += f", {shown(item)}" if text else shown(item)
        if len(text) > _SHOWN_CHARACTERS:
            return f"[{text[:_SHOWN_CHARACTERS]}...]"
    return f"[{text}]"
