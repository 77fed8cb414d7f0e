"""Prints a graph as someone would write it by hand: chains become pipes, and layers own their weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from cgraph.compiler.importers.layout import Expression, Stage, graph_head, infix, program_text
from cgraph.compiler.importers.names import Names, identifier
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import default_for_weight
from cgraph.compiler.ir.printing import FROZEN, INFIX, literal, state_type
from cgraph.compiler.ir.sizes import Size, is_ragged, positive_part, symbol
from cgraph.compiler.ir.trees import as_padded, leaves, replace_leaves, symbols_in, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.call import Call, Prefix
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.filling import Full, dtype_for
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.normalization import Norm
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.registry import CellUse
from cgraph.compiler.ops.sequences import Pack, Unpack, WithLengths
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.diagnostics import Mistake

_LONG_LIST = 80  # characters, from which a list of tensors gets a line for each
_PER_AXIS = ("kernel_size", "stride", "dilation", "padding", "output_padding")
_SIZES = ("out", "out_features", "kernel_size")  # by position, as is usual
# A cell's own names must not hide these.
_CELL_OPTIONS = ("steps", "lengths", "weight", "name", "batch_first", "bidirectional", "reverse")

Arguments = dict[str, object]


def written(graph: Graph, default_float: DType) -> str:
    """The text of a program that computes the graph's outputs, checks its conditions, and has all its weights.

    `default_float` is the graph's `precision`. It is left unsaid where it can be, so that the text can take another.
    """
    return _Writer(graph, default_float).program()


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that the outputs depend on, with those that take an input, check lengths or define a size."""
    kept = [Value(node) for node in graph if isinstance(node.op, Input | WithLengths | Unpack | Pack)]
    live = graph.needed_for([*kept, *graph.outputs.values()])
    slacks = tuple(condition.slack for condition in graph.conditions.values())
    for node in reversed([*graph]):
        if isinstance(node.op, Cond) and (name := node.op.size_name):
            is_defined = any(isinstance(each.op, Cond) and each.op.size_name == name for each in live)
            if not is_defined and name in symbols_in((slacks, *(each.op for each in live))):
                live = graph.needed_for(map(Value, [*live, node]))
    return live


