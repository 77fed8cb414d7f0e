"""Where the stages are put together."""

import numbers
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from cgraph.compiler.checker.program import check
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, Source, quoted, suggest
from cgraph.grammar.source import from_file, from_text
from cgraph.runtime.caches.disk import cache_folder
from cgraph.runtime.devices import choose_gpu
from cgraph.runtime.model import Model
from cgraph.runtime.settings import Limits, Settings
from cgraph.runtime.weights import Checkpoint, initial_weights, load_weights

PRECISIONS = ("f16", "bf16", "f32", "f64")
RNN_PATHS = ("auto", "cudnn", "resident")


class Options(TypedDict, total=False):
    weights: Checkpoint | None
    seed: int
    device: str
    precision: Literal["f16", "bf16", "f32", "f64"] | None
    rnn: Literal["auto", "cudnn", "resident"]
    graph: str | None
    cache_dir: str | os.PathLike[str] | None
    deterministic: bool
    workspace_limit: int | None


def compile(path: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """Compile a `.cgraph` file.

    weights: a mapping of arrays, or a `.safetensors` or `.npz` file. Without one, initializers run from `seed`.
    device: "auto", "cpu", "cuda" or "cuda:1".
    precision: converts the graph's floats to "f16", "bf16", "f32" or "f64". "f32" also turns TF32 off.
    rnn: how recurrent layers run on a GPU. "auto" takes the fastest path; "cudnn" and "resident" force one or fail.
    graph: which graph of the file, if it has several.
    cache_dir: where plans, kernels and tuning results are kept. By default `CGRAPH_CACHE_DIR`, or `~/.cache/cgraph`.
    deterministic: use only engines that give the same bits at every run.
    workspace_limit: the most scratch memory that one kernel may use, in bytes.
    """
    if not isinstance(path, str | os.PathLike):
        raise CompileError([Diagnostic(Code.UNREADABLE, f"`compile` takes a path, found {type(path).__name__}")])
    return _compile(from_file(Path(path)), options)


def compile_source(text: str, **options: Unpack[Options]) -> Model:
    """Compile `.cgraph` text. It takes the options of `compile`."""
    if not isinstance(text, str):
        raise CompileError([Diagnostic(Code.UNREADABLE, f"`compile_source` takes text, found {type(text).__name__}")])
    return _compile(from_text(text), options)


def _compile(source: Source, options: Options) -> Model:
    if mistakes := list(_option_mistakes(options)):
        raise CompileError(mistakes)
    precision, checkpoint = options.get("precision"), options.get("weights")
    graph = check(source, options.get("graph"), DType(precision) if precision else None)
    gpu = choose_gpu(options.get("device", "auto"))
    weights = initial_weights(graph, options.get("seed", 0)) if checkpoint is None else load_weights(graph, checkpoint)
    workspace = options.get("workspace_limit")
    limits = Limits(bool(options.get("deterministic")), None if workspace is None else int(workspace))
    folder = cache_folder(options.get("cache_dir"))
    return Model(source, graph, weights, Settings(gpu, precision == "f32", options.get("rnn", "auto"), limits, folder))


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


_RULES: dict[str, tuple[str, Callable[[object], bool]]] = {
    "precision": (f"one of {quoted(PRECISIONS)}", lambda value: value in (None, *PRECISIONS)),
    "rnn": (f"one of {quoted(RNN_PATHS)}", lambda value: value in RNN_PATHS),
    "seed": ("an integer from 0 up", _is_count),
    "graph": ("a name", lambda value: isinstance(value, str | None)),
    "cache_dir": ("a path", lambda value: isinstance(value, str | os.PathLike | None)),
    "deterministic": ("`True` or `False`", lambda value: value in (True, False)),
    "workspace_limit": ("a number of bytes", lambda value: value is None or _is_count(value)),
}


def _option_mistakes(options: Options) -> Iterator[Diagnostic]:
    known = Options.__annotations__
    for name, value in options.items():
        if name not in known:
            help = suggest(name, known) or f"there are {quoted(known)}"
            yield Diagnostic(Code.OPTION, f"there is no option `{name}`", help=help)
        elif name in _RULES and not _RULES[name][1](value):
            yield Diagnostic(Code.OPTION, f"`{name}` must be {_RULES[name][0]}, found {value!r}")
