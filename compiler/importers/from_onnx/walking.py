"""Converts a graph's nodes in order, and goes on past those that are refused, so that one error can name them all."""

import functools
import inspect
from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

import networkx as nx
import onnx

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import load_families
from cgraph.compiler.importers.from_onnx import converters
from cgraph.compiler.importers.from_onnx.converters import arithmetic
from cgraph.compiler.importers.from_onnx.node import CONVERTERS, OnnxNode
from cgraph.compiler.importers.from_onnx.tensors import attribute_value, constant, is_widened, label
from cgraph.compiler.importers.maths import sizes_in
from cgraph.compiler.importers.refusals import MALFORMED, Refusals, expect, refusal
from cgraph.compiler.importers.squeezes import Squeezes
from cgraph.grammar.diagnostics import POISON, Mistake

load_families(converters)

# What may take a widened integer: operators that move it, whose results are widened too, and those that only read it.
_MOVING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather"}
_READING = {"Cast", "Shape", "Size", "Pow", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_ON_SEQUENCES = {"Identity", "SequenceAt", "ConcatFromSequence"}
# Runtimes disagree on what any value but 0 and 1 means.
_FLAGS = {"keepdims", "noop_with_empty_axes", "select_last_index", "allowzero", "new_axis", "fmod", "onesided"}
_FLAGS |= {"ceil_mode", "count_include_pad", "layout", "input_forget"}
_signature = functools.cache(inspect.signature)


class Walker:
    """Converts the nodes of a graph, and of its branches, into statements of a `ProgramBuilder`.

    A name's value is a `Tensor`, a tuple for a sequence, a `TensorProto` that is still unread, or `POISON` after a
    refusal.

    refusals: the nodes that could not be converted.
    place: the name of the node that it has reached.
    """

    def __init__(self, builder: ProgramBuilder, opset: int) -> None:
        self._builder, self._opset = builder, opset
        self.refusals = Refusals()
        self.place = ""
        self._values: ChainMap[str, Any] = ChainMap()  # a scope for each branch that has been entered
        self._widened: set[str] = set()
        self._squeezes = Squeezes(builder)
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}

    def define(self, name: str, value: Any, widened: bool = False) -> None:
        """Gives a name its value. A `widened` one is an unsigned or small integer, held in a wider type."""
        self._values[name] = value
        if widened:
            self._widened.add(name)
        else:
            self._widened.discard(name)

    def run(self, graph: Any) -> list[Any]:
        """Converts a graph, and gives its outputs. It ignores their declared types, which exporters often get wrong."""
        self._values = self._values.new_child()
        try:
            for tensor in graph.initializer:
                self.define(tensor.name, tensor, is_widened(tensor.data_type))
            nodes = _needed(graph)
            readers = Counter([*(each.name for each in graph.output), *(n for node in nodes for n in _reads(node))])
            for node in nodes:
                self._visit(node, readers)
            return [self._value(each.name) for each in graph.output]
        finally:
            self._values = self._values.parents

    def _value(self, name: str) -> Any:
        """The value of a name.

        A constant is read when it is first used, so that a quantised model is refused for its operators.
        """
        expect(name in self._values, f"nothing gives the tensor `{name}`")
        if isinstance(self._values[name], onnx.TensorProto):
            self._values[name] = constant(self._builder, self._values[name], name)
        return self._values[name]

    def _visit(self, node: Any, readers: Counter[str]) -> None:
        """Converts one node, or notes why it is refused, and defines its outputs. `readers` counts each name's uses."""
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        self.place = place = node.name or next(filter(None, node.output))
        widened = not self._widened.isdisjoint(node.input)
        results: list[Any] = []
        try:
            if kind not in (*CONVERTERS, "If", "Constant"):
                self.refusals.add(kind, place)
            elif kind == "If" or not any(self._values.get(name) is POISON for name in node.input):
                expect(not widened or kind in _MOVING | _READING, "it works on unsigned or small integers")
                results = self._convert(node, readers)
                for position, name in enumerate(node.output[len(results) :], len(results)):
                    expect(not readers[name] or not name, f"its output {position + 1} is not supported")
        except Mistake as mistake:
            self.refusals.add(kind, place, mistake.message)
        except MALFORMED as error:
            self.refusals.add(kind, place, f"the node is malformed ({error})")
        for position, name in enumerate(node.output):
            result: Any = results[position] if position < len(results) else POISON
            is_constant = isinstance(result, onnx.TensorProto)
            if name:
                self.define(name, result, is_widened(result.data_type) if is_constant else widened and kind in _MOVING)

    def _convert(self, node: Any, readers: Counter[str]) -> list[Any]:
        """Checks a node's inputs and attributes, and gives the results of its converter."""
        inputs: list[Any] = [self._value(name) if name else None for name in node.input]
        attributes = {each.name: attribute_value(each) for each in node.attribute}
        sequences = [each for each in inputs if isinstance(each, tuple)]
        expect(not sequences or node.op_type in _ON_SEQUENCES, "it is given a sequence, and not a tensor")
        if node.op_type == "If":
            return self._choose(*inputs, **attributes)
        if node.op_type == "Constant":
            return [_constant_tensor(attributes)]
        self._check(node)
        converter = CONVERTERS[node.op_type]
        for name, value in attributes.items():
            expect(name in _signature(converter).parameters, f"its attribute `{name}` is not supported")
            if name in _FLAGS:
                expect(value in (0, 1), f"its attribute `{name}` must be 0 or 1, found {value}")
        sole_reader = [readers[name] == 1 for name in node.input]
        outputs = len([*filter(None, node.output)]) if node.op_type != "Split" else len(node.output)
        onnx_node = OnnxNode(self._builder, node.op_type, self._opset, _title(node, inputs), outputs, sole_reader)
        results = converter(onnx_node, *inputs, **attributes)
        if node.op_type != "Reshape" or 0 in sizes_in(inputs[1], "the shape"):
            by_weights = node.op_type in ("MatMul", "Gemm") and inputs[1].numbers is not None and inputs[1].rank == 2
            from_the_end = by_weights or node.op_type in arithmetic.POINTWISE
            self._squeezes.read(dict(zip(node.input, inputs)), node.output, from_the_end)
        if node.op_type == "Squeeze" and not any(inputs[1:]) and not attributes:
            self._squeezes.keep(node.output[0], results.shape)
        return results if isinstance(results, list) else [results]

    def _check(self, node: Any) -> None:
        """Refuses a node that does not fit its operator's schema."""
        try:
            onnx.checker.check_node(node, self._context)
        except onnx.checker.ValidationError as error:
            if "deprecated" not in str(error):  # exporters still write `Upsample`
                raise refusal(f"the node is malformed ({str(error).splitlines()[0]})") from None

    def _choose(self, condition: Tensor, then_branch: Any, else_branch: Any) -> list[Any]:
        """Converts an `If`. If the condition is known only at the call, both branches run, and `where` picks."""
        if condition is POISON:
            self.run(then_branch)  # for the operators that it lacks
            return [POISON for _ in self.run(else_branch)]
        # PyTorch writes `squeeze(dim)` of a dynamic axis as a choice. The program then demands the size 1.
        squeezes = {node.op_type for node in then_branch.node} - {"Constant"} == {"Squeeze"}
        keeps = {node.op_type for node in else_branch.node} == {"Identity"}
        if squeezes and keeps and (tested := _tested_for_one(condition)):
            self._builder.require(tested, 1, 1)
            return self._branch(then_branch)
        if condition.numbers is not None:
            return self._branch(then_branch if condition.numbers.item() else else_branch)
        condition = condition.pipe("reshape", ())
        both = self._branch_if(condition, True, then_branch), self._branch_if(condition, False, else_branch)
        results: list[Any] = []
        for then, otherwise in zip(*both, strict=True):
            if then is POISON or otherwise is POISON:
                results.append(POISON)
                continue
            expect(then.rank == otherwise.rank, f"its branches give {then} and {otherwise}, as the call decides")
            for size, other in zip(then.shape, otherwise.shape):
                self._builder.require(size, other, other)
            results.append(condition.pipe("where", then, otherwise))
        return results

    def _branch_if(self, condition: Tensor, wanted: bool, graph: Any) -> list[Any]:
        """Converts a branch whose results count only in the calls where `condition` is `wanted`."""
        self._builder.branches.append((condition, wanted))
        try:
            return self._branch(graph)
        finally:
            self._builder.branches.pop()

    def _branch(self, graph: Any) -> list[Any]:
        """Converts a branch, and gives its results.

        They are about to get other names, under which widened integers and squeezed axes would not be tracked.
        """
        results = self.run(graph)
        names = [each.name for each in graph.output]
        expect(self._widened.isdisjoint(names), "it gives unsigned or small integers")
        self._squeezes.read(dict(zip(names, results)), [], False)
        return results


