"""The importers' entry points. Each importer is loaded only when it is used, since it needs an extra."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic
from cgraph.grammar.frozen import frozen


@frozen
class Imported:
    """A program, its weights, and the files that they were read from."""

    text: str
    weights: Mapping[str, Array]
    files: tuple[Path, ...] = ()


def is_onnx_in_memory(given: object) -> bool:
    """Whether something is the bytes of a file, or a `ModelProto`. If it is the latter, `onnx` has been imported."""
    proto = getattr(sys.modules.get("onnx"), "ModelProto", bytes)
    return isinstance(given, bytes | bytearray | memoryview | proto)


def import_onnx(model: Any) -> Imported:
    """Imports the file at a `Path`, or a model that `is_onnx_in_memory`."""
    _require("onnx", "reading an ONNX file")
    from cgraph.compiler.importers.from_onnx.model import translate

    return Imported(*translate(model))


def import_torch(module: Any, example_inputs: Any, dynamic_shapes: Any) -> Imported:
    _require("torch", "`from_torch`")
    from cgraph.compiler.importers.from_torch.module import translate

    return Imported(*translate(module, example_inputs, dynamic_shapes))


def _require(extra: str, purpose: str) -> None:
    """Raises an error that says what to install if an extra is missing. An extra has the name of its package."""
    try:
        importlib.import_module(extra)
    except ImportError as error:
        message = f"{purpose} needs the `{extra}` extra ({error})"
        help = f'pip install "cgraph-compiler[{extra}]"'
        raise CompileError([Diagnostic(Code.IMPORT, message, help=help)]) from None
