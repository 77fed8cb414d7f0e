"""Prints a `ProgramBuilder` as someone would write it by hand: chains become pipes, and layers own their weights."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.layout import Expression, Stage, graph_head, infix, program_text
from cgraph.compiler.importers.names import Names, identifier
from cgraph.compiler.ir.printing import FROZEN, INFIX, literal
from cgraph.compiler.ir.sizes import Shape, Size, symbol
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.ir.types import Array, DType, Number
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.filling import dtype_for

_CALL_OPTIONS = ("steps", "reverse", "weight", "name")  # which a parameter of the same name would hide


def written(
    builder: ProgramBuilder, name: str, outputs: Mapping[str, Tensor], origin: str, frozen: Container[str] | None = None
) -> tuple[str, dict[str, Array]]:
    """The text and the weights of the program that gives `outputs`. Its first comment names the `origin`.

    If the model says which parameters are `frozen`, training is told to leave those alone, and all constants.
    """
    outputs = {output: builder.unpinned(builder.computed(tensor)) for output, tensor in outputs.items()}
    return _Writer(builder, frozen).program(name, outputs, origin)


@dataclass(frozen=True)
class CellParts:
    """The variables of a builder that holds the statements of a cell, by their roles, and what the cell gives.

    states: the next value of each.
    """

    sequences: Sequence[Tensor]
    shared: Sequence[Tensor]
    weights: Sequence[Tensor]
    states: Mapping[Tensor, Tensor]
    results: Sequence[Tensor]


@dataclass(frozen=True)
class WrittenCell:
    """The `text` that follows a cell's name, its `arguments`, and the names of its `states` and `weights`, in order."""

    text: str
    arguments: tuple[Tensor | Size, ...]
    states: Sequence[str]
    weights: Mapping[str, Tensor]


def written_cell(builder: ProgramBuilder, parts: CellParts) -> WrittenCell:
    return _Writer(builder).cell(parts)