def _tested_for_one(condition: Tensor) -> Any:
    """The symbolic size that a condition compares with 1, if it is such a test."""
    if not condition.statement or condition.statement.operation != "eq":
        return None
    size, other = (each.fill if isinstance(each, Tensor) else each for each in condition.statement.arguments)
    return size if other == 1 else None


def _constant_tensor(attributes: dict[str, Any]) -> Any:
    """The value of a `Constant` node, as a `TensorProto`."""
    ((name, value),) = attributes.items()
    if name == "value":
        expect(isinstance(value, onnx.TensorProto), "its `value` is not a tensor")
        return value
    kinds = {"value_float": onnx.TensorProto.FLOAT, "value_int": onnx.TensorProto.INT64}
    expect(name.removesuffix("s") in kinds, f"its attribute `{name}` is not supported")
    shape, values = ([len(value)], value) if isinstance(value, tuple) else ([], [value])
    return onnx.helper.make_tensor("", kinds[name.removesuffix("s")], shape, values)


def _title(node: Any, inputs: list[Any]) -> str:
    """A name for a node's layer: from the name of its weight if PyTorch gave that, or else from the node's."""
    labels = (each.label for each in inputs[1:] if isinstance(each, Tensor))
    scope = node.name.rpartition("/")[0] if node.name.startswith("/") else node.name
    named = next((each.removesuffix(".weight") for each in labels if each.endswith(".weight")), None)
    return named or label(scope) or str(node.op_type).lower()


