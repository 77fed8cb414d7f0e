"""Reads the source of the test that a module is making, for what a trace cannot tell from the test's parts."""

import ast
import contextlib
import functools
import itertools
import linecache
from types import FrameType
from typing import Any

_REPORTS = {"print", "warn", "warning", "warning_once", "debug", "info", "error"}
_LOOKUPS = ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.UnaryOp, ast.BinOp, ast.Tuple, ast.List


def quiet_outcome(frame: FrameType) -> bool | None:
    """If the frame is testing whether to print, warn or log, the outcome that seems not to. Either would be right."""

    def reports(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.Expr) and _callee(statement.value) in _REPORTS

    for node in _nodes_at(frame):
        if isinstance(node, ast.If) and frame.f_lineno <= (node.test.end_lineno or 0) and not node.orelse:
            assigns = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
            return isinstance(node.test, ast.UnaryOp) if all(map(reports, node.body)) and not assigns else None
    return None


def compared_shapes(frame: FrameType) -> list[tuple[Any, Any]]:
    """If the frame is at `==` or `!=` of two shapes, their sizes in pairs. Python would stop at the first to differ."""

    def is_pure(side: ast.expr) -> bool:
        parts = (each for each in ast.walk(side) if isinstance(each, ast.expr))
        return all(isinstance(each, _LOOKUPS) or _callee(each) in ("size", "tuple", "list") for each in parts)

    span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    for node in _nodes_at(frame):
        match node:
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]) if is_pure(left) and is_pure(right):
                if span == (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset):
                    with contextlib.suppress(Exception):  # as when they are no sequences
                        sides = (compile(ast.Expression(side), "", "eval") for side in (left, right))
                        a, b = (eval(side, frame.f_globals, frame.f_locals) for side in sides)
                        return [*zip(a, b, strict=True)] if isinstance(a, tuple | list) else []
    return []


def _callee(node: ast.expr) -> str:
    """The last name of the function, if the node is a call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _nodes_at(frame: FrameType) -> list[ast.If | ast.Compare]:
    """The choices and comparisons around the frame's line."""
    nodes = _tests("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    return [node for node in nodes if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]


@functools.lru_cache(8)
def _tests(source: str) -> list[ast.If | ast.Compare]:
    with contextlib.suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If | ast.Compare)]
    return []
