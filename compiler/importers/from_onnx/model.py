"""Imports an ONNX file from start to finish, and declares its inputs and outputs."""

from pathlib import Path
from typing import Any

from cgraph.compiler.importers.budget import Overspent
from cgraph.compiler.importers.builder import ProgramBuilder
from cgraph.compiler.importers.from_onnx.reading import read
from cgraph.compiler.importers.from_onnx.tensors import dtype_of, is_widened
from cgraph.compiler.importers.from_onnx.walking import Walker
from cgraph.compiler.importers.names import identifier
from cgraph.compiler.importers.refusals import expect, failure
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.sizes import Size, symbol
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import Mistake

OPSETS = range(6, 30)
_ANONYMOUS = ("", "?", "*", "-1", "None", "unk")


def translate(path: Path) -> tuple[str, dict[str, Array], tuple[Path, ...]]:
    """The text and the weights of the program for an ONNX file, and the files that were read."""
    model, budget, files = read(path)
    builder = ProgramBuilder(budget)
    opset = _opset(model, path)
    walker = Walker(builder, opset)
    try:
        outputs = _outputs(builder, walker, model.graph)
        walker.refusals.check(f"`{path}`")
        return *written(builder, path.stem, outputs, f"ONNX, opset {opset}"), files
    except Mistake as mistake:
        raise failure(f"cannot import `{path}`: {mistake.message}") from None
    except Overspent as error:
        raise failure(f"cannot import `{path}`: at `{walker.place}`, {error}") from None


def _outputs(builder: ProgramBuilder, walker: Walker, graph: Any) -> dict[str, Any]:
    """Adds the program's inputs, converts the graph, and gives its outputs by name."""
    constants = {tensor.name for tensor in graph.initializer}  # before IR version 4 they are listed as inputs too
    inputs = [each for each in graph.input if each.name not in constants]
    names = builder.names.identifiers(each.name for each in (*inputs, *graph.output))
    dims: dict[str, Size] = {}
    for each in inputs:
        expect(names[each.name] not in builder.inputs, f"it has two inputs called `{each.name}`")
        tensor = builder.input(names[each.name], _declared(builder, each, names[each.name], dims))
        walker.define(each.name, tensor, is_widened(each.type.tensor_type.elem_type))
    outputs: dict[str, Any] = {}
    for each, result in zip(graph.output, walker.run(graph)):
        expect(not isinstance(result, tuple), f"its output `{each.name}` is a sequence, and not a tensor")
        name = names[each.name]
        outputs[builder.names.fresh(name) if name in outputs else name] = result
    return outputs


def _opset(model: Any, path: Path) -> int:
    opset: int = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
    if opset not in OPSETS:
        message = f"`{path}` has opset {opset}, and cgraph reads {OPSETS[0]} to {OPSETS[-1]}"
        raise failure(message, "convert it with `onnx.version_converter`")
    return opset


def _declared(builder: ProgramBuilder, input: Any, name: str, dims: dict[str, Size]) -> TensorType:
    """The type of an input. `dims` has the symbol for each named dynamic axis, and gains the new ones."""
    tensor = input.type.tensor_type
    expect(input.type.HasField("tensor_type"), f"its input `{input.name}` is not a tensor")
    expect(tensor.HasField("shape"), f"its input `{input.name}` has no declared rank")

    def size(axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param in _ANONYMOUS:
            return symbol(builder.names.fresh(f"{name}_{axis}"))
        if dim.dim_param not in dims:
            dims[dim.dim_param] = symbol(builder.names.fresh(identifier(dim.dim_param)))
        return dims[dim.dim_param]

    return TensorType(dtype_of(tensor.elem_type), tuple(size(*each) for each in enumerate(tensor.shape.dim)))