def _reads(node: Any) -> Iterator[str]:
    """The names that a node reads, with those that its branches read from outside."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = _names_given(graph)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)
        yield from (each.name for each in graph.output if each.name not in own)


def _names_given(graph: Any) -> Counter[str]:
    """How many times a graph defines each name. An input that also has an initializer counts once."""
    outputs = (name for node in graph.node for name in node.output if name)
    return Counter([*{each.name: None for each in (*graph.input, *graph.initializer)}, *outputs])


def _needed(graph: Any) -> list[Any]:
    """The nodes that the outputs depend on, in the file's order as far as they can run in it."""
    nodes = list(graph.node)
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    for name, count in _names_given(graph).items():
        expect(count == 1, f"it gives two tensors the name `{name}`")
    order: nx.DiGraph[int] = nx.DiGraph()
    end = len(nodes)  # stands for the outputs
    order.add_node(end)
    order.add_edges_from((makers[name], k) for k, node in enumerate(nodes) for name in _reads(node) if name in makers)
    order.add_edges_from((makers[each.name], end) for each in graph.output if each.name in makers)
    order = order.subgraph(nx.ancestors(order, end))
    expect(nx.is_directed_acyclic_graph(order), "its nodes form a cycle")
    return [nodes[k] for k in nx.lexicographical_topological_sort(order)]
