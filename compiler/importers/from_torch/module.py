"""Converts an exported module's nodes in order, and checks each result's type against the one that PyTorch gave it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.from_torch import arithmetic, layers, shapes  # noqa: F401 (importing registers them)
from cgraph.compiler.importers.from_torch.agreement import expect_agreement
from cgraph.compiler.importers.from_torch.eager import borrowed
from cgraph.compiler.importers.from_torch.memory import expect_no_memory, remembering
from cgraph.compiler.importers.from_torch.node import CONVERTERS, IGNORED, Node, dtype_of, name_of
from cgraph.compiler.importers.from_torch.sizes import Sizes
from cgraph.compiler.importers.from_torch.tracing import Example, path_name, tensor_inputs, traced
from cgraph.compiler.importers.from_torch.wrappers import Root
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.names import identifier, is_identifier
from cgraph.compiler.importers.refusals import MALFORMED, Refusals, expect, failure
from cgraph.compiler.importers.squeezes import Squeezes
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.sizes import Size, symbol
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import POISON, Mistake

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_BY_LAST_AXIS = ("linear", "dropout", "to", "_to_copy", "contiguous")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def translate(module: Any, example_inputs: Any, dynamic_shapes: Any) -> tuple[str, dict[str, Array]]:
    if not isinstance(module, torch.nn.Module):
        raise failure(f"`from_torch` takes an `nn.Module`, found {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise failure("`from_torch` cannot trace a TorchScript module", "import the module that it was made from")
    root = Root(module)
    try:
        with borrowed(root, example_inputs) as eager:
            expect_no_memory(eager)
            trace = traced(eager, dynamic_shapes)
            walker = _Walker(trace.program, root)
            text, weights = written(walker.builder, root.title, walker.run(trace.examples, trace.assumed), "PyTorch")
            expect_agreement(eager, text, weights, walker.places)
    except Mistake as mistake:
        raise failure(f"cannot import `{root.title}`: {mistake.message}") from None
    return text, weights


class _Walker:
    def __init__(self, program: Any, root: Root) -> None:
        self.builder, self._program, self._root, self._refusals = ProgramBuilder(), program, root, Refusals()
        self._sizes, self._squeezes, self._values = Sizes(self.builder), Squeezes(self.builder), dict[Any, Any]()
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self.places: list[int] = []
        """Which leaves of the module's result are outputs."""

    def run(self, examples: Sequence[Example], assumed: Sequence[Any]) -> dict[str, Tensor]:
        *nodes, end = self._program.graph.nodes
        inputs = tensor_inputs(self._program)
        self._declare(inputs, examples)
        results = self._results(end)
        needed = set(results.values())
        for node in reversed(nodes):
            # A size's expression says all that the nodes before it do, unless one of them made up a symbol.
            if node in needed and (not _is_size(node) or free_unbacked_symbols(node.meta["val"])):
                needed.update(node.all_input_nodes)
        read = {self._specs[node.name].target for node in needed if node.op == "placeholder"}
        changed = (spec.target for spec in self._program.graph_signature.output_specs if spec.target)
        if state := [target for target in changed if target in read]:
            raise remembering(self._root, state)
        for node in (node for node in nodes if node in needed and node not in inputs and not _is_size(node)):
            self._visit(node)
        self._refusals.check(f"`{self._root.title}`")
        for test in assumed:
            self._sizes.require(inputs[0].meta["val"].fake_mode.shape_env.replace(test))
        values = {name: self._argument(node) for name, node in results.items()}
        return {name: each if isinstance(each, Tensor) else self.builder.sizes(each) for name, each in values.items()}

    def _declare(self, inputs: Sequence[Any], examples: Sequence[Example]) -> None:
        names, dims = [self.builder.names.fresh(identifier(example.name)) for example in examples], dict[str, Size]()
        for node, example, input in zip(inputs, examples, names, strict=True):
            for axis, size in enumerate(node.meta["val"].shape):
                if not isinstance(size, int) and size.node.expr.is_Symbol and size.node.expr not in self._sizes.symbols:
                    given = example.dims.get(axis, "")
                    name = given if is_identifier(given) else f"{input}_{axis}"
                    dims[name] = dims[name] if name in dims else symbol(self.builder.names.fresh(name))
                    self._sizes.symbols[size.node.expr] = dims[name]
        for node, input in zip(inputs, names):
            self._values[node] = self.builder.input(input, self._type(node.meta["val"]))

    def _results(self, end: Any) -> dict[str, Any]:
        """The nodes of the module's results, by name. Any other result, such as `None`, is left out."""
        specs = self._program.graph_signature.output_specs
        nodes = [node for spec, node in zip(specs, end.args[0], strict=True) if spec.kind == OutputKind.USER_OUTPUT]
        self.places = [place for place, node in enumerate(nodes) if isinstance(node, torch.fx.Node)]
        places = pytree.tree_leaves_with_path(pytree.tree_unflatten(nodes, self._program.call_spec.out_spec))
        named = ((path_name(path), node) for path, node in places if isinstance(node, torch.fx.Node))
        titled = ((name if name[:1].isalpha() else f"output_{name}".rstrip("_"), node) for name, node in named)
        results = {self.builder.names.fresh(identifier(name)): node for name, node in titled}
        expect(results, "it gives no tensor")
        return results

    def _type(self, fake: Any) -> TensorType:
        return TensorType(dtype_of(fake.dtype), tuple(map(self._sizes.size, fake.shape)))

    def _argument(self, node: Any) -> Any:
        if not _is_size(node):
            return self._values[node]
        value = node.meta["val"]
        if isinstance(value, torch.SymInt):
            return self._sizes.size(value)
        return self._sizes.tensor(value.node.expr) if isinstance(value, _SYMBOLIC) else value

    def _visit(self, node: Any) -> None:
        kind, self._values[node] = name_of(node.target) or str(node.target), POISON
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        path = self._root.own_name(path)
        place = f"{node.name} in {path}" if path else node.name
        try:
            if node.op == "placeholder":
                self._values[node] = self._stored(self._specs[node.name])
            elif node.op == "get_attr" or kind in IGNORED:
                return
            elif kind not in CONVERTERS and node.target is not operator.getitem:
                self._refusals.add(kind, place)
            elif not any(self._values.get(each) is POISON for each in node.all_input_nodes):
                self._values[node] = self._convert(node, kind, path or kind)
        except Mistake as mistake:
            self._refusals.add(kind, place, mistake.message)
        except MALFORMED as error:
            self._refusals.add(kind, place, f"this form of it is not supported ({error})")

    def _stored(self, spec: Any) -> Tensor:
        """What the `state_dict` holds keeps its name."""
        saved = spec.target in self._program.state_dict
        tensor = (self._program.state_dict if saved else self._program.constants)[spec.target]
        dtype = dtype_of(tensor.dtype)
        expect(not tensor.is_meta, "it has no values")
        # A copy, since what `eval` did to the module's tensors is undone after the import.
        array = tensor.detach().to("cpu", getattr(torch, dtype.compute_type.numpy.name), copy=True).numpy()
        label = self._root.own_name(spec.target)
        label = "constant" if label.rpartition(".")[2].startswith("lifted_tensor") else label
        return self.builder.parameter(label, array, dtype) if saved else self.builder.constant(array, dtype, label)

    def _convert(self, node: Any, kind: str, title: str) -> Any:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._argument)
        if node.target is operator.getitem:
            expect(args[1] < len(args[0]), f"result {args[1] + 1} of `{name_of(node.args[0].target)}` is not supported")
            return args[0][args[1]]
        fakes = node.meta["val"]
        each_fake = fakes if isinstance(fakes, tuple | list) else [fakes]
        if kind not in ("view", "reshape"):
            operands = {each: self._values.get(each) for each in node.all_input_nodes}
            self._squeezes.read(operands, [node], kind in _BY_LAST_AXIS or torch.Tag.pointwise in node.target.tags)
        if kind == "squeeze":
            dims = range(args[0].rank) if not args[1:] else args[1] if isinstance(args[1], list) else args[1:]
            self._squeezes.keep(node, [args[0].shape[dim] for dim in dims if args[0].rank])
        view = Node(self.builder, kind, node.target._overloadname, title, each_fake, self._sizes)
        results = CONVERTERS[kind](view, *args, **{key: each for key, each in kwargs.items() if key not in _PLACEMENT})
        typed = list(map(self._typed, results if isinstance(results, list) else [results], each_fake))
        return typed if isinstance(fakes, tuple | list) else typed[0]

    def _typed(self, tensor: Tensor, fake: Any) -> Tensor:
        expect(tensor.rank == fake.ndim, f"it gives {tensor}, where PyTorch gives the shape {list(fake.shape)}")
        shape = tuple(map(self._sizes.reconciled, tensor.shape, fake.shape))
        return cast(tensor.pipe("reshape", shape), dtype_of(fake.dtype))


def _is_size(node: Any) -> bool:
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))
