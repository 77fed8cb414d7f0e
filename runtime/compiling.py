"""Where the stages are put together."""

import os
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from cgraph.compiler.checker.program import check
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, Source, quoted, suggest
from cgraph.grammar.source import from_file, from_text
from cgraph.runtime.devices import choose_gpu
from cgraph.runtime.model import Model
from cgraph.runtime.weights import Checkpoint, initial_weights, load_weights

PRECISIONS = ("f16", "bf16", "f32", "f64")


class Options(TypedDict, total=False):
    weights: Checkpoint | None
    seed: int
    device: str
    precision: Literal["f16", "bf16", "f32", "f64"] | None
    graph: str | None


def compile(path: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """Compile a `.cgraph` file.

    weights: a mapping of arrays, or a `.safetensors` or `.npz` file. Without one, initializers run from `seed`.
    device: "auto", "cpu", "cuda" or "cuda:1".
    precision: converts the graph's floats to "f16", "bf16", "f32" or "f64". "f32" also turns TF32 off.
    graph: which graph of the file, if it has several.
    """
    return _compile(from_file(Path(path)), options)


def compile_source(text: str, **options: Unpack[Options]) -> Model:
    """Compile `.cgraph` text. It takes the options of `compile`."""
    return _compile(from_text(text), options)


def _compile(source: Source, options: Options) -> Model:
    _check_options(options)
    precision, checkpoint = options.get("precision"), options.get("weights")
    graph = check(source, options.get("graph"), DType(precision) if precision else None)
    gpu = choose_gpu(options.get("device", "auto"))
    weights = initial_weights(graph, options.get("seed", 0)) if checkpoint is None else load_weights(graph, checkpoint)
    return Model(source, graph, weights, gpu, strict=precision == "f32")


def _check_options(options: Options) -> None:
    known, seed = Options.__annotations__, options.get("seed", 0)
    mistakes = [
        Diagnostic(
            Code.OPTION, f"there is no option `{name}`", help=suggest(name, known) or f"there are {quoted(known)}"
        )
        for name in options
        if name not in known
    ]
    if options.get("precision") not in (None, *PRECISIONS):
        message = f"`precision` must be one of {quoted(PRECISIONS)}, found {options['precision']!r}"
        mistakes.append(Diagnostic(Code.OPTION, message))
    if not hasattr(seed, "__index__") or seed < 0:
        mistakes.append(Diagnostic(Code.OPTION, f"`seed` must be an integer from 0 up, found {seed!r}"))
    if mistakes:
        raise CompileError(mistakes)