class _Writer:
    """Prints a graph's live nodes. A result with one use and no name is written there, if it reads well."""

    def __init__(self, graph: Graph, default_float: DType, is_step: bool = False) -> None:
        self._graph, self._default_float, self._is_step = graph, default_float, is_step
        self._nodes = [node for node in live_nodes(graph) if not isinstance(node.op, Input | Weight)]
        self._uses = Counter([*graph.outputs.values(), *(value for node in self._nodes for value in node.op.operands)])
        self._names = {value: name for name, value in graph.inputs.items()}
        self._taken = Names()
        bound = {*graph.inputs, *graph.symbols()}
        for name in {*bound, *graph.outputs}:
            self._taken.fresh(name)
        self._outputs = {value: name for name, value in reversed([*graph.outputs.items()]) if name not in bound}
        self._titles = {value: name for name, values in graph.named.items() for value in values}
        self._pending: dict[Value, Expression] = {}  # results with one use, to be written there
        self._owned: set[Value] = set()  # the weights that layers make for themselves
        self._spellings: dict[str, Size] = {}  # by ragged symbol
        self._cells: dict[str, str] = {}  # their names, by the text that follows the name
        self._definitions = Names()
        for name in {graph.name, *OPERATIONS}:
            self._definitions.fresh(name)
        self._lines: list[str] = []

    def program(self) -> str:
        graph, body = self._graph, self.body()
        head = graph_head(
            graph.name, {name: as_padded(each.type) for name, each in graph.inputs.items()}, graph.outputs
        )
        cells = [f"cell {name}{definition}" for definition, name in self._cells.items()]
        conditions = [each for each in graph.conditions.values() if not is_ragged(each.slack)]
        return program_text(cells, head, body, conditions, graph.measured)

    def body(self) -> list[str]:
        for node in self._nodes:
            self._write(node)
        for value in self._graph.weights.values():  # so that it takes the same checkpoint
            if value not in self._owned:
                self._operand(value)
        self._write_outputs()
        return self._lines

    def _write_outputs(self) -> None:
        """Checks each row's sizes, and then names the outputs, which may rebind the names of inputs and dimensions."""
        graph = self._graph
        for slack in (each.slack for each in graph.conditions.values() if is_ragged(each.slack)):
            size, least = with_dims((positive_part(slack), positive_part(-slack)), self._spellings)
            self._lines.append(f"_ = sym_constrain_range({size}, min={least})")
        for name, value in graph.inputs.items():
            if graph.is_output(value) and graph.outputs.get(name, value) != value:
                self._assign([value], Expression(name, title=name))
        texts = {name: self._operand(value).source for name, value in graph.outputs.items()}
        self._lines += [f"{name} = {text}" for name, text in texts.items() if text != name]

    def _write(self, node: Node) -> None:
        """Assigns a node's results to names, or holds a result with a single use until that is written."""
        op, first = node.op, Value(node)
        expression = self._expression(node)
        first_suffices = isinstance(op, Scan) or OPERATIONS[op.name].first_result_suffices
        has_one = first_suffices and not any(self._uses[value] for value in node.results[1:])
        targets = [first] if has_one else [*node.results]
        marks = isinstance(op, WithLengths | Unpack)
        # A layer shows its own name, and an input's or an output's has gone to the value that it is moved from or to.
        shown = ("", node.span.layer, *self._graph.inputs, *self._graph.outputs)
        is_named = marks or self._graph.is_output(first) or self._titles.get(first, "") not in shown
        defines_size = isinstance(op, Pack | Cond) and op.size_name
        if len(targets) == 1 and self._uses[first] == 1 and not (is_named or defines_size):
            self._pending[first] = expression
            return
        self._assign(targets, expression)
        if isinstance(op, WithLengths | Unpack) and is_ragged(op.size):
            axis = op.dim if isinstance(op, WithLengths) else 0
            self._spellings.setdefault(str(op.size), symbol(f"size({self._names[first]}, {axis})"))

    def _assign(self, targets: list[Value], expression: Expression) -> None:
        for value in (value for value in targets if self._uses[value] or len(targets) == 1):
            title = identifier(self._titles.get(value) or expression.title)
            self._names[value] = self._outputs.get(value) or self._taken.fresh(title)
        self._lines.append(expression.assigned(", ".join(self._names.get(value, "_") for value in targets)))

    def _expression(self, node: Node) -> Expression:
        """A node as an infix operator, a plain call, or one more stage in the pipe of its first argument."""
        callee, arguments = self._call(node)
        arguments = {keyword: with_dims(argument, self._spellings) for keyword, argument in arguments.items()}
        if callee in INFIX:
            return infix(callee, *map(self._operand, arguments.values()))
        first = arguments.pop(next(iter(arguments)))
        start = (self._pending.pop(first, None) if isinstance(first, Value) else None) or self._operand(first)
        texts = [self._operand(arguments.pop(keyword)).source for keyword in _by_position(callee, arguments)]
        texts += [f"{keyword}={self._operand(argument).source}" for keyword, argument in arguments.items()]
        if not isinstance(first, Value):
            return Expression(f"{callee}({', '.join([start.source, *texts])})", title=callee)
        layer = str(arguments.get("name") or "") if node.op.is_layer else ""
        return start.piped(Stage(callee, (*texts,), bool(layer)), layer)

    def _call(self, node: Node) -> tuple[str, Arguments]:
        """What a node calls, and its arguments. It defines the node's cell, if that has one."""
        op, arguments = node.op, node.op.arguments()
        if isinstance(op, Scan):
            callee, keywords = self._define(op.cell)
            arguments = {keywords.get(keyword, keyword): argument for keyword, argument in arguments.items()}
            return callee, arguments | ({"name": node.span.layer} if node.span.layer else {})
        if isinstance(op, Cast) and op.dtype == self._default_float and op.lazy == op.dtype.is_half:
            arguments = {"input": op.input, "dtype": "float"}
        if isinstance(op, Full):
            arguments["dtype"] = None if op.dtype == dtype_for(op.fill_value, self._default_float) else op.dtype
        if owning := _owning(node, self._default_float):
            self._owned |= set(op.operands).difference(leaves((*owning.values(),), Value))
            arguments = owning
        if isinstance(op, Pool) and op.stride == op.kernel_size:
            del arguments["stride"]
        if isinstance(op, Filtering | Pool):
            arguments |= {keyword: _shortened(arguments[keyword]) for keyword in _PER_AXIS if keyword in arguments}
        defaults = {name: each.default for name, each in OPERATIONS[op.name].signature.parameters.items()}
        if self._is_step and OPERATIONS[op.name].in_cell is CellUse.NEEDS_AXIS:
            del defaults["dim"]
        return op.name, {key: each for key, each in arguments.items() if (key, each) not in defaults.items()}

    def _define(self, cell: Cell) -> tuple[str, dict[str, str]]:
        """Writes a cell's definition. Gives its name, and its own names for the keywords of `Scan.arguments`."""
        names, usual = Names(), cell.sequences[0].rank
        for option in _CELL_OPTIONS:
            names.fresh(option)
        dimensions = {name: names.fresh(identifier(name)) for name in cell.dimensions}
        batch = names.fresh("N")
        cell = with_dims(cell, {name: symbol(own) for name, own in dimensions.items()})
        cell = cell if dimensions else cell.with_sizes(lambda size: symbol(batch))
        states = {state.before: names.fresh(state.name) for state in cell.states}
        parameters = {value: names.fresh("x") for value in (*cell.sequences, *cell.shared)}
        labels = {value: label for label, value in cell.graph.inputs.items()}
        weights = {value: names.fresh(identifier(labels[value].removeprefix("weight "))) for value in cell.weights}
        own = {labels[value]: name for value, name in (states | parameters | weights).items()}
        step, moved = cell.graph.transformed(
            lambda node: replace_leaves(node, Input, lambda op: replace(op, label=own[op.label]))
        )
        results = {names.fresh("y"): moved[output] for output in cell.outputs}
        step.outputs = results | {states[each.before]: moved[each.after] for each in cell.states}
        step.conditions, step.measured = {}, [*dimensions.values(), batch]  # so that no value takes these names
        step.named = {name: [moved[v] for v in values if v in moved] for name, values in cell.graph.named.items()}
        inner = _Writer(step, self._default_float, is_step=True)
        inner._cells, inner._definitions = self._cells, self._definitions
        ops = (node.op for node in cell.nodes() if not isinstance(node.op, Input))
        uses_batch = not dimensions and symbols_in((*ops, *(value.shape[1:] for value in states)))
        lines = [f"{batch} = size({parameters[cell.sequences[0]]}, 0)"] if uses_batch else []
        lines += [f"state {name}: {state_type(cell, value)}" for value, name in states.items()]
        lines += [f"weight {name}: {value.type}" for value, name in weights.items()]
        lines += inner.body()

        def declared(value: Value) -> str:
            """A parameter, with its type if without one the checker would take it for the wrong kind."""
            if value in cell.sequences:
                is_clear = value == cell.sequences[0] or value.rank == usual > 1
            else:
                is_clear = not (
                    value.rank == usual + 1 > 2
                    or (value.rank == 2 and value.shape[0] != cell.batch and symbols_in(value.shape[0]))
                )
            return parameters[value] if is_clear else f"{parameters[value]}: {value.type}"

        head = f"({', '.join([*map(declared, parameters), *dimensions.values()])}) -> ({', '.join(results)}) {{"
        if (definition := "\n  ".join([head, *lines]) + "\n}\n") not in self._cells:
            self._cells[definition] = self._definitions.fresh(cell.graph.name)
        groups = {"p": parameters.values(), "d": dimensions.values(), "s": states.values()}
        keywords = {f"{key}{k}": name for key, group in groups.items() for k, name in enumerate(group)}
        return self._cells[definition], keywords

    def _operand(self, argument: object) -> Expression:
        """An argument as an expression with no pipe. It first writes any assignment or declaration that this needs."""
        if isinstance(argument, tuple):
            items = [self._operand(item).source for item in argument]
            if len(text := f"[{', '.join(items)}]") < _LONG_LIST or not any(leaves(argument, Value)):
                return Expression(text)
            name = self._taken.fresh("tensors")
            self._lines += [f"{name} = [", *(f"  {item}," for item in items), "]"]
            return Expression(name)
        if not isinstance(argument, Value):
            return Expression(literal(argument))
        if expression := self._pending.pop(argument, None):
            if flat := expression.nested():
                return flat
            self._assign([argument], expression)
        if argument not in self._names:
            weight = argument.node.op
            assert isinstance(weight, Weight)
            self._names[argument] = variable = self._taken.fresh(identifier(weight.label))
            naming = "" if variable == weight.label else f", name={literal(weight.label)}"
            keyword = "init" if weight.init.explicit else "default"
            init = "" if weight.init == default_for_weight(weight.type) else f", {keyword}={weight.init}"
            frozen = "" if weight.requires_grad else FROZEN
            self._lines.append(f"weight {variable}: {weight.type}{naming}{init}{frozen}")
        return Expression(self._names[argument])


