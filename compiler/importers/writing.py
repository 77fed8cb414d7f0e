"""Writes a builder as someone would by hand: chains become pipes, and layers own their weights."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.checks import missing_checks
from cgraph.compiler.importers.names import Names, identifier
from cgraph.compiler.ir.printing import INFIX, literal
from cgraph.compiler.ir.types import Array, DType, Number
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.filling import dtype_for

_WIDTH, _SHORT = 116, 56
_COMPARISON, _SUM, _PRODUCT, _ATOM = range(4)
_BINDING = {"add": _SUM, "sub": _SUM} | dict.fromkeys(("mul", "div", "floor_divide", "remainder"), _PRODUCT)


@dataclass(frozen=True)
class _Stage:
    callee: str
    arguments: tuple[str, ...]
    is_layer: bool

    def __str__(self) -> str:
        return f"{self.callee}({', '.join(self.arguments)})" if self.arguments else self.callee


@dataclass(frozen=True)
class _Expression:
    """`source |> stages`. `title` is what to call it if it needs a name."""

    source: str
    binding: int = _ATOM
    stages: tuple[_Stage, ...] = ()
    title: str = ""

    def nested(self) -> "_Expression | None":
        """Without pipes, if that is easy to read."""
        if self.stages[1:] or any(stage.is_layer for stage in self.stages):
            return None
        calls = [f"{stage.callee}({', '.join([self.source, *stage.arguments])})" for stage in self.stages]
        flat = _Expression(calls[0]) if calls else self
        return flat if len(flat.source) <= _SHORT else None

    def within(self, binding: int) -> str:
        return self.source if self.binding >= binding else f"({self.source})"

    def assigned(self, targets: str) -> str:
        """Each of several layers starts a line."""
        if flat := self.nested() if self.stages else self:
            return f"{targets} = {flat.source}"
        lines, layers = [f"{targets} = {self.within(_ATOM)}"], sum(stage.is_layer for stage in self.stages)
        for stage in self.stages:
            if len(lines[-1]) + len(f" |> {stage}") > _WIDTH or (stage.is_layer and layers > 1):
                lines.append(" ")
            lines[-1] += f" |> {stage}"
        return "\n  ".join(lines)


def written(
    builder: ProgramBuilder, name: str, outputs: Mapping[str, Tensor], origin: str
) -> tuple[str, dict[str, Array]]:
    """The program's text and its weights."""
    outputs = {output: builder.unpinned(builder.computed(tensor)) for output, tensor in outputs.items()}
    return _Writer(builder).run(name, outputs, origin)


