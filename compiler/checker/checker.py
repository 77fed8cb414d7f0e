"""Runs a graph's definition at compile time: blocks are inlined, loops unrolled, and tensor operations recorded."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from cgraph.compiler.checker import constants
from cgraph.compiler.checker.arguments import Arguments, Piped
from cgraph.compiler.checker.budget import Budget, Excess
from cgraph.compiler.checker.cell_body import CellBody, Keywords
from cgraph.compiler.checker.cells import call_cell, positional_parameters, state_names
from cgraph.compiler.checker.declared import PLAIN_TYPES, at_precision, check_tensor
from cgraph.compiler.checker.evaluator import Evaluator
from cgraph.compiler.checker.scope import Consequence, Scope, SharingWatch, unpoisoned
from cgraph.compiler.checker.unroll_estimate import UnrollEstimate
from cgraph.compiler.ir import sizes
from cgraph.compiler.ir.branches import confine_conditions, has_branches
from cgraph.compiler.ir.graph import Graph, Input, Value, expect_few_axes
from cgraph.compiler.ir.initializers import Initializer, default_for_weight
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops import suggestions
from cgraph.compiler.ops.call import Call, Prefix
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.registry import Operation, bind, check_argument
from cgraph.compiler.ops.sequences import with_row_sizes
from cgraph.grammar import limits, syntax
from cgraph.grammar.diagnostics import (
    POISON,
    Code,
    CompileError,
    Diagnostic,
    Mistake,
    blaming,
    counted,
    located,
    misspelt,
    quoted,
    suggest,
    warn,
)
from cgraph.grammar.text import Source, Span


class Checker(Evaluator):
    """Evaluates one graph's definition, and builds its typed IR. It goes on after a mistake, to report several.

    precision: the float type that replaces those declared for inputs and weights, if any.
    narrowed: collects the names of the declared weights that `precision` makes halves.
    spared: the names of those that stay in f32 all the same. `program.check` finds them by a first check.
    trusted: the conditions that every call has to meet, if a first check found others that lie in branches.
    """

    def __init__(
        self,
        source: Source,
        definitions: Mapping[str, syntax.Definition],
        precision: DType | None,
        spared: Collection[str] = (),
        trusted: Container[tuple[Size, bool]] | None = None,
    ) -> None:
        super().__init__(definitions, Budget())
        self._source, self._precision, self._spared, self._trusted = source, precision, spared, trusted
        self._is_first = not spared and trusted is None  # a second check would only repeat the warnings
        self.narrowed: set[str] = set()
        self._estimate = UnrollEstimate(definitions, self._budget)
        self._diagnostics: dict[tuple[Span, Code], Diagnostic] = {}
        self._mistakes = 0
        self._sharing = SharingWatch(source)
        self._surveyed: set[str] = set()  # blocks that were checked with a poisoned argument, which once is enough
        self._warned: set[Span] = set()

    def check(self, definition: syntax.Definition) -> Graph:
        """The graph that `definition` describes. Raises a `CompileError` with every mistake found."""
        self._graph, scope = Graph(definition.name), Scope()
        self._graph.trusted = self._trusted
        try:
            with closing(self._budget):
                self._declare_inputs(definition, scope)
                self._declare_outputs(definition, self._run(definition, scope), scope)
            if has_branches(self._graph):
                with self._reporting(definition.span, scope):
                    confine_conditions(self._graph)
        except Excess as excess:
            self._diagnostics[excess.span, Code.LIMIT] = Diagnostic(Code.LIMIT, excess.message, excess.span)
        if self._diagnostics:
            raise CompileError(self._diagnostics.values(), self._source)
        return self._graph

    @contextmanager
    def _reporting(self, span: Span, scope: Scope, defines: Sequence[str] = ()) -> Iterator[None]:
        """Records a mistake raised within, and goes on.

        The names that the code `defines` become `POISON`, so that their uses are not reported.
        """
        try:
            yield
        except (Mistake, Consequence) as failure:
            self._record(failure, span, scope)
            scope.names.update({name: POISON for name in defines if name not in constants.LITERALS})

    def _record(self, failure: Mistake | Consequence, span: Span, scope: Scope) -> None:
        if isinstance(failure, Consequence):
            return
        for mistake in failure:
            diagnostic = mistake.diagnostic(span, scope.related())
            self._diagnostics.setdefault((diagnostic.span, diagnostic.code), diagnostic)
            self._mistakes += 1
            if self._mistakes == limits.MISTAKES:
                raise CompileError(self._diagnostics.values(), self._source) from None

    def _builder(self, span: Span, scope: Scope, name: str = "") -> Call:
        def claim(full_name: str) -> None:
            self._budget.handle(span, full_name)
            if self._is_first:
                self._sharing.claim(full_name, scope, span)

        default_float = self._precision or DType.F32
        return Call(name, self._graph_of(scope), span, default_float, scope.prefix, claim, self._budget.operation)

    def _lookup(self, name: str, scope: Scope) -> object:
        return sizes.symbol(name) if name in self._graph.measured and name not in scope.names else scope.lookup(name)

    def _graph_of(self, scope: Scope) -> Graph:
        return scope.cell_body.graph if scope.cell_body else self._graph

    # Definitions and statements

    def _declare_inputs(self, definition: syntax.Definition, scope: Scope) -> None:
        """Binds the symbolic dimensions that the parameters name, and then adds an input for each parameter."""
        inputs = {parameter.name for parameter in definition.parameters}
        for parameter in definition.parameters:
            for _, name in parameter.named_sizes:
                with self._reporting(name.span, scope):
                    if name.name in inputs:
                        raise Mistake(Code.DUPLICATE, f"`{name.name}` names both an input and a dimension")
                    scope.bind(name.name, sizes.symbol(name.name))
        for parameter in definition.parameters:
            with self._reporting(parameter.span, scope, [parameter.name]):
                if parameter.annotation is None or parameter.default is not None:
                    message = f"the input `{parameter.name}` needs a type, and takes no default"
                    raise Mistake(Code.DECLARED_TYPE, message, f"write it like `{parameter.name}: f32[N, 80]`")
                declared = self._tensor_type(parameter.annotation, scope)
                declared = replace(declared, dtype=at_precision(declared.dtype, self._precision))
                scope.bind(parameter.name, self._builder(parameter.span, scope).emit(Input(parameter.name, declared)))
                self._graph.remember(parameter.name, scope.names.get(parameter.name))

    def _declare_outputs(self, definition: syntax.Definition, values: list[object], scope: Scope) -> None:
        for target, value in zip(definition.results, values):
            with self._reporting(target.span, scope):
                if value is not POISON:
                    check_argument(f"the output `{target.name}`", value, Value)
                    assert isinstance(value, Value)
                    self._graph.outputs[target.name] = value
                    self._graph.remember(target.name, value)

    def _run(self, definition: syntax.Definition, scope: Scope) -> list[object]:
        """Executes a definition's body. Returns its results, with `POISON` for any that failed."""
        on_entry = replace(scope, names=scope.names.copy())
        for statement in _with_trailing_init(definition.body, scope):
            if isinstance(statement, syntax.WeightDeclaration):
                with self._reporting(statement.span, scope, [statement.name]):
                    scope.bind(statement.name, self._weight(statement, scope))
            elif isinstance(statement, syntax.StateDeclaration):
                with self._reporting(statement.span, scope, [statement.name]):
                    scope.bind(statement.name, self._state(statement, definition, scope))
            else:
                with self._reporting(statement.span, scope, [target.name for target in statement.targets]):
                    self._assign(statement, scope)
        for target in definition.results:
            with self._reporting(target.span, scope, [target.name]):
                if target.name not in scope.names:
                    message = f"`{definition.name}` never assigns its result `{target.name}`"
                    raise Mistake(Code.UNKNOWN_NAME, message, suggest(target.name, scope.names))
                scope.bind(target.name, self._declared(target, scope.lookup(target.name), on_entry))
        return [scope.names.get(target.name, POISON) for target in definition.results]

    def _assign(self, statement: syntax.Assignment, scope: Scope) -> None:
        targets, expression = statement.targets, statement.value
        if len(targets) == 1:
            values = [self._evaluate(expression, scope)]
        else:
            with located(expression.span):
                values = self._budget.deeper(expression.span, self._results, expression, scope, False)
            if len(values) != len(targets):
                message = f"{len(targets)} names are assigned {counted(len(values), 'result')}"
                raise Mistake(Code.RESULTS, message, "name every result, with `_` for those that you do not need")
        values = [self._declared(target, value, scope) for target, value in zip(targets, values)]
        for target, value in zip(targets, values):
            scope.bind(target.name, value)
            if target.name != "_":
                self._budget.handle(target.span, scope.path)
                self._graph_of(scope).remember(scope.path + target.name, value)

    def _weight(self, declaration: syntax.WeightDeclaration, scope: Scope) -> Value:
        """Adds the weight that a `weight` statement declares."""
        written = self._tensor_type(declaration.annotation, scope)
        declared = replace(written, dtype=at_precision(written.dtype, self._precision))
        keywords = [(keyword.name, self._evaluate(keyword.value, scope)) for keyword in declaration.keywords]
        options = bind("weight", dict.fromkeys(("init", "default", "name", "requires_grad"), False), 0, (), keywords)
        name = options.get("name", declaration.name)
        keyword = "init" if "init" in options else "default"
        init = options.get(keyword, default_for_weight(declared))
        check_argument("`name` of a weight", name, str)
        check_argument(f"`{keyword}` of a weight", init, Initializer)
        check_argument("`requires_grad` of a weight", trains := options.get("requires_grad", True), bool)
        assert isinstance(name, str) and isinstance(init, Initializer) and isinstance(trains, bool)
        init = replace(init, explicit=keyword == "init")
        builder = self._builder(declaration.span, scope)
        if declared.dtype.is_half and not (written.dtype.is_half or scope.cell_body):
            self.narrowed.add(full_name := scope.prefix.qualify(name))
            if full_name in self._spared:
                weight = builder.own_weight(name, replace(declared, dtype=DType.F32), init, trains)
                return converted(builder, weight, declared.dtype, lazy=True)
        return builder.own_weight(name, declared, init, trains)

    def _state(self, declaration: syntax.StateDeclaration, definition: syntax.Definition, scope: Scope) -> Value:
        """Adds the state that a `state` statement declares."""
        if definition.kind != "cell" or not scope.cell_body:
            raise Mistake(Code.CELL, f"only a cell has states, and `{definition.name}` is a {definition.kind}")
        if declaration.name in ("_", *(parameter.name for parameter in definition.parameters)):
            raise Mistake(Code.DUPLICATE, f"`{declaration.name}` cannot also name a state of `{definition.name}`")
        if isinstance(written := declaration.type, syntax.Annotation):
            type = self._tensor_type(written, scope)
            type = replace(type, dtype=at_precision(type.dtype, self._precision))
        else:
            type = self._tensor_type(syntax.Annotation(written.span, scope.cell_body.dtype, written), scope)
        return scope.cell_body.declare(self._builder(declaration.span, scope), declaration.name, type)

    def _tensor_type(self, annotation: syntax.Annotation, scope: Scope, is_new: bool = True) -> TensorType:
        """Evaluates an annotation such as `f32[N, 80]`. If it `is_new`, no operation has checked its sizes."""
        with located(annotation.span):
            if annotation.name not in list(DType):
                message, word = f"`{annotation.name}` is not a tensor type", suggestions.TYPE_NAMES.get(annotation.name)
                with located(annotation.span.first(len(annotation.name))):
                    help = f"the element types are {quoted(DType)}"
                    raise misspelt(Code.UNKNOWN_NAME, message, word or annotation.name, DType, help)
            if annotation.shape is None:
                raise Mistake(Code.DECLARED_TYPE, "a tensor type needs a shape", f"a scalar is `{annotation.name}[]`")
            shape = self._evaluate(annotation.shape, scope)
            check_argument("a shape", shape, tuple[Size, ...])
            assert isinstance(shape, tuple)
            expect_few_axes(shape)
            if -1 in shape:
                raise Mistake(Code.SHAPE, "the size `-1` is negative", "name a size that varies, as in `f32[N, 80]`")
            for size in (size for size in shape if is_new or sizes.nonnegative(-size - 1)):
                self._builder(annotation.span, scope).require_at_least(size, 0, f"the size `{size}` is negative")
            return TensorType(DType(annotation.name), shape)

    def _declared(self, target: syntax.Target, value: object, scope: Scope) -> object:
        """Checks `value` against the type that its target declares, if any. Returns the value to bind."""
        annotation = target.annotation
        if annotation is None or value is POISON or (value is None and target.default is not None):
            return value
        if annotation.shape is None and annotation.name in PLAIN_TYPES:
            is_size = annotation.name == "int" and isinstance(value, Symbolic)
            check_argument(f"`{target.name}`", value, Size if is_size else PLAIN_TYPES[annotation.name])
            return value
        declared = self._tensor_type(annotation, scope, is_new=False)
        return check_tensor(self._builder(target.span, scope), target.name, value, declared, self._precision)

    # Loops and calls

    def _is_uncounted(self, scope: Scope) -> bool:
        """Whether the steps of a loop or block here have yet to be counted ahead by the `UnrollEstimate`.

        An earlier count covers all that lies in a loop or a `counted` block, but only as far as the first mistake.
        """
        return not (scope.loops or scope.counted) or bool(self._diagnostics)

    def _loop(self, loop: syntax.Loop, piped: Piped, scope: Scope, one: bool) -> list[object]:
        if piped.value is not POISON and self._is_uncounted(scope):
            self._estimate.check_loop(loop, scope)
        return super()._loop(loop, piped, scope, one)

    def _comprehension(self, comprehension: syntax.Comprehension, scope: Scope) -> object:
        if self._is_uncounted(scope):
            self._estimate.check_loop(comprehension, scope)
        return super()._comprehension(comprehension, scope)

    def _call(self, call: syntax.Call, piped: Piped | None, scope: Scope, one: bool) -> list[object]:
        """Evaluates a call's arguments, makes the call, and locates any mistake in it within the call's text."""
        with located(call.span):
            positional, keywords = self._arguments(call, piped, scope)
            given = Arguments(self._source, call, piped, positional, keywords)
            if not any(call.name in table for table in (self._definitions, OPERATIONS, constants.INITIALIZERS)):
                raise given.unknown([*self._definitions, *OPERATIONS, *constants.INITIALIZERS])
            if call.name not in self._definitions:
                given.expect_no_spread_list()
                self._warn_once(given.input_size_warning(scope))
            try:
                results = self._dispatch(call, positional, keywords, scope)
            except Mistake as mistakes:
                for mistake in mistakes:
                    given.locate(mistake, *self._parameters(call.name))
                raise
            if not one or len(results) == 1:
                return results
            kind = self._kind(call.name)
            if kind != "cell" and (kind == "block" or not OPERATIONS[call.name].first_result_suffices):
                message = f"`{call.name}` gives {len(results)} results where one is needed"
                raise Mistake(Code.RESULTS, message, "assign them to as many names, as in `a, b = ...`")
            return results[:1]

    def _warn_once(self, warning: Diagnostic | None) -> None:
        if warning and warning.span not in self._warned and self._is_first:
            self._warned.add(warning.span)
            warn(warning, self._source)

    def _parameters(self, callee: str) -> tuple[list[str], Mapping[str, str]]:
        """The parameters that a callee takes by position, and the aliases of its parameters."""
        if self._kind(callee) == "cell":
            return positional_parameters(self._definitions[callee]), {}
        if callee in self._definitions:
            return [parameter.name for parameter in self._definitions[callee].parameters], {}
        if callee in OPERATIONS:
            return OPERATIONS[callee].positional_parameters, OPERATIONS[callee].aliases
        return list(constants.INITIALIZERS[callee]), {}

    def _kind(self, name: str) -> str | None:
        return self._definitions[name].kind if name in self._definitions else None

    def _dispatch(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        """Calls a block, a cell, an initializer or an operation, and returns its results."""
        if self._kind(call.name) == "block":
            return self._inline(call, positional, keywords, scope)
        if self._kind(call.name) == "cell":
            return self._scan(call, positional, keywords, scope)
        if call.name in constants.INITIALIZERS:
            unpoisoned([*positional, *dict(keywords).values()])
            return [constants.initializer(call.name, positional, keywords)]
        if call.name not in OPERATIONS:
            raise Mistake(Code.UNKNOWN_NAME, f"`{call.name}` is a graph, and cannot be called", "make it a `block`")
        if call.name in ("minimum", "maximum"):  # they take sizes or tensors, and `POISON` could be either
            unpoisoned(positional)
        extents = [size for size in positional if isinstance(size, Size)]
        if call.name in ("minimum", "maximum") and len(extents) == len(positional) == 2 and not keywords:
            return [(sizes.minimum if call.name == "minimum" else sizes.maximum)(*extents)]
        operation = OPERATIONS[call.name]
        bind_arguments = scope.cell_body.bind if scope.cell_body else Operation.bind
        arguments = bind_arguments(operation, positional, keywords)
        unpoisoned([*arguments.values()])
        builder = self._builder(call.span, scope, call.name)
        results = operation.build(builder, **with_row_sizes(builder, arguments))
        return self._remember_layer(builder, results if isinstance(results, list) else [results])

    def _remember_layer(self, builder: Call, results: Sequence[object]) -> list[object]:
        """Names a call's first result after its layer, if it has one, so that it can be fetched. Returns them all."""
        if builder.called.layer:
            builder.graph.remember(builder.called.layer, results[0])
        return [*results]

    def _inline(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        """Calls a block, by running its body in a scope of its own."""
        block = self._definitions[call.name]
        if any(caller.name == call.name for caller in scope.callers):
            raise Mistake(Code.RECURSION, f"the block `{call.name}` calls itself", "repeat a block with `for`")
        required = {parameter.name: parameter.default is None for parameter in block.parameters}
        given = bind(call.name, required | {"name": required.get("name", False)}, len(required), positional, keywords)
        # A block with a parameter called `name` takes over the naming of its layers.
        name = None if "name" in required else given.get("name")
        check_argument(f"`name` of `{call.name}`", unpoisoned([name])[0], str | None, "name")
        counted_ahead = scope.counted
        if any(value is POISON for value in given.values()):
            if call.name in self._surveyed:
                raise Consequence
            self._surveyed.add(call.name)
        elif self._is_uncounted(scope):
            counted_ahead = self._estimate.check_block(call, given, scope)
        prefix = Prefix(scope.prefix.qualify(name)) if isinstance(name, str) else scope.prefix
        path = prefix.text if isinstance(name, str) else scope.path + call.name
        inner = replace(scope.entering(call), prefix=prefix, path=f"{path}.", counted=counted_ahead)
        results = self._enter(block, given, inner)
        self._graph_of(scope).remember(path, results[0])
        return results

    def _scan(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        """Calls a cell, which makes a recurrent layer."""
        cell = self._definitions[call.name]
        if any(caller.name == call.name for caller in scope.callers):
            raise Mistake(Code.RECURSION, f"the cell `{call.name}` calls itself")

        def check_body(cell_body: CellBody, given: dict[str, object]) -> tuple[list[object], Mapping[str, object]]:
            inner = replace(scope.entering(call), prefix=Prefix(), loops=(), cell_body=cell_body, path="")
            return self._enter(cell, given, inner), {name: inner.lookup(name) for name in state_names(cell)}

        builder = self._builder(call.span, scope, call.name)
        return self._remember_layer(builder, call_cell(builder, cell, positional, keywords, check_body))

    def _enter(self, definition: syntax.Definition, given: dict[str, object], inner: Scope) -> list[object]:
        """Binds a block's or cell's parameters, and the dimensions that their types name, and runs its body."""
        names = {parameter.name for parameter in definition.parameters}
        for parameter in definition.parameters:
            if parameter.name not in given and parameter.default is not None:
                given[parameter.name] = self._evaluate(parameter.default, inner)
            value = given[parameter.name]
            with blaming(parameter.name):
                inner.bind(parameter.name, value)
            for axis, size in parameter.named_sizes:
                if size.name in inner.names or size.name in names:
                    continue
                if isinstance(value, Value):
                    inner.bind(size.name, value.shape[axis] if axis < value.rank else sizes.symbol(size.name))
                elif value is POISON:
                    inner.bind(size.name, POISON)
        for parameter in definition.parameters:
            with blaming(parameter.name):
                inner.bind(parameter.name, self._declared(parameter, given[parameter.name], inner))
        return unpoisoned(self._run(definition, inner))


def _with_trailing_init(body: Sequence[syntax.Statement], scope: Scope) -> Iterator[syntax.Statement]:
    """The statements of a body, with an `init=` that lacks its comma joined to the weight before it.

    `weight w: f32[4] init=zeros` parses as a declaration and an assignment.
    """
    statements = list(body)[::-1]
    while statements:
        statement = statements.pop()
        match statement, statements[-1:]:
            case syntax.WeightDeclaration(), [
                syntax.Assignment(
                    span, (syntax.Target(_, "init"),), syntax.Name(name=name) | syntax.Call(name=name) as value
                )
            ] if name in constants.INITIALIZERS or isinstance(scope.names.get(name), Initializer):
                statements[-1] = replace(statement, keywords=(*statement.keywords, syntax.Keyword(span, "init", value)))
            case _:
                yield statement
