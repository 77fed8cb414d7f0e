"""Runs a graph's definition at compile time: blocks are inlined, loops unrolled, and tensor operations recorded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cgraph.compiler.checker import constants, operators
from cgraph.compiler.checker.arguments import Arguments, Piped
from cgraph.compiler.checker.cells import call_cell, state_names
from cgraph.compiler.checker.declared import PLAIN_TYPES, at_precision, check_tensor
from cgraph.compiler.checker.scope import Consequence, Scope, SharingWatch
from cgraph.compiler.checker.step import Keywords, Step
from cgraph.compiler.ir import sizes
from cgraph.compiler.ir.graph import Graph, Input, Value
from cgraph.compiler.ir.initializers import ZEROS, Initializer, default_for
from cgraph.compiler.ir.printing import literal
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops import OPERATIONS, habits
from cgraph.compiler.ops.call import Call, Prefix
from cgraph.compiler.ops.registry import Operation, bind, check_argument
from cgraph.compiler.ops.sequences import with_row_sizes
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import (
    BROKEN,
    Code,
    CompileError,
    Diagnostic,
    Mistake,
    counted,
    misspelt,
    quoted,
    suggest,
    warn,
)
from cgraph.grammar.text import Source, Span

_MAX_STEPS = 1_000_000


class Checker:
    def __init__(self, source: Source, definitions: Mapping[str, syntax.Definition], precision: DType | None) -> None:
        self._source, self._definitions, self._precision = source, definitions, precision
        self._diagnostics: dict[tuple[Span, Code], Diagnostic] = {}
        self._sharing = SharingWatch(source)
        self._surveyed: set[str] = set()
        self._warned: set[Span] = set()
        self._steps = 0

    def check(self, definition: syntax.Definition) -> Graph:
        self._graph, scope = Graph(definition.name), Scope()
        try:
            self._declare_inputs(definition, scope)
            for target, value in zip(definition.results, self._run(definition, scope)):
                with self._reporting(target.span, scope):
                    if value is not BROKEN:
                        check_argument(f"the output `{target.name}`", value, Value)
                        assert isinstance(value, Value)
                        self._graph.outputs[target.name] = value
                        self._graph.remember(target.name, value)
        except RecursionError:
            self._fail(Diagnostic(Code.LIMIT, f"`{definition.name}` is nested too deeply", definition.span))
        if self._diagnostics:
            raise CompileError(self._diagnostics.values(), self._source)
        return self._graph

    def _fail(self, diagnostic: Diagnostic) -> None:
        raise CompileError([*self._diagnostics.values(), diagnostic], self._source) from None

    @contextmanager
    def _reporting(self, span: Span, scope: Scope, defines: Sequence[str] = ()) -> Iterator[None]:
        """Record a mistake and go on. Uses of the names that it left undefined are not reported."""
        try:
            yield
        except (Mistake, Consequence) as failure:
            self._record(failure, span, scope)
            scope.names.update({name: BROKEN for name in defines if name not in constants.LITERALS})

    def _record(self, failure: Mistake | Consequence, span: Span, scope: Scope) -> None:
        for mistake in failure if isinstance(failure, Mistake) else ():
            diagnostic = mistake.diagnostic(span, scope.related())
            self._diagnostics.setdefault((diagnostic.span, diagnostic.code), diagnostic)

    @contextmanager
    def _at(self, span: Span) -> Iterator[None]:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            self._fail(Diagnostic(Code.LIMIT, f"the program unrolls to more than {_MAX_STEPS:,} steps", span))
        try:
            yield
        except Mistake as mistakes:
            for mistake in mistakes:
                mistake.span = mistake.span or span
            raise

    def _builder(self, span: Span, scope: Scope, name: str = "") -> Call:
        def claim(full_name: str) -> None:
            self._sharing.claim(full_name, scope, span)

        return Call(name, self._graph_of(scope), span, self._precision or DType.F32, scope.prefix, claim)

    def _graph_of(self, scope: Scope) -> Graph:
        return scope.step.graph if scope.step else self._graph

    # Definitions and statements

    def _declare_inputs(self, definition: syntax.Definition, scope: Scope) -> None:
        inputs = {parameter.name for parameter in definition.parameters}
        for parameter in definition.parameters:
            for _, name in _named_sizes(parameter):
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

    def _run(self, definition: syntax.Definition, scope: Scope) -> list[object]:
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
        return [scope.names.get(target.name, BROKEN) for target in definition.results]

    def _assign(self, statement: syntax.Assignment, scope: Scope) -> None:
        targets, expression = statement.targets, statement.value
        if len(targets) == 1:
            values = [self._evaluate(expression, scope)]
        else:
            with self._at(expression.span):
                values = self._results(expression, scope)
            if len(values) != len(targets):
                message = f"{len(targets)} names are assigned {counted(len(values), 'result')}"
                raise Mistake(Code.RESULTS, message, "name every result, with `_` for those that you do not need")
        values = [self._declared(target, value, scope) for target, value in zip(targets, values)]
        for target, value in zip(targets, values):
            scope.bind(target.name, value)
            if target.name != "_":
                self._graph_of(scope).remember(scope.path + target.name, value)

    def _weight(self, declaration: syntax.WeightDeclaration, scope: Scope) -> Value:
        declared = self._tensor_type(declaration.annotation, scope)
        declared = replace(declared, dtype=at_precision(declared.dtype, self._precision))
        options = bind("weight", {"init": False, "name": False}, 0, (), self._keywords(declaration.keywords, scope))
        fan_in = sizes.product(declared.shape[1:] or declared.shape)
        default = default_for(fan_in) if isinstance(fan_in, int) and declared.dtype.is_float else ZEROS
        name, init = options.get("name", declaration.name), options.get("init", default)
        check_argument("`name` of a weight", name, str)
        check_argument("`init` of a weight", init, Initializer)
        assert isinstance(name, str) and isinstance(init, Initializer)
        return self._builder(declaration.span, scope).own_weight(name, declared, init)

    def _state(self, declaration: syntax.StateDeclaration, definition: syntax.Definition, scope: Scope) -> Value:
        if definition.kind != "cell" or not scope.step:
            raise Mistake(Code.CELL, f"only a cell has states, and `{definition.name}` is a {definition.kind}")
        if declaration.name in ("_", *(parameter.name for parameter in definition.parameters)):
            raise Mistake(Code.DUPLICATE, f"`{declaration.name}` cannot also name a state of `{definition.name}`")
        shape = self._evaluate(declaration.shape, scope)
        return scope.step.declare(self._builder(declaration.span, scope), declaration.name, shape)

    def _tensor_type(self, annotation: syntax.Annotation, scope: Scope) -> TensorType:
        with self._at(annotation.span):
            if annotation.name not in list(DType):
                message, word = f"`{annotation.name}` is not a tensor type", habits.TYPE_NAMES.get(annotation.name)
                with self._at(annotation.span.first(len(annotation.name))):
                    help = f"the element types are {quoted(DType)}"
                    raise misspelt(Code.UNKNOWN_NAME, message, word or annotation.name, DType, help)
            if annotation.shape is None:
                raise Mistake(Code.DECLARED_TYPE, "a tensor type needs a shape", f"a scalar is `{annotation.name}[]`")
            shape = self._evaluate(annotation.shape, scope)
            check_argument("a shape", shape, tuple[Size, ...])
            assert isinstance(shape, tuple)
            if -1 in shape:
                raise Mistake(Code.SHAPE, "the size `-1` is negative", "name a size that varies, as in `f32[N, 80]`")
            for size in shape:
                self._builder(annotation.span, scope).require_at_least(size, 0, f"the size `{size}` is negative")
            return TensorType(DType(annotation.name), shape)

    def _declared(self, target: syntax.Target, value: object, scope: Scope) -> object:
        annotation = target.annotation
        if annotation is None or value is BROKEN or (value is None and target.default is not None):
            return value
        if annotation.shape is None and annotation.name in PLAIN_TYPES:
            accepted = (
                Size if annotation.name == "int" and isinstance(value, Symbolic) else PLAIN_TYPES[annotation.name]
            )
            check_argument(f"`{target.name}`", value, accepted)
            return value
        declared = self._tensor_type(annotation, scope)
        return check_tensor(self._builder(target.span, scope), target.name, value, declared, self._precision)

    # Expressions

    def _evaluate(self, expression: syntax.Expression, scope: Scope, lenient: bool = False) -> object:
        """If it is `lenient`, it records a mistake and gives `BROKEN`, so that those beside it are found too."""
        try:
            with self._at(expression.span):
                match expression:
                    case syntax.Number(_, value):
                        return operators.within_limits(value)
                    case syntax.Name(_, name):
                        measured = name in self._graph.measured and name not in scope.names
                        return sizes.symbol(name) if measured else scope.lookup(name)
                    case syntax.String(_, parts):
                        return operators.within_limits("".join(self._text(part, scope) for part in parts))
                    case syntax.List(_, items):
                        return tuple(_whole([self._evaluate(item, scope, lenient=True) for item in items]))
                    case syntax.Comprehension(_, item, over):
                        return tuple(self._evaluate(item, inner) for inner in self._iterations(over, scope))
                    case syntax.Index(_, items, index):
                        return _item(self._evaluate(items, scope), self._evaluate(index, scope))
                    case syntax.Conditional(_, then, condition, otherwise):
                        return self._evaluate(
                            then if operators.truth(self._evaluate(condition, scope)) else otherwise, scope
                        )
                    case syntax.Unary(span, spelling, operand):
                        return operators.unary(self._builder(span, scope), spelling, self._evaluate(operand, scope))
                    case syntax.Binary():
                        return self._binary(expression, scope)
                    case syntax.Comparison():
                        return self._comparison(expression, scope)
                return self._results(expression, scope, one=True)[0]
        except (Mistake, Consequence) as failure:
            if not lenient:
                raise
            self._record(failure, expression.span, scope)
            return BROKEN

    def _text(self, part: str | syntax.Expression, scope: Scope) -> str:
        value = part if isinstance(part, str) else self._evaluate(part, scope)
        check_argument("an interpolated value", value, str | float | bool | DType)
        return str(value) if isinstance(value, str) else literal(value)

    def _binary(self, expression: syntax.Binary, scope: Scope) -> object:
        left, spelling = self._evaluate(expression.left, scope, lenient=True), expression.operator
        if spelling in ("and", "or") and not isinstance(_whole([left])[0], Value):
            return self._evaluate(expression.right, scope) if operators.truth(left) == (spelling == "and") else left
        left, right = _whole([left, self._evaluate(expression.right, scope, lenient=True)])
        return operators.binary(self._builder(expression.span, scope), spelling, left, right)

    def _comparison(self, expression: syntax.Comparison, scope: Scope) -> object:
        builder, result = self._builder(expression.span, scope), object()
        pairs = itertools.pairwise(self._evaluate(operand, scope) for operand in expression.operands)
        for spelling, (left, right) in zip(expression.operators, pairs):
            link = operators.binary(builder, spelling, left, right)
            result = operators.binary(builder, "and", result, link) if isinstance(result, Value) else link
            if result is False:
                break
        return result

    def _iterations(self, over: syntax.Range, scope: Scope) -> Iterator[Scope]:
        start, stop = self._evaluate(over.start, scope), self._evaluate(over.stop, scope)
        with self._at(over.span):
            for bound in (start, stop):
                check_argument("the bound of a range", bound, int)
            assert isinstance(start, int) and isinstance(stop, int)
            if stop - start > operators.MAX_LENGTH:
                raise Mistake(Code.LIMIT, f"a range has at most {operators.MAX_LENGTH} steps, found {stop - start}")
        run = object()
        for index in range(start, stop):
            with self._at(over.span):
                inner = scope.iteration(run, over, index)
            yield inner

    # Calls

    def _results(self, expression: syntax.Expression, scope: Scope, one: bool = False) -> list[object]:
        if isinstance(expression, syntax.Call):
            return self._call(expression, None, scope, one)
        if isinstance(expression, syntax.Pipe):
            piped = Piped(self._evaluate(expression.source, scope, lenient=True), expression.source)
            return _whole(self._stages(expression.stages, piped, scope, one))
        return [self._evaluate(expression, scope)]

    def _stages(
        self, stages: Sequence[syntax.Call | syntax.Loop], piped: Piped, scope: Scope, one: bool
    ) -> list[object]:
        """The stages after a mistake are given `BROKEN`, and are checked as far as they can be."""
        results = [piped.value]
        for stage in stages:
            single, results = one or stage is not stages[-1], [BROKEN]
            with self._reporting(stage.span, scope):
                run = self._call if isinstance(stage, syntax.Call) else self._loop
                results = run(stage, piped, scope, single)  # type: ignore[arg-type]
            piped = Piped(results[0])
        return results

    def _loop(self, loop: syntax.Loop, piped: Piped, scope: Scope, one: bool) -> list[object]:
        results, turns = [piped.value], list(self._iterations(loop.range, scope))
        for inner in turns:
            results = self._stages(loop.stages, Piped(results[0]), inner, one or inner is not turns[-1])
            if results[0] is BROKEN:  # every further turn would find the same
                break
        return results

    def _keywords(self, keywords: Sequence[syntax.Keyword], scope: Scope) -> Keywords:
        return [(keyword.name, self._evaluate(keyword.value, scope)) for keyword in keywords]

    def _call(self, call: syntax.Call, piped: Piped | None, scope: Scope, one: bool) -> list[object]:
        with self._at(call.span):
            positional = [
                *([piped.value] if piped else []),
                *(self._evaluate(each, scope, lenient=True) for each in call.arguments),
            ]
            keywords = [(keyword.name, self._evaluate(keyword.value, scope, lenient=True)) for keyword in call.keywords]
            given = Arguments(self._source, call, piped, positional, keywords)
            if not any(call.name in table for table in (self._definitions, OPERATIONS, constants.INITIALIZERS)):
                raise given.unknown([*self._definitions, *OPERATIONS, *constants.INITIALIZERS])
            if call.name not in self._definitions:
                given.expect_no_spread_list()
                self._doubt(given.input_size(scope))
            try:
                results = self._dispatch(call, positional, keywords, scope)
            except Mistake as mistakes:
                for mistake in mistakes:
                    given.locate(mistake, self._parameters(call.name))
                raise
            if not one or len(results) == 1:
                return results
            kind = self._kind(call.name)
            if kind != "cell" and (kind == "block" or not OPERATIONS[call.name].first_result_suffices):
                message = f"`{call.name}` gives {len(results)} results where one is needed"
                raise Mistake(Code.RESULTS, message, "assign them to as many names, as in `a, b = ...`")
            return results[:1]

    def _doubt(self, warning: Diagnostic | None) -> None:
        if warning and warning.span not in self._warned:
            self._warned.add(warning.span)
            warn(warning, self._source)

    def _parameters(self, callee: str) -> list[str]:
        if callee in self._definitions:
            return [parameter.name for parameter in self._definitions[callee].parameters]
        return [*(OPERATIONS[callee].signature.parameters if callee in OPERATIONS else constants.INITIALIZERS[callee])]

    def _kind(self, name: str) -> str | None:
        return self._definitions[name].kind if name in self._definitions else None

    def _dispatch(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        if self._kind(call.name) == "block":
            return self._inline(call, positional, keywords, scope)
        if self._kind(call.name) == "cell":
            return self._scan(call, positional, keywords, scope)
        if call.name in constants.INITIALIZERS:
            _whole([*positional, *dict(keywords).values()])
            return [constants.initializer(call.name, positional, keywords)]
        if call.name not in OPERATIONS:
            raise Mistake(Code.UNKNOWN_NAME, f"`{call.name}` is a graph, and cannot be called", "make it a `block`")
        if call.name in ("minimum", "maximum"):  # which of their two meanings it has is not known
            _whole(positional)
        extents = [size for size in positional if isinstance(size, Size)]
        if call.name in ("minimum", "maximum") and len(extents) == len(positional) == 2 and not keywords:
            return [(sizes.minimum if call.name == "minimum" else sizes.maximum)(*extents)]
        operation = OPERATIONS[call.name]
        bind_arguments = scope.step.bind if scope.step else Operation.bind
        arguments = bind_arguments(operation, positional, keywords)
        _whole([*arguments.values()])
        builder = self._builder(call.span, scope, call.name)
        results = operation.build(builder, **with_row_sizes(builder, arguments))
        return self._of_layer(builder, results if isinstance(results, list) else [results])

    def _of_layer(self, builder: Call, results: Sequence[object]) -> list[object]:
        if builder.called.layer:
            builder.graph.remember(builder.called.layer, results[0])
        return [*results]

    def _inline(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        block = self._definitions[call.name]
        if any(caller.name == call.name for caller in scope.callers):
            raise Mistake(Code.RECURSION, f"the block `{call.name}` calls itself", "repeat a block with `for`")
        required = {parameter.name: parameter.default is None for parameter in block.parameters}
        given = bind(call.name, required | {"name": required.get("name", False)}, len(required), positional, keywords)
        # A block with a parameter called `name` takes over the naming of its layers.
        name = None if "name" in required else given.get("name")
        check_argument(f"`name` of `{call.name}`", _whole([name])[0], str | None)
        if any(value is BROKEN for value in given.values()):
            if call.name in self._surveyed:
                raise Consequence
            self._surveyed.add(call.name)
        prefix = Prefix(scope.prefix.qualify(name)) if isinstance(name, str) else scope.prefix
        path = prefix.text if isinstance(name, str) else scope.path + call.name
        results = self._enter(block, given, replace(scope.entering(call), prefix=prefix, path=f"{path}."))
        self._graph_of(scope).remember(path, results[0])
        return results

    def _scan(self, call: syntax.Call, positional: list[object], keywords: Keywords, scope: Scope) -> list[object]:
        cell = self._definitions[call.name]
        if scope.step:
            raise Mistake(Code.CELL, f"the cell `{call.name}` cannot be used inside a cell", "share code in a `block`")
        if not cell.parameters or len(cell.results) != 1:
            help = "a call also gives its final states; join several outputs with `cat`"
            raise Mistake(Code.CELL, f"the cell `{call.name}` needs an input and exactly one result", help, cell.span)

        def body(step: Step, given: dict[str, object]) -> tuple[object, Mapping[str, object]]:
            inner = replace(scope.entering(call), prefix=Prefix(), loops=(), step=step, path="")
            (result,) = self._enter(cell, given, inner)
            return result, {name: inner.lookup(name) for name in state_names(cell)}

        builder = self._builder(call.span, scope, call.name)
        return self._of_layer(builder, call_cell(builder, cell, positional, keywords, body))

    def _enter(self, definition: syntax.Definition, given: dict[str, object], inner: Scope) -> list[object]:
        names = {parameter.name for parameter in definition.parameters}
        for parameter in definition.parameters:
            if parameter.name not in given and parameter.default is not None:
                given[parameter.name] = self._evaluate(parameter.default, inner)
            value = given[parameter.name]
            inner.bind(parameter.name, value)
            for axis, size in _named_sizes(parameter):
                if size.name in inner.names or size.name in names:
                    continue
                if isinstance(value, Value):
                    inner.bind(size.name, value.shape[axis] if axis < value.rank else sizes.symbol(size.name))
                elif value is BROKEN:
                    inner.bind(size.name, BROKEN)
        for parameter in definition.parameters:
            inner.bind(parameter.name, self._declared(parameter, given[parameter.name], inner))
        return _whole(self._run(definition, inner))


def _whole(values: list[object]) -> list[object]:
    if any(value is BROKEN for value in values):
        raise Consequence
    return values


def _named_sizes(parameter: syntax.Target) -> list[tuple[int, syntax.Name]]:
    """The axes of a parameter's shape that are a bare name, which binds it."""
    shape = parameter.annotation and parameter.annotation.shape
    return [(axis, item) for axis, item in enumerate(shape.items if shape else ()) if isinstance(item, syntax.Name)]


def _with_trailing_init(body: Sequence[syntax.Statement], scope: Scope) -> Iterator[syntax.Statement]:
    """Without its comma, `weight w: f32[4] init=zeros` parses as a declaration and an assignment. Join them again."""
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


def _item(items: object, index: object) -> object:
    if not isinstance(items, tuple):
        help = "take part of a tensor with `slice`" if isinstance(items, Value) else None
        raise Mistake(Code.VALUE, f"only a list can be indexed, found {literal(items)}", help)
    check_argument("an index", index, int)
    assert isinstance(index, int)
    if not -len(items) <= index < len(items):
        raise Mistake(Code.VALUE, f"a list of {counted(len(items), 'item')} has no index {index}")
    return items[index]