class _Writer:
    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder, self._lines = builder, list[str]()
        self._names = {tensor: name for name, tensor in builder.inputs.items()}
        self._pending: dict[Tensor, _Expression] = {}
        self._weights, self._weight_names = dict[str, Array](), Names()
        self._layers: dict[tuple[tuple[str, Tensor], ...], str] = {}

    def run(self, name: str, outputs: Mapping[str, Tensor], origin: str) -> tuple[str, dict[str, Array]]:
        self._outputs = {tensor: output for output, tensor in reversed([*outputs.items()])}
        self._uses, steps = Counter(outputs.values()), list[Statement]()
        for step in reversed(self._builder.steps):
            if any(self._uses[result] for result in step.results):
                self._uses.update(step.operands)
                steps.append(step)
        for tensor in (tensor for tensor in self._uses if tensor.parameter is not None):
            self._weight_names.fresh(tensor.label)
        for step in reversed(steps):
            self._write(step)
        for output, tensor in outputs.items():
            if (text := self._operand(tensor).source) != output:
                self._lines.append(f"{output} = {text}")
        inputs = ", ".join(f"{name}: {tensor.value.type}" for name, tensor in self._builder.inputs.items())
        name = identifier(name) + "_" * (identifier(name) in self._builder.cells.values())
        head = f"graph {name}({inputs}) -> ({', '.join(outputs)}) {{"
        head = head.replace(") -> (", ")\n    -> (") if len(head) > _WIDTH else head
        cells = [f"cell {name}{definition}\n" for definition, name in self._builder.cells.items()]

        def program(checks: Iterable[str]) -> str:
            graph = "\n  ".join([head, *checks, *self._lines]) + "\n}\n"
            return "\n".join([f"# Imported from {origin}.", *cells, graph])

        return program(missing_checks(self._builder.conditions.values(), program([]))), self._weights

    def _write(self, step: Statement) -> None:
        expression = self._expression(step)
        used = [result for result in step.results if self._uses[result]]
        first_suffices = step.operation not in OPERATIONS or OPERATIONS[step.operation].first_result_suffices
        targets = used if first_suffices and used == step.results[:1] else step.results
        if len(targets) == 1 and self._uses[targets[0]] == 1 and targets[0] not in self._outputs:
            self._pending[targets[0]] = expression
        else:
            self._assign(targets, expression)

    def _assign(self, targets: list[Tensor], expression: _Expression) -> None:
        for tensor in (tensor for tensor in targets if self._uses[tensor]):
            self._names[tensor] = self._outputs.get(tensor) or self._builder.names.fresh(identifier(expression.title))
        self._lines.append(expression.assigned(", ".join(self._names.get(tensor, "_") for tensor in targets)))

    def _expression(self, step: Statement) -> _Expression:
        if step.operation in INFIX:
            binding = _BINDING.get(step.operation, _COMPARISON)
            left, right = map(self._operand, step.arguments)
            sides = left.within(max(binding, _SUM)), right.within(binding + 1)
            return _Expression(f" {INFIX[step.operation]} ".join(sides), binding, title=step.operation)
        first, *others = step.arguments
        start = self._pending.pop(first, None) if isinstance(first, Tensor) else None
        start, layer = start or self._operand(first), self._layer_name(step)
        keywords = step.keywords | {"name": layer} if layer else step.spelt_out
        texts = [self._operand(each).source for each in others]
        texts += [f"{key}={self._operand(each).source}" for key, each in keywords.items()]
        if not isinstance(first, Tensor):
            return _Expression(f"{step.operation}({', '.join([start.source, *texts])})", title=step.operation)
        is_layer = bool(step.owned) and not step.operation.endswith(("_norm", "prelu"))
        earlier = start.title if any(stage.is_layer for stage in start.stages) else step.operation
        title = layer if layer and is_layer else earlier
        return replace(start, stages=(*start.stages, _Stage(step.operation, (*texts,), is_layer)), title=title)

    def _operand(self, argument: object) -> _Expression:
        if isinstance(argument, tuple):
            return _Expression(f"[{', '.join(self._operand(item).source for item in argument)}]")
        if not isinstance(argument, Tensor):
            return _Expression(str(argument) if isinstance(argument, DType) else literal(argument))
        if expression := self._pending.pop(argument, None):
            if flat := expression.nested():
                return flat
            self._assign([argument], expression)
        if argument not in self._names:
            self._declare(argument)
        return _Expression(self._names[argument])

    def _declare(self, tensor: Tensor) -> None:
        label = tensor.label or "constant"
        self._names[tensor] = variable = self._builder.names.fresh(identifier(label))
        if isinstance(fill := tensor.fill, Number):
            dtype = f", dtype={tensor.dtype}" * (tensor.dtype != dtype_for(fill))
            self._lines.append(f"{variable} = full({list(tensor.shape)}, {literal(fill)}{dtype})")
            return
        name = label if tensor.parameter is not None else self._weight_names.fresh(label)
        self._store(name, tensor)
        self._lines.append(f"weight {variable}: {tensor.value.type}" + f", name={literal(name)}" * (name != variable))

    def _layer_name(self, step: Statement) -> str | None:
        """The name under which a layer can own its weights, if there is one."""
        owned, input = step.owned, step.arguments[0]
        dtype = input.dtype if isinstance(input, Tensor) and input.dtype.is_float else DType.F32
        if not owned or any(tensor.dtype != dtype for tensor in owned.values()):
            return None
        if all(tensor.numbers is not None for tensor in owned.values()):
            if (key := (*owned.items(),)) not in self._layers:
                self._layers[key] = self._weight_names.fresh(step.title, ["", *(f".{suffix}" for suffix in owned)])
            name = self._layers[key]
        else:
            name = next(tensor.label.removesuffix(f".{suffix}") for suffix, tensor in owned.items())
            if any(tensor.parameter is None or tensor.label != f"{name}.{suffix}" for suffix, tensor in owned.items()):
                return None
        for suffix, tensor in owned.items():
            self._store(f"{name}.{suffix}", tensor)
        return name

    def _store(self, name: str, tensor: Tensor) -> None:
        array = tensor.parameter if tensor.known is None else tensor.known
        assert array is not None
        self._weights[name] = array.astype(tensor.dtype.numpy, copy=False)
