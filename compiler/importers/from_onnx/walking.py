"""Converts a graph's nodes in order, and goes on past those that are refused, so that one error can name them all."""

import functools
import inspect
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import load_families
from cgraph.compiler.importers.from_onnx import converters
from cgraph.compiler.importers.from_onnx.converters import arithmetic
from cgraph.compiler.importers.from_onnx.graphs import all_nodes, inner_graphs, kind_of, name_of, needed, reads
from cgraph.compiler.importers.from_onnx.node import CONVERTERS, OnnxNode, Refused, Unconverted, Widened
from cgraph.compiler.importers.from_onnx.tensors import attribute_value, constant, dtype_of, is_widened, label
from cgraph.compiler.importers.maths import sizes_in
from cgraph.compiler.importers.refusals import MALFORMED, expect, refusal
from cgraph.compiler.importers.squeezes import Squeezes
from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import POISON, Mistake

load_families(converters)

# What may take a widened integer: operators that move it, whose results are widened too, and those that only read it.
_MOVING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather"}
_MOVING |= {"GatherElements", "GatherND", "Expand", "Tile", "Pad", "Where", "DepthToSpace", "SpaceToDepth", "Resize"}
_MOVING |= {"Max", "Min", "Clip", "Relu", "MaxPool"}
_READING = {"Cast", "Shape", "Size", "Pow", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_READING |= {"ArgMax", "ArgMin"}
# Runtimes disagree on what any value but 0 and 1 means.
_FLAGS = {"keepdims", "noop_with_empty_axes", "select_last_index", "allowzero", "new_axis", "fmod", "onesided"}
_FLAGS |= {"ceil_mode", "count_include_pad", "layout", "input_forget"}
_ON_SEQUENCES = {"Identity", "Loop", "ConcatFromSequence"} | {
    f"Sequence{k}" for k in ("At", "Insert", "Erase", "Length", "Map")
}
_signature = functools.cache(inspect.signature)


class Walker:
    """Converts the nodes of a graph, and of those within it, into statements of a `ProgramBuilder`.

    A name's value is a `Tensor`, a tuple for a sequence, a `TensorProto` that is still unread, or `POISON` after a
    refusal.

    refused: the nodes that could not be converted.
    place: the name of the node that it has reached.
    """

    def __init__(self, builder: ProgramBuilder, opset: int) -> None:
        self._builder, self._opset = builder, opset
        self.refused: list[Refused] = []
        self.place = ""
        self._values: ChainMap[str, Any] = ChainMap()  # a scope for each graph that has been entered
        self._widened: dict[str, int] = {}  # their own element types
        self._constants: dict[int, tuple[Any, Tensor]] = {}  # by `id`, which stays taken while the message is held
        self._squeezes = Squeezes(builder)
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}

    def define(self, name: str, value: Any) -> None:
        """Gives a name its value, which may be `Widened`."""
        self._values[name] = value.tensor if isinstance(value, Widened) else value
        if isinstance(value, Widened | onnx.TensorProto) and is_widened(value.data_type):
            self._widened[name] = value.data_type
        else:
            self._widened.pop(name, None)

    def run(self, graph: Any, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """Converts what these outputs of a graph need. It ignores declared types, which exporters often get wrong."""
        self._values = self._values.new_child()
        try:
            for name, value in (*((tensor.name, tensor) for tensor in graph.initializer), *inputs.items()):
                self.define(name, value)
            nodes = needed(graph, outputs)
            readers = Counter([*outputs, *(name for node in nodes for name in reads(node))])
            for node in nodes:
                self._visit(node, readers)
            return [*map(self._value, outputs)]
        finally:
            self._values = self._values.parents

    def subgraph(
        self, graph: Any, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> list[Any]:
        """Converts a branch or a loop's body. If it cannot, it raises `Unconverted`, and keeps none of its refusals.

        The results are about to get other names, under which widened integers and squeezed axes would not be tracked.
        """
        self._builder.budget.spend(1 + sum(1 for _ in all_nodes(graph.node)))
        names, earlier = [each.name for each in graph.output] if outputs is None else outputs, len(self.refused)
        results = self.run(graph, inputs or {}, names)
        if own := self.refused[earlier:]:
            del self.refused[earlier:]
            raise Unconverted(own)
        expect(self._widened.keys().isdisjoint(names), "it gives unsigned or small integers", "cast them first")
        self._squeezes.read(dict(zip(names, results)), [], False)
        return results

    def survey(self, graph: Any) -> None:
        """Notes the operators that are lacking in a graph which will not be converted."""
        self.refused += (
            Refused(node) for node in all_nodes(graph.node) if kind_of(node) not in (*CONVERTERS, "Constant")
        )

    def _value(self, name: str) -> Any:
        """The value of a name. A constant is read when it is first used, and only once."""
        expect(name in self._values, f"nothing gives the tensor `{name}`")
        if not isinstance(value := self._values[name], onnx.TensorProto):
            return value
        if id(value) not in self._constants:
            self._constants[id(value)] = value, constant(self._builder, value, name)
        return self._constants[id(value)][1]

    def _visit(self, node: Any, readers: Counter[str]) -> None:
        """Converts one node, or notes why it is refused, and defines its outputs. `readers` counts each name's uses."""
        self.place = name_of(node)
        results: list[Any] = []
        try:
            if kind_of(node) not in CONVERTERS and kind_of(node) != "Constant":
                self.refused.append(Refused(node))
            elif any(self._values.get(name) is POISON for name in reads(node)):
                for graph in inner_graphs(node):
                    self.survey(graph)
            else:
                results = self._convert(node, readers)
                for position, name in enumerate(node.output[len(results) :], len(results)):
                    expect(not readers[name] or not name, f"its output {position + 1} is not supported")
        except Unconverted as failure:
            self.refused += failure.refused
        except Mistake as mistake:
            self.refused.append(Refused(node, mistake))
        except MALFORMED as error:
            self.refused.append(Refused(node, refusal(f"the node is malformed ({error})")))
        for position, name in enumerate(node.output):
            if name:
                self.define(name, results[position] if position < len(results) else POISON)

    def _convert(self, node: Any, readers: Counter[str]) -> list[Any]:
        """Checks a node's inputs and attributes, and gives the results of its converter."""
        kind = kind_of(node)
        inputs: list[Any] = [self._value(name) if name else None for name in node.input]
        attributes = {each.name: attribute_value(each) for each in node.attribute}
        if kind == "Constant":
            return [_constant_tensor(attributes)]
        sequences = [each for each in inputs if isinstance(each, tuple)]
        expect(not sequences or kind in _ON_SEQUENCES, "it is given a sequence, and not a tensor")
        widened = [self._widened.get(name) for name in node.input]
        converter = CONVERTERS[kind]
        takes_widened = kind in _MOVING | _READING or getattr(converter, "is_quantised", False)
        expect(takes_widened or not any(widened), "it works on unsigned or small integers", "cast them to int32 first")
        if kind == node.op_type and not inner_graphs(node):  # the checker knows neither other domains nor outer names
            self._check(node)
        parameters = _signature(converter).parameters
        for name, value in attributes.items():
            expect(name in parameters or "options" in parameters, f"its attribute `{name}` is not supported")
            if name in _FLAGS:
                expect(value in (0, 1), f"its attribute `{name}` must be 0 or 1, found {value}")
        sole_reader = [readers[name] == 1 for name in node.input]
        outputs = len([*filter(None, node.output)]) if kind != "Split" else len(node.output)
        facts = self._opset, _title(node, inputs), outputs, sole_reader, widened
        if kind == "MaxPool" and widened[0]:  # the language pools only floats
            inputs[0] = inputs[0].pipe("cast", DType.F32)
        results = converter(OnnxNode(self._builder, self, node.op_type, *facts), *inputs, **attributes)
        if kind != "Reshape" or 0 in sizes_in(inputs[1], "the shape"):
            self._squeezes.read(dict(zip(node.input, inputs)), node.output, _counts_from_the_end(node.op_type, inputs))
        if kind == "Squeeze" and not any(inputs[1:]) and not attributes:
            self._squeezes.keep(node.output[0], results.shape)
        results = [*results] if isinstance(results, list) else [results]
        if kind in _MOVING and (data_type := next(filter(None, widened), None)):
            count = len(results) if kind == "Split" else 1
            results[:count] = (Widened(each.pipe("cast", dtype_of(data_type)), data_type) for each in results[:count])
        return results

    def _check(self, node: Any) -> None:
        """Refuses a node that does not fit its operator's schema."""
        try:
            onnx.checker.check_node(node, self._context)
        except onnx.checker.ValidationError as error:
            if "deprecated" not in str(error):  # exporters still write `Upsample`
                raise refusal(f"the node is malformed ({str(error).splitlines()[0]})") from None


def _counts_from_the_end(operator: str, inputs: list[Any]) -> bool:
    """Whether a node counts its axes from the last, as broadcasting does, or names none."""
    if operator in ("MatMul", "Gemm"):
        return inputs[1].numbers is not None and inputs[1].rank == 2
    if operator in ("QuantizeLinear", "DequantizeLinear"):
        return product(inputs[1].shape) == 1
    return operator.removeprefix("QLinear") in arithmetic.POINTWISE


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
    labels = (each.label.removesuffix("_quantized") for each in inputs[1:] if isinstance(each, Tensor))
    scope = node.name.rpartition("/")[0] if node.name.startswith("/") else node.name
    named = next((each.removesuffix(".weight") for each in labels if each.endswith(".weight")), None)
    return named or label(scope) or str(node.op_type).lower()