class _Writer:
    """Prints the statements that the outputs depend on. A result with one use is written there, if it reads well."""

    def __init__(self, builder: ProgramBuilder, frozen: Container[str] | None = None) -> None:
        self._builder, self._frozen = builder, frozen
        self._lines: list[str] = []
        self._names = {tensor: name for name, tensor in builder.inputs.items()}
        self._pending: dict[Tensor, Expression] = {}  # results with one use, to be written there
        self._weights: dict[str, Array] = {}
        self._weight_names = Names()
        self._layers: dict[tuple[tuple[str, Tensor], ...], str] = {}  # calls with the same weights share a name

    def program(self, name: str, outputs: Mapping[str, Tensor], origin: str) -> tuple[str, dict[str, Array]]:
        """Writes the graph, with the cells and the header before it, and its checks on sizes."""
        statements = self._body(outputs)
        name = identifier(name)
        cells = self._builder.cells
        if name in cells.texts:
            name += "_"
        head = graph_head(name, {input: each.value.type for input, each in self._builder.inputs.items()}, outputs)
        called = {statement.operation for statement in statements}
        for cell in reversed(cells.texts):  # each is defined after those that it calls
            called.update(cells.callees[cell] if cell in called else ())
        definitions = [f"cell {cell}{text}\n" for cell, text in cells.texts.items() if cell in called]
        measured = {each.keywords["size_name"] for each in statements if "size_name" in each.keywords}
        text = program_text(definitions, head, self._lines, self._builder.conditions.values(), measured)
        return f"# Imported from {origin}.\n{text}", self._weights

    def cell(self, parts: CellParts) -> WrittenCell:
        """Writes a cell. Its states change last, since any statement may read their old values."""
        fresh, first = self._builder.names.fresh, parts.sequences[:1]
        others = [*parts.sequences[1:], *parts.shared]
        # Without an annotation, a tensor of the first one's rank is a sequence.
        typed = [each for each in others if each in parts.shared or not each.rank == first[0].rank > 1]
        shapes = *(each.shape for each in typed), *(each.shape[1:] for each in parts.states)
        for name in (*_dimensions(self._builder.statements, shapes), *_CALL_OPTIONS):
            fresh(name)
        roles = {"h": parts.states, "x": parts.sequences, "shared": parts.shared, "w": parts.weights}
        self._names |= {each: fresh(identifier(each.label or name)) for name, some in roles.items() for each in some}
        afters = {after: fresh(f"next_{self._names[state]}") for state, after in parts.states.items()}
        results = {fresh("y"): each for each in parts.results}
        dims = _dimensions(self._body({name: after for after, name in afters.items()} | results), shapes)
        parameters = [*(self._names[each] for each in first), *(f"{name}: int" for name in dims)]
        parameters += (self._names[each] + (f": {each.value.type}" if each in typed else "") for each in others)
        lines = [f"({', '.join(parameters)}) -> ({', '.join(results)}) {{"]
        for state in parts.states:
            dtype = "" if first and first[0].dtype == state.dtype and state.dtype.is_float else state.dtype
            lines.append(f"state {self._names[state]}: {dtype}{list(state.shape[1:])}")
        lines += (f"weight {self._names[each]}: {each.value.type}" for each in parts.weights)
        lines += [*self._lines, *(f"{self._names[state]} = {afters[after]}" for state, after in parts.states.items())]
        states, weights = [self._names[each] for each in parts.states], {self._names[w]: w for w in parts.weights}
        return WrittenCell("\n  ".join(lines) + "\n}", (*first, *map(symbol, dims), *others), states, weights)

    def _body(self, outputs: Mapping[str, Tensor]) -> list[Statement]:
        """Counts each tensor's uses, and writes in order the statements that are needed, which it gives.

        One that measures a dimension is needed wherever that is, even if its result is not.
        """
        self._outputs = {tensor: output for output, tensor in reversed([*outputs.items()])}
        self._uses = Counter(outputs.values())
        statements: list[Statement] = []
        undefined = set(symbols_in(tuple(each.slack for each in self._builder.conditions.values())))
        for statement in reversed(self._builder.statements):
            is_used = any(self._uses[each] for each in statement.results)
            if is_used or statement.keywords.get("size_name") in undefined:
                if statement.operation == "cond" and not is_used:  # every call would have to suit its branches
                    statement = replace(statement, arguments=statement.arguments[:1] * 3)
                self._uses.update(statement.operands)
                statements.append(statement)
                undefined.update(symbols_in((statement.arguments, *statement.keywords.values())))
                undefined.discard(statement.keywords.get("size_name", ""))
        for tensor in (tensor for tensor in self._uses if tensor.parameter is not None):
            self._weight_names.fresh(tensor.label)
        for statement in reversed(statements):
            self._write(statement)
        for output, tensor in outputs.items():
            if (text := self._operand(tensor).source) != output:
                self._lines.append(f"{output} = {text}")
        return statements

    def _write(self, statement: Statement) -> None:
        """Assigns a statement's results to names, or holds a result with a single use until that is written."""
        expression = self._expression(statement)
        used = [result for result in statement.results if self._uses[result]]
        first_suffices = statement.operation not in OPERATIONS or OPERATIONS[statement.operation].first_result_suffices
        targets = used if first_suffices and used == statement.results[:1] else statement.results
        is_inline = len(targets) == 1 and self._uses[targets[0]] == 1 and "size_name" not in statement.keywords
        if is_inline and targets[0] not in self._outputs:
            self._pending[targets[0]] = expression
        else:
            self._assign(targets, expression)

    def _assign(self, targets: list[Tensor], expression: Expression) -> None:
        for tensor in (tensor for tensor in targets if self._uses[tensor]):
            self._names[tensor] = self._outputs.get(tensor) or self._builder.names.fresh(identifier(expression.title))
        self._lines.append(expression.assigned(", ".join(self._names.get(tensor, "_") for tensor in targets)))

    def _expression(self, statement: Statement) -> Expression:
        """A statement as an infix operator, a plain call, or one more stage in the pipe of its first argument."""
        if statement.operation in INFIX:
            return infix(statement.operation, *map(self._operand, statement.arguments))
        first, *others = statement.arguments or [None]
        start = self._pending.pop(first, None) if isinstance(first, Tensor) else None
        start = start or self._operand(first)
        layer = self._layer_name(statement)
        keywords = statement.keywords | {"name": layer} if layer else statement.spelt_out
        texts = [self._operand(each).source for each in others]
        texts += [f"{key}={self._operand(each).source}" for key, each in keywords.items()]
        if not isinstance(first, Tensor):
            texts = [start.source, *texts] if statement.arguments else texts
            return Expression(f"{statement.operation}({', '.join(texts)})", title=statement.operation)
        is_layer = bool(statement.owned) and not statement.operation.endswith(("_norm", "prelu"))
        return start.piped(Stage(statement.operation, (*texts,), is_layer), layer if is_layer else None)

    def _operand(self, argument: object) -> Expression:
        """An argument as an expression with no pipe. It first writes any assignment or declaration that this needs."""
        if isinstance(argument, tuple):
            return Expression(f"[{', '.join(self._operand(item).source for item in argument)}]")
        if not isinstance(argument, Tensor):
            return Expression(str(argument) if isinstance(argument, DType) else literal(argument))
        if expression := self._pending.pop(argument, None):
            if flat := expression.nested():
                return flat
            self._assign([argument], expression)
        if argument not in self._names:
            self._declare(argument)
        return Expression(self._names[argument])

    def _declare(self, tensor: Tensor) -> None:
        """Names a constant or a parameter: as `full` if it is a constant of one value, and otherwise as a `weight`."""
        label = tensor.label or "constant"
        self._names[tensor] = variable = self._builder.names.fresh(identifier(label))
        if isinstance(fill := tensor.fill, Number):
            dtype = "" if tensor.dtype == dtype_for(fill) else f", dtype={tensor.dtype}"
            self._lines.append(f"{variable} = full({list(tensor.shape)}, {literal(fill)}{dtype})")
            return
        name = label if tensor.parameter is not None else self._weight_names.fresh(label)
        self._store(name, tensor)
        self._write_weight(variable, name, tensor)

    def _write_weight(self, variable: str, name: str, tensor: Tensor) -> None:
        naming = "" if name == variable else f", name={literal(name)}"
        frozen = FROZEN if self._is_frozen(tensor) else ""
        self._lines.append(f"weight {variable}: {tensor.value.type}{naming}{frozen}")

    def _is_frozen(self, tensor: Tensor) -> bool:
        if self._frozen is None or not tensor.dtype.is_float:
            return False
        return tensor.parameter is None or tensor.label in self._frozen

    def _layer_name(self, statement: Statement) -> str | None:
        """The name under which a layer can own its weights, if there is one. The weights are then stored under it."""
        owned, input = statement.owned, next(iter(statement.arguments), None)
        dtype = input.dtype if isinstance(input, Tensor) and input.dtype.is_float else DType.F32
        if not owned or any(tensor.dtype != dtype for tensor in owned.values()):
            return None
        if all(tensor.numbers is not None for tensor in owned.values()):
            if (key := (*owned.items(),)) not in self._layers:
                self._layers[key] = self._weight_names.fresh(statement.title, ["", *(f".{suffix}" for suffix in owned)])
            name = self._layers[key]
        else:
            name = next(tensor.label.removesuffix(f".{suffix}") for suffix, tensor in owned.items())
            if any(tensor.parameter is None or tensor.label != f"{name}.{suffix}" for suffix, tensor in owned.items()):
                return None
        for suffix, tensor in owned.items():
            own = f"{name}.{suffix}"
            # A layer shares a weight that is declared before it. A norm's statistics get no gradient anyway.
            if self._is_frozen(tensor) and own not in self._weights and not suffix.startswith("running_"):
                self._write_weight(self._builder.names.fresh(identifier(own)), own, tensor)
            self._store(own, tensor)
        return name

    def _store(self, name: str, tensor: Tensor) -> None:
        array = tensor.parameter if tensor.known is None else tensor.known
        assert array is not None
        self._weights[name] = array.astype(tensor.dtype.numpy, copy=False)


def _dimensions(statements: Sequence[Statement], shapes: tuple[Shape, ...]) -> list[str]:
    """Those that the statements or the shapes spell. A cell takes them as parameters."""
    return symbols_in((*((each.arguments, *each.keywords.values()) for each in statements), shapes))
