"""Finds in a function's instructions what no stand-in can watch it do."""

import dis
import functools
import inspect
import itertools
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch

_HIDDEN_RESULTS = {"LIST_APPEND", "SET_ADD", "MAP_ADD", "YIELD_VALUE"}


@functools.lru_cache(256)
def is_for_statement(code: CodeType, offset: int) -> bool:
    """Whether the instruction at an offset begins a `for` statement whose results all go into variables.

    Any other user of an iterator, such as a comprehension or `islice`, may keep a state that no variable shows.
    """
    later = [each for each in _instructions(code) if each.offset >= offset]
    if [each.opname for each in later[:2]] != ["GET_ITER", "FOR_ITER"]:
        return False
    body = [each.opname for each in later if each.offset < later[1].argval]
    return "YIELD_VALUE" not in body and body[-2] not in _HIDDEN_RESULTS


def tests_identity(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether a function, which has these globals, may ask if two tensors are one object."""
    is_other = False  # whether the latest value is surely no tensor
    for each in _instructions(code):
        if (each.opname == "IS_OP" and not is_other) or (each.opname == "LOAD_GLOBAL" and each.argval == "id"):
            return True
        if each.opname == "LOAD_ATTR":
            is_other |= each.argval in ("__class__", "dtype")
        elif each.opname == "LOAD_GLOBAL":
            is_other = not issubclass(type(namespace.get(each.argval)), torch.Tensor)
        else:
            is_other = each.opname == "LOAD_CONST"
    return any(tests_identity(each, namespace) for each in code.co_consts if inspect.iscode(each))


def reads_strides(code: CodeType) -> bool:
    """Whether a function may ask how a tensor lies in memory. A layer's `stride` is no method."""
    methods = {each.argval for each in _instructions(code) if each.opname == "LOAD_METHOD" or "|self" in each.argrepr}
    inner = filter(inspect.iscode, code.co_consts)
    return not methods.isdisjoint({"is_contiguous", "stride"}) or any(map(reads_strides, inner))


def sees_unbound(code: CodeType) -> bool:
    """Whether a function can tell that a local has no value yet, and go on."""
    pairs = itertools.pairwise(each.opname for each in _instructions(code))
    catches = any(first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in pairs)
    return catches or not {"locals", "vars", "dir", "suppress"}.isdisjoint(code.co_names)


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
