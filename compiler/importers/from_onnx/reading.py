"""Reads an ONNX model, with its external data, into one graph that calls no function."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from cgraph.compiler.importers.budget import ImportBudget, Overspent
from cgraph.compiler.importers.from_onnx.functions import inlined
from cgraph.compiler.importers.refusals import failure
from cgraph.grammar.diagnostics import Mistake


def subject_of(given: Any) -> str:
    """What errors call a model."""
    return f"`{given}`" if isinstance(given, Path) else "the model"


def read(given: Any) -> tuple[Any, ImportBudget, tuple[Path, ...]]:
    """A model of its own, what is left of the budget for its size, and the files that were read.

    It is `given` a path, the bytes of a file, or a `ModelProto`.
    """
    subject = subject_of(given)
    try:
        if isinstance(given, onnx.ModelProto):
            data = given.SerializeToString()
        else:
            data = given.read_bytes() if isinstance(given, Path) else bytes(given)
        model = onnx.load_model_from_string(data)
        budget = ImportBudget(len(data))
        del data
        if not model.graph.output:
            raise ValueError("it has no graph with outputs")
        if any(isinstance(part, bytes) for part in _parts(model.graph, *model.functions)):
            raise ValueError("one of its names is not UTF-8")
        model = inlined(model, budget) if model.functions else model
    except OSError as error:
        raise failure(f"cannot read {subject}: {error.strerror}") from None
    except (Mistake, Overspent) as error:
        raise failure(f"cannot import {subject}: {error}") from None
    except Exception as error:  # damage surfaces from protobuf and from ONNX's C++
        raise failure(f"{subject} is damaged, or is not an ONNX file: {error}") from None
    if not isinstance(path := given, Path):
        for tensor in _external(model.graph):
            message = f"cannot import the model: `{tensor.name}` is external data, and there is no folder to find it in"
            raise failure(message, "give the path of the file, or the `ModelProto` that `onnx.load` makes of it")
        return model, budget, ()
    try:
        external = _load_external_data(model.graph, path.absolute().parent, budget)
    except Overspent as error:
        raise failure(f"cannot import `{path}`: with its external data, {error}") from None
    except Exception as error:
        help = "its data must be in ordinary files in the model's own folder"
        raise failure(f"cannot read the external data of `{path}`: {error}", help) from None
    return model, budget, (path, *map(Path, sorted(external)))


def _load_external_data(graph: Any, folder: Path, budget: ImportBudget) -> set[str]:
    """Loads the external tensors, and gives their files.

    The library keeps to the folder. Its own search misses some tensors, which would then be sought elsewhere.
    """
    files = set[str]()
    for tensor in _external(graph):
        location = {each.key: each.value for each in tensor.external_data}.get("location", "")
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        # Any number of tensors may read the same bytes, so each file counts once.
        if (file := os.path.realpath(folder / location)) not in files:
            files.add(file)
            budget.grow(os.path.getsize(file))
        budget.spend(work=len(tensor.raw_data))
    return files


def _external(graph: Any) -> Iterator[Any]:
    """The tensors whose elements lie in another file."""
    tensors = (each for each in _parts(graph) if isinstance(each, onnx.TensorProto))
    return filter(onnx.external_data_helper.uses_external_data, tensors)


def _parts(*messages: Any) -> Iterator[Any]:
    """The messages and names at every depth. protobuf gives bytes for a name that it cannot decode."""
    for message in messages:
        yield message
        for field in message.DESCRIPTOR.fields:
            if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
                value = getattr(message, field.name)
                repeated = hasattr(value, "extend")
                if repeated or message.HasField(field.name):
                    items = value if repeated else [value]
                    yield from _parts(*items) if field.message_type else items
