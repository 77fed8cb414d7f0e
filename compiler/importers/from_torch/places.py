"""Finds what the user wrote, and where, so that an error can name that and not what PyTorch made of it."""

import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cgraph.compiler.importers.from_torch.wrappers import Root

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent  # a frame anywhere else is the user's
_HELPERS = {"torch", "numpy", "sympy", *sys.stdlib_module_names}  # whose lines would tell the user nothing
_SPELLINGS = {"torch.nn.functional.": "F.", "torch.Tensor.": "Tensor.", "torch.functional.": "torch."}
_KEY = "cgraph"


class Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that notes on each node the call that made it. A node's decomposition inherits the note."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        nodes = reversed(mode.tracer.graph.nodes) if (mode := get_proxy_mode()) else ()
        if new := [*itertools.takewhile(lambda node: _KEY not in node.meta.get("custom", ()), nodes)]:
            note = {_KEY: (_spelling(function), current_place())}
            for node in new:
                node.meta["custom"] = node.meta.get("custom", {}) | note
        return result


def call_of(meta: Any) -> tuple[str, str]:
    """The function that the user called and the place of the call, from a node's `meta`. Either may be empty."""
    name, place = meta.get("custom", {}).get(_KEY, ("", ""))
    return name, place


def current_place() -> str:
    """The line that the module's own code is at, as `file:line`. It is empty if all the code is PyTorch's."""
    return _place((frame, frame.f_lineno) for frame in module_frames())


def place_of(error: BaseException) -> str:
    """The last line of the module's own code that an exception passed."""
    return _place(reversed([*traceback.walk_tb(error.__traceback__)]))


def shown(place: str) -> list[str]:
    """The notes of an error that give a place and its code."""
    file, _, line = place.rpartition(":")
    code = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    return [f"at {place}: `{code}`" if code else f"at {place}"] if place else []


def module_frames() -> Iterator[FrameType]:
    """The frames of the module's call, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return itertools.takewhile(lambda frame: frame.f_code is not Root.__call__.__code__, frames)


def in_library(frame: FrameType) -> bool:
    """Whether a frame is PyTorch's or ours."""
    return _is_library(frame.f_code.co_filename)


@functools.cache
def _is_library(file: str) -> bool:
    return any(map(Path(file).is_relative_to, _LIBRARIES))


def _place(lines: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in lines:
        if not in_library(frame) and frame.f_globals.get("__name__", "").partition(".")[0] not in _HELPERS:
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def _spelling(function: Any) -> str:
    """How the user wrote the call that has reached `function`: as a layer of `torch.nn`, or as the function itself."""
    for frame in itertools.takewhile(in_library, module_frames()):
        if frame.f_code.co_name == "forward" and frame.f_globals["__name__"].startswith("torch.nn.modules"):
            return f"nn.{frame.f_code.co_qualname.partition('.')[0]}"
        if frame.f_code.co_name == "run" and frame.f_globals["__name__"].endswith("non_strict_utils"):
            return "Tensor.__getitem__"  # which `torch.export` has taken apart
    name: str = torch.overrides.resolve_name(function) or getattr(function, "__name__", "")
    for long, short in _SPELLINGS.items():
        name = name.replace(long, short)
    return name.removesuffix(".__get__")
