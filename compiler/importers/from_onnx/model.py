"""Imports an ONNX model from start to finish, and declares its inputs and outputs."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cgraph.compiler.importers.budget import ImportBudget, Overspent
from cgraph.compiler.importers.builder import ProgramBuilder
from cgraph.compiler.importers.checks import pinned_dimensions
from cgraph.compiler.importers.from_onnx.graphs import kind_of, name_of, origin_of
from cgraph.compiler.importers.from_onnx.node import Refused, Widened
from cgraph.compiler.importers.from_onnx.reading import read, subject_of
from cgraph.compiler.importers.from_onnx.tensors import dtype_of
from cgraph.compiler.importers.from_onnx.walking import Walker
from cgraph.compiler.importers.names import identifier
from cgraph.compiler.importers.refusals import Refusals, expect, failure
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.sizes import Size, symbol
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import Code, Mistake

OPSETS = range(6, 30)
_ANONYMOUS = ("", "?", "*", "-1", "None", "unk")
_MAX_WALKS = 3
_CUT = "cut the model before it with `onnx.utils.extract_model`, and do the rest outside"
_REWRITE = f"write that step with the operators that docs/onnx.md lists, and export again; or {_CUT}"


def translate(given: Any) -> tuple[str, dict[str, Array], tuple[Path, ...]]:
    """The text and the weights of the program for an ONNX model, and the files that were read.

    The model is a path, the bytes of a file, or a `ModelProto`. If its graph takes only one size on an axis that it
    declares dynamic, it is converted again with that size, so that the program's signature is true.
    """
    model, budget, files = read(given)
    subject, opset = subject_of(given), _opset(model, subject_of(given))
    pinned: dict[str, int] = {}
    for walk in range(1, _MAX_WALKS + 1):
        builder, outputs = _walked(model.graph, opset, copy.copy(budget), pinned, subject)
        if walk == _MAX_WALKS or not (found := pinned_dimensions(builder)):
            break
        pinned |= found
    notes = (f".\n# The model declares `{name}` as dynamic, but works only at {size}" for name, size in pinned.items())
    name = given.stem if isinstance(given, Path) else model.graph.name[:64] or "model"
    try:
        return *written(builder, name, outputs, f"ONNX, opset {opset}{''.join(notes)}"), files
    except (Mistake, Overspent) as error:
        raise failure(f"cannot import {subject}: {error}") from None


def _walked(
    graph: Any, opset: int, budget: ImportBudget, pinned: Mapping[str, int], subject: str
) -> tuple[ProgramBuilder, dict[str, Any]]:
    """Converts the graph, with the `pinned` dimensions fixed. Gives the statements, and the outputs by name."""
    builder = ProgramBuilder(budget)
    walker = Walker(builder, opset)
    try:
        outputs = _outputs(builder, walker, graph, pinned)
    except Mistake as mistake:
        raise failure(f"cannot import {subject}: {mistake.message}", mistake.help) from None
    except Overspent as error:
        raise failure(f"cannot import {subject}: at `{walker.place}`, {error}") from None
    _refusals(walker.refused).check(subject)
    return builder, outputs


def _refusals(refused: Iterable[Refused]) -> Refusals:
    """The refused nodes, each with its place in the model's own code and a way out."""
    refusals = Refusals()
    for node, mistake in ((each.node, each.mistake) for each in refused):
        place = f"{name_of(node)} ({origin})" if (origin := origin_of(node)) else name_of(node)
        help = mistake.help if mistake and mistake.code == Code.IMPORT else None  # any other is about the language
        refusals.add(kind_of(node), place, mistake.message if mistake else None, help or _REWRITE)
    return refusals


def _outputs(builder: ProgramBuilder, walker: Walker, graph: Any, pinned: Mapping[str, int]) -> dict[str, Any]:
    """Adds the program's inputs, converts the graph, and gives its outputs by name."""
    constants = {tensor.name for tensor in graph.initializer}  # before IR version 4 they are listed as inputs too
    inputs = [each for each in graph.input if each.name not in constants]
    names = builder.names.identifiers(each.name for each in (*inputs, *graph.output))
    dims: dict[str, Size] = {}
    given: dict[str, Widened] = {}
    for each in inputs:
        expect(names[each.name] not in builder.inputs, f"it has two inputs called `{each.name}`")
        tensor = builder.input(names[each.name], with_dims(_declared(builder, each, names[each.name], dims), pinned))
        given[each.name] = Widened(tensor, each.type.tensor_type.elem_type)
    outputs: dict[str, Any] = {}
    for each, result in zip(graph.output, walker.run(graph, given, [each.name for each in graph.output])):
        help = "stack it into one tensor before it is returned"
        expect(not isinstance(result, tuple), f"its output `{each.name}` is a sequence, and not a tensor", help)
        name = names[each.name]
        outputs[builder.names.fresh(name) if name in outputs else name] = result
    return outputs


def _opset(model: Any, subject: str) -> int:
    opset: int = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
    if opset not in OPSETS:
        message = f"{subject} has opset {opset}, and cgraph reads {OPSETS[0]} to {OPSETS[-1]}"
        raise failure(message, "convert it with `onnx.version_converter`")
    return opset


def _declared(builder: ProgramBuilder, input: Any, name: str, dims: dict[str, Size]) -> TensorType:
    """The type of an input. `dims` has the symbol for each named dynamic axis, and gains the new ones."""
    tensor = input.type.tensor_type
    help = "export it with each tensor as an input of its own"
    expect(input.type.HasField("tensor_type"), f"its input `{input.name}` is not a tensor", help)
    help = "declare its shape, with a name for each axis that may vary"
    expect(tensor.HasField("shape"), f"its input `{input.name}` has no declared rank", help)

    def size(axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param in _ANONYMOUS:
            return symbol(builder.names.fresh(f"{name}_{axis}"))
        if dim.dim_param not in dims:
            dims[dim.dim_param] = symbol(builder.names.fresh(identifier(dim.dim_param)))
        return dims[dim.dim_param]

    return TensorType(dtype_of(tensor.elem_type), tuple(size(*each) for each in enumerate(tensor.shape.dim)))
