"""The options of `compile`, `from_torch` and `load`, and what they may be."""

import numbers
import os
from collections.abc import Callable, Iterator
from typing import Literal, TypedDict

from cgraph.compiler.checker.program import check
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, quoted, suggest
from cgraph.grammar.text import Source
from cgraph.runtime.caches.disk import cache_folder
from cgraph.runtime.devices import choose_gpu
from cgraph.runtime.settings import KERNEL_CHOICES, PRECISIONS, RNN_PATHS, Limits, Settings
from cgraph.runtime.weights.checkpoints import Checkpoint


class Options(TypedDict, total=False):
    """The keyword options, as the caller gave them. `compile` documents each."""

    weights: Checkpoint | None
    seed: int | None
    strict: bool
    device: str
    precision: Literal["f16", "bf16", "f32", "f64"] | None
    kernels: Literal["auto", "cudnn"]
    rnn: Literal["auto", "cudnn", "resident"]
    graph: str | None
    cache_dir: str | os.PathLike[str] | None
    deterministic: bool
    workspace_limit: int | None


def check_options(options: Options) -> None:
    """Raises a `CompileError` that lists every unknown option and every wrong value."""
    if mistakes := list(_option_mistakes(options)):
        raise CompileError(mistakes)


def graph_for(source: Source, options: Options) -> Graph:
    """Parses and checks the source, and gives the graph that the options choose, at their precision."""
    precision = options.get("precision")
    return check(source, options.get("graph"), DType(precision) if precision else None)


def settings_for(options: Options) -> Settings:
    """Resolves the options that decide how a graph runs. It opens the GPU, if one is to be used."""
    gpu = choose_gpu(options.get("device", "auto"))
    workspace = options.get("workspace_limit")
    limits = Limits(bool(options.get("deterministic")), None if workspace is None else int(workspace))
    folder = cache_folder(options.get("cache_dir"))
    kernels, rnn = options.get("kernels", "auto"), options.get("rnn", "auto")
    return Settings(gpu, options.get("precision") == "f32", kernels, rnn, limits, folder)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


# For each option: what it must be, in words, and the test of that.
_RULES: dict[str, tuple[str, Callable[[object], bool]]] = {
    "precision": (f"one of {quoted(PRECISIONS)}", lambda value: value in (None, *PRECISIONS)),
    "kernels": (f"one of {quoted(KERNEL_CHOICES)}", lambda value: value in KERNEL_CHOICES),
    "rnn": (f"one of {quoted(RNN_PATHS)}", lambda value: value in RNN_PATHS),
    "seed": ("an integer from 0 up", lambda value: value is None or _is_count(value)),
    "strict": ("`True` or `False`", lambda value: value in (True, False)),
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
