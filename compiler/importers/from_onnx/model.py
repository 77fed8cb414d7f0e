"""An ONNX file as a whole: its opset, inputs and outputs."""

from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from cgraph.compiler.importers.draft import Draft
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


def translate(path: Path) -> tuple[str, dict[str, Array]]:
    model, draft = _read(path), Draft()
    graph, opset = model.graph, _opset(model, path)
    constants = {tensor.name for tensor in graph.initializer}  # before IR version 4 they are listed as inputs too
    inputs = [each for each in graph.input if each.name not in constants]
    names = draft.names.identifiers(each.name for each in (*inputs, *graph.output))
    walker, dims = Walker(draft, opset), dict[str, Size]()
    try:
        for each in inputs:
            tensor = draft.input(names[each.name], _declared(draft, each, names[each.name], dims))
            walker.define(each.name, tensor, is_widened(each.type.tensor_type.elem_type))
        results = walker.run(graph)
    except Mistake as mistake:
        raise failure(f"cannot import `{path}`: {mistake.message}") from None
    walker.refusals.check(f"`{path}`")
    outputs: dict[str, Any] = {}
    for each, result in zip(graph.output, results):
        if isinstance(result, tuple):
            raise failure(f"cannot import `{path}`: its output `{each.name}` is a sequence, and not a tensor")
        outputs[draft.names.fresh(names[each.name]) if names[each.name] in outputs else names[each.name]] = result
    return written(draft, path.stem, outputs, f"ONNX, opset {opset}")


def _read(path: Path) -> Any:
    """The library keeps external data inside the model's folder."""
    try:
        model = onnx.load_model(str(path), format="protobuf", load_external_data=False)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except OSError as error:
        raise failure(f"cannot read `{path}`: {error.strerror}") from None
    except Exception as error:  # damage surfaces from protobuf and from ONNX's C++
        raise failure(f"`{path}` is damaged, or is not an ONNX file: {error}") from None
    if not model.graph.output or not _names_are_text(model.graph):
        reason = "one of its names is not UTF-8" if model.graph.output else "it has no graph with outputs"
        raise failure(f"`{path}` is damaged, or is not an ONNX file: {reason}")
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except Exception as error:
        help = "its data must be in ordinary files in the model's own folder"
        raise failure(f"cannot read the external data of `{path}`: {error}", help) from None
    return model


def _names_are_text(message: Any) -> bool:
    """protobuf gives bytes for a string that it cannot decode."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            value = getattr(message, field.name)
            items = value if hasattr(value, "extend") else [value] * message.HasField(field.name)
            if not all(_names_are_text(item) if field.message_type else isinstance(item, str) for item in items):
                return False
    return True


def _opset(model: Any, path: Path) -> int:
    opset: int = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
    if opset not in OPSETS:
        message = f"`{path}` has opset {opset}, and cgraph reads {OPSETS[0]} to {OPSETS[-1]}"
        raise failure(message, "convert it with `onnx.version_converter`")
    return opset


def _declared(draft: Draft, input: Any, name: str, dims: dict[str, Size]) -> TensorType:
    tensor = input.type.tensor_type
    expect(input.type.HasField("tensor_type"), f"its input `{input.name}` is not a tensor")
    expect(tensor.HasField("shape"), f"its input `{input.name}` has no declared rank")

    def size(axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param in _ANONYMOUS:
            return symbol(draft.names.fresh(f"{name}_{axis}"))
        if dim.dim_param not in dims:
            dims[dim.dim_param] = symbol(draft.names.fresh(identifier(dim.dim_param)))
        return dims[dim.dim_param]

    return TensorType(dtype_of(tensor.elem_type), tuple(size(*each) for each in enumerate(tensor.shape.dim)))