def _by_position(callee: str, arguments: Mapping[str, object]) -> list[str]:
    """The arguments after the first that go by position: those that have no default, and a layer's sizes."""
    found: list[str] = []
    for name in OPERATIONS[callee].positional_parameters[1:] if callee in OPERATIONS else ():
        parameter = OPERATIONS[callee].signature.parameters[name]
        if name not in arguments or not (parameter.default is parameter.empty or name in _SIZES):
            break
        found.append(name)
    return found


def _shortened(per_axis: object) -> object:
    """An argument with a value or a pair for each spatial axis, as one number where they agree."""
    if not isinstance(per_axis, tuple):
        return per_axis
    items = tuple(each[0] if isinstance(each, tuple) and each[0] == each[1] else each for each in per_axis)
    return items[0] if len(set(items)) == 1 and isinstance(items[0], int) else items


def _owning(node: Node, default_float: DType) -> Arguments | None:
    """The arguments with which a layer makes its own weights, if trying them gives the same weights and operation."""
    op, layer = node.op, node.span.layer
    weights = [each for value in op.operands if isinstance(each := value.node.op, Weight)]
    operation = OPERATIONS[op.name]
    if not (layer and weights and "name" in operation.signature.parameters):
        return None

    def is_own(argument: object) -> bool:
        sources = [value.node.op for value in leaves(argument, Value)]
        return bool(sources) and all(isinstance(each, Weight) and each.label.startswith(layer) for each in sources)

    given = op.arguments()
    arguments = {keyword: each for keyword, each in given.items() if keyword != "affine" and not is_own(each)}
    if isinstance(op, Filtering):
        arguments |= {"out": node.types[0].shape[1], "kernel_size": op.kernel}
    if isinstance(op, Linear):
        arguments |= {"out_features": node.types[0].shape[-1]}
    if isinstance(op, Filtering | Linear | Norm) and not op.bias:
        arguments |= {"bias": False}
    if isinstance(op, Norm) and not op.weight:
        arguments |= {"affine": False}
    init = weights[0].init
    arguments |= {"name": layer} | ({"init": replace(init, explicit=False)} if init.explicit else {})
    call = Call(op.name, Graph(""), node.span, default_float, Prefix(), lambda name: None)
    try:
        operation.build(call, **operation.bind((), [*arguments.items()]))
    except Mistake:
        return None
    return arguments if _with_weights(call.nodes[-1].op) == _with_weights(op) else None


def _with_weights(op: Op) -> Op:
    """The operation with each weight's definition in place of its value, to compare with one in another graph."""
    return replace_leaves(op, Value, lambda value: value.node.op if isinstance(value.node.op, Weight) else value)
