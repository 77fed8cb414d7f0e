"""The functions that make a `Model`: from a file, from text, from a PyTorch module, or from a saved model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from cgraph.compiler.forks import delays_forks
from cgraph.compiler.importers.entry import Imported, import_onnx, import_torch, is_onnx_in_memory
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic
from cgraph.grammar.source import from_file, from_text
from cgraph.grammar.text import Source
from cgraph.runtime.model import Model
from cgraph.runtime.options import Options, check_options, graph_for, settings_for
from cgraph.runtime.weights.loading import initial_weights, load_weights
from cgraph.runtime.weights.saved import read_saved

if TYPE_CHECKING:
    import onnx


@delays_forks
def compile(path: "str | os.PathLike[str] | bytes | onnx.ModelProto", **options: Unpack[Options]) -> Model:
    """Compile a `.cgraph` or `.onnx` file, or an ONNX model that is given as bytes or as a `ModelProto`.

    weights: a mapping of arrays, a `.safetensors` or `.npz` file, or the `.json` index of a sharded one. Without
        it, an `.onnx` file's own are used.
    seed: with no `weights`, draws them from the default initializers. With neither, a model can be inspected, tuned and
        profiled, but runs only if every layer has its own `init=`.
    strict: whether a checkpoint's tensor that no graph of the file uses is an error. `False` ignores those that lie
        outside the used layers.
    device: "auto", "cpu", "cuda" or "cuda:1".
    precision: converts the graph's floats to "f16", "bf16", "f32" or "f64". "f32" also turns TF32 off.
    kernels: "auto" takes the fastest. "cudnn" gives cuDNN every convolution, product and built-in recurrent layer for
        which it has a plan.
    rnn: how recurrent layers run on a GPU. "auto" takes the fastest path; "cudnn" and "resident" force one or fail.
    graph: which graph of the file, if it has several.
    cache_dir: where plans, kernels and tuning results are kept. By default `CGRAPH_CACHE_DIR`, or `~/.cache/cgraph`.
    deterministic: use only engines that give the same bits at every run.
    workspace_limit: the most scratch memory that one kernel may use, in bytes.
    """
    if is_onnx_in_memory(path):
        return _compile(*_unpacked(import_onnx(path), "<imported from ONNX>", options))
    path = _path_for("compile", path)
    if path.suffix.lower() == ".onnx":
        imported = import_onnx(path)
        return _compile(*_unpacked(imported, f"<imported from {path}>", options), imported.files)
    if path.suffix.lower() == ".safetensors":
        help = "open a saved model with `load`, and give a checkpoint as `weights`"
        raise CompileError([Diagnostic(Code.UNREADABLE, f"`{path}` is not a program", help=help)])
    return _compile(from_file(path), options, [path])


@delays_forks
def compile_source(text: str, **options: Unpack[Options]) -> Model:
    """Compile `.cgraph` text. It takes the options of `compile`."""
    if not isinstance(text, str):
        raise CompileError([Diagnostic(Code.UNREADABLE, f"`compile_source` takes text, found {type(text).__name__}")])
    return _compile(from_text(text), options)


@delays_forks
def from_torch(module: Any, example_inputs: Any, dynamic_shapes: Any = None, **options: Unpack[Options]) -> Model:
    """Compile an `nn.Module`, as it runs in evaluation mode. It takes the options of `compile`.

    example_inputs: the arguments of one call: a tensor, a tuple of positional ones, or a dict of named ones.
    dynamic_shapes: the axes that may change, as for `torch.export.export`. The others keep the example's sizes.
    """
    check_options(options)
    imported = import_torch(module, example_inputs, dynamic_shapes)
    return _compile(*_unpacked(imported, f"<imported from {type(module).__name__}>", options))


@delays_forks
def load(path: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """Open a file that `Model.save` wrote. It takes the options of `compile`, which override the saved precision."""
    saved = read_saved(_path_for("load", path))
    own: Any = {"graph": options.get("graph") or saved.graph, "precision": options.get("precision") or saved.precision}
    return _compile(*_unpacked(Imported(saved.source, saved.weights), f"<saved in {path}>", options | own))


def _path_for(function: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CompileError([Diagnostic(Code.UNREADABLE, f"`{function}` takes a path, found {type(path).__name__}")])
    return Path(path)


def _unpacked(program: Imported, name: str, options: Options) -> tuple[Source, Options]:
    """The source and the options for a program that brings its own weights. Those serve unless others are given."""
    check_options(options)
    own: Options = {"weights": program.weights, "strict": False} if options.get("weights") is None else {}
    return Source(program.text, name), options | own


def _compile(source: Source, options: Options, files: Sequence[Path] = ()) -> Model:
    """Checks the program, loads or draws its weights, and makes the model. `files` are what it was read from."""
    check_options(options)
    graph = graph_for(source, options)
    settings = settings_for(options)
    checkpoint = options.get("weights")
    if checkpoint is None:
        weights = initial_weights(graph, options.get("seed"))
    else:
        weights = load_weights(graph, checkpoint, source if options.get("strict", True) else None)
    weights = replace(weights, files=tuple(file.absolute() for file in (*files, *weights.files)))
    return Model(source, graph, weights, options, settings)
