"""The files that commands read and write: programs in any form, and arrays in `.npy` and `.npz` files."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import cgraph
from cgraph import Error, InputError
from cgraph.cli.options import sizes
from cgraph.compiler.checker.program import check
from cgraph.compiler.importers.entry import import_onnx
from cgraph.compiler.ir.printing import signature
from cgraph.compiler.ir.types import Array, TensorType, is_bf16
from cgraph.grammar.text import Source, one_line
from cgraph.runtime.model import files_read, made_up_inputs
from cgraph.runtime.reports.profile import Profile
from cgraph.runtime.weights.atomic import is_stream, leaves_folder, protect, writing
from cgraph.runtime.weights.npz import open_npz, read_npy
from cgraph.runtime.weights.saved import encoded


def model_of(program: Path, **options: Any) -> cgraph.Model:
    """Loads a saved model, or compiles a `.cgraph` or `.onnx` file."""
    if program.suffix.lower() == ".safetensors":
        return cgraph.load(program, **options)
    return cgraph.compile(program, **options)


def profiled(model: cgraph.Model, inputs: tuple[str, ...]) -> Profile:
    """Profiles a model on the command line's `inputs`: files, or else dimensions at which to make inputs up."""
    names = [each.partition("=")[0] if "=" in each else "" for each in inputs]
    if all(name.isidentifier() and name not in model.inputs for name in names):
        return model.profile(**made_up_inputs(model, sizes(inputs)))
    positional, named = read_inputs(inputs, list(model.inputs))
    return model.profile(*positional, **named)


def write_imported(
    model: Path, program: Path, weights: Path, force: bool, changes: Sequence[Callable[[cgraph.Model], cgraph.Model]]
) -> str:
    """Imports an ONNX file, makes the `changes`, writes the program and its weights, and returns its signature."""
    imported = import_onnx(model)
    text, arrays = imported.text, imported.weights
    if changes:
        changed = cgraph.compile_source(text, weights=arrays, strict=False, device="cpu")
        for change in changes:
            changed = change(changed)
        text, arrays = changed.source, changed.weights
    checked = signature(check(Source(text, f"<imported from {model}>")))
    for path in (program, weights):
        protect(path, imported.files)
    write_all({weights: encoded(arrays), program: text.encode()}, force)
    return checked


def read_fixed(arguments: Sequence[str]) -> dict[str, object]:
    """Reads `NAME=VALUE` arguments. A value is a `.npy` file, or a number, a boolean or a list of them."""
    fixed: dict[str, object] = {}
    for name, _, text in (argument.partition("=") for argument in arguments):
        if name in fixed:
            raise click.BadParameter(f"{name!r} is given twice", param_hint="--specialize")
        try:
            fixed[name] = next(iter(_read(text).values())) if text.lower().endswith(".npy") else json.loads(text)
        except (ValueError, RecursionError):
            message = f"{name!r} needs a number, true, false, a list or a .npy file, as in sr=16000"
            raise click.BadParameter(message, param_hint="--specialize") from None
    return fixed


def protect_sources(output: Path, program: Path, model: cgraph.Model, inputs: Sequence[str]) -> None:
    """Refuses an output that would overwrite anything that the command reads."""
    protect(output, [program, *files_read(model), *(_named(each)[1] for each in inputs)])


def write_all(contents: Mapping[Path, bytes], force: bool) -> None:
    """Writes several files. Unless `force` is set, it writes none if one exists with other contents.

    Such a file may have been edited.
    """
    for path, data in contents.items():
        unchanged = os.access(path, os.R_OK) and path.is_file() and path.read_bytes() == data
        if os.path.lexists(path) and not (unchanged or force):
            raise Error(f"`{path}` is there already; name another with --output, or replace it with --force")
    with contextlib.ExitStack() as stack:
        for path, data in contents.items():
            stack.enter_context(writing(path)).write(data)


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> tuple[list[Array], dict[str, Array]]:
    """Reads the positional and the named arrays of a call from `FILE` and `NAME=FILE` arguments.

    `names` are the model's inputs.
    """
    positional: list[Array] = []
    named: dict[str, Array] = {}
    for argument in arguments:
        name, path = _named(argument)
        for key, array in _read(path).items():
            if name and key:
                raise InputError(f"`{path}` names its own arrays; give it without `{name}=`")
            if (name or key) in named:
                raise InputError(f"the input `{name or key}` is given twice")
            # `np.savez(file, a, b)` numbers arrays that have no names.
            if not name and key not in names and (not key or key.startswith("arr_")):
                positional.append(array)
            else:
                named[name or key] = array
    return positional, named


def _named(argument: str) -> tuple[str, str]:
    """Splits an argument `NAME=FILE` into the name and the file. A bare `FILE` has the name ""."""
    name, _, path = argument.partition("=")
    return (name, path) if path and name.isidentifier() and not os.path.exists(argument) else ("", argument)


def _read(path: str) -> dict[str, Array]:
    """The arrays of a `.npz` or `.npy` file, by name. The one array of a `.npy` file has the name ""."""
    if path.isdecimal() and not os.path.exists(path):
        raise InputError(f"the inputs here are .npy or .npz files, found the size {path}")
    if path.lower().endswith(".safetensors"):
        raise InputError(f"the inputs are .npy or .npz files; give `{path}` as --weights")
    try:
        with open(path, "rb") as stream:
            is_archive = stream.read(2) == b"PK"
            stream.seek(0)
            return dict(open_npz(Path(path))) if is_archive else {"": read_npy(stream)}
    except Exception as error:  # damage surfaces from zipfile, zlib, tokenize and more
        raise InputError(f"cannot read `{path}` as a .npy or .npz file: {error}") from None


def _format(path: Path, count: int) -> str:
    """The suffix of the format for `count` results. A device or a FIFO need not name one."""
    if is_stream(path) and path.suffix not in (".npy", ".npz"):
        return ".npz" if count > 1 else ".npy"
    return path.suffix


def check_destination(path: Path, names: Sequence[str]) -> None:
    """Refuses an output file that cannot hold the results with these names, before they are computed."""
    suffix = _format(path, len(names))
    if suffix != ".npz" and (suffix != ".npy" or len(names) > 1):
        kinds = "a .npz file" if len(names) > 1 else "a .npy or .npz file"
        raise Error(f"cannot write {', '.join(names)} to `{path}`: name {kinds}")
    for name in names:
        if suffix == ".npz" and (leaves_folder(f"{name}.npy") or "\0" in name):
            raise Error(f"`{name}` cannot name a member of an archive; fetch it alone, into a .npy file")


def deliver(arrays: Mapping[str, Array], types: Mapping[str, TensorType], path: Path | None) -> None:
    """Writes the results to a file and prints their types. With no file, it prints their elements too."""
    if path:
        _write_outputs(path, arrays)
    for name, array in arrays.items():
        type = f"{one_line(name)}: {types[name].dtype}{list(array.shape)}"
        report(type if path else f"{type}\n{array}", path)


def report(text: str, output: Path | None) -> None:
    """Prints a remark, to the standard error if the `output` may itself be the standard output."""
    click.echo(text, err=bool(output and is_stream(output)))


def _write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes a `.npy` or `.npz` file, which replaces an earlier one only once it is complete.

    NumPy's files have no bf16, so that is widened to f32.
    """
    arrays = {name: array.astype(np.float32) if is_bf16(array) else array for name, array in arrays.items()}
    with writing(path) as stream:
        if _format(path, len(arrays)) == ".npy":
            np.lib.format.write_array(stream, next(iter(arrays.values())))
            return
        # Not `np.savez`, which would take an output called `file` for its own argument.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
