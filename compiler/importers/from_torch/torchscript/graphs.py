"""Writes a TorchScript graph as a Python function, which is then traced like any other code of the user's.

The function has the file name and the line numbers of the code that was scripted, so that a refusal points there.
Names, strings and tensors from the graph are bound as globals, and never become part of the text.
"""

import ast
import functools
import inspect
import keyword
import math
import re
from collections import Counter, namedtuple
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from cgraph.compiler.importers.from_torch.torchscript.operators import (
    is_instance,
    library_function,
    refuse,
    spelling_of,
)

PACKAGE = "__torch__"
"""The Python module that the functions claim to be from. As it is not a library's, they count as the user's code."""
_IGNORED = {"cgraph::place", "prim::Print", "aten::warn", "aten::set_grad_enabled"}
# A scripted node's place, and then a frame of a traced node's stack.
_PLACES = re.compile(r'^  File "(.*)", line (\d+)|^(\S.*)\((\d+)\): \S+$', re.MULTILINE)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]torch(?=[/\\])")
_TORCH = Path(torch.__file__).parent


def python_function(script: Any, modules: Collection[str] = ()) -> Callable[..., Any]:
    """The function for a TorchScript function or method. `modules` name the types whose methods exist in Python."""
    body = _written(script.graph.copy(), script.name, modules)
    signature = inspect.Signature(list(_parameters(script.schema.arguments)))

    def function(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return body(*call.arguments.values())

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _parameters(arguments: Sequence[Any]) -> Iterator[inspect.Parameter]:
    for place, each in enumerate(arguments):
        name = each.name if each.name.isidentifier() and not keyword.iskeyword(each.name) else f"argument_{place}"
        kind = inspect.Parameter.KEYWORD_ONLY if each.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        default = each.default_value if each.has_default_value() else inspect.Parameter.empty
        yield inspect.Parameter(name, kind, default=default)


def _written(graph: Any, name: str, modules: Collection[str]) -> Any:
    """The function that takes a graph's inputs and gives its output. It changes the graph."""
    files = Counter(file for node in _nodes(graph) for file, _ in _users_first(_places(node))[:1])
    file, _ = next(iter(_users_first(files.most_common())), ("<TorchScript>", 0))
    _inline(graph, modules)
    writer = _Writer(file, modules)
    writer.emit(0, f"def function({_names(graph.inputs())}):")
    writer.block(1, graph)
    writer.emit(1, f"return {_names(graph.outputs()).removesuffix(', ')}")
    tree = ast.parse("\n".join(text for text, _ in writer.lines))
    for each in ast.walk(tree):
        if isinstance(each, ast.stmt | ast.expr | ast.arg | ast.keyword):
            each.lineno = each.end_lineno = writer.lines[each.lineno - 1][1]
            each.col_offset = each.end_col_offset = 0
    exec(compile(tree, file, "exec"), writer.namespace)
    function = writer.namespace["function"]
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def _inline(graph: Any, modules: Collection[str]) -> None:
    """Inlines the calls that Python cannot make. It can call modules, and PyTorch's functions, which have stand-ins."""
    for call in [node for node in _nodes(graph) if node.kind() in ("prim::CallFunction", "prim::CallMethod")]:
        callee, *arguments = call.inputs()
        name = callee.type().annotation_str
        if call.kind() == "prim::CallMethod" and (callee.type().is_interface_type() or name in modules):
            node = graph.create("cgraph::method", [callee, *arguments], 1).s_("name", call.s("name"))
        elif library_function(name, len(arguments)):
            node = graph.create("cgraph::function", arguments, 1).s_("name", name)
        else:  # the call's line outlasts it in this
            node = graph.create("cgraph::place", 0)
        node.copyMetadata(call).insertBefore(call)
        if node.outputsSize():
            node.output().setType(call.output().type())
            call.replaceAllUsesWith(node)
            call.destroy()
    torch._C._jit_pass_inline(graph)


class _Writer:
    """Collects the lines of a function.

    lines: each with the line of `file` that it stands for.
    namespace: the function's globals.
    """

    def __init__(self, file: str, modules: Collection[str]) -> None:
        self._file, self._modules, self._line = file, modules, 1
        self.lines: list[tuple[str, int]] = []
        self.namespace: dict[str, Any] = {"__name__": PACKAGE, "math": math, "torch": torch}

    def emit(self, depth: int, text: str) -> None:
        self.lines.append((" " * depth + text, self._line))

    def block(self, depth: int, block: Any) -> None:
        for node in block.nodes():
            kind = node.kind()
            if kind != "prim::Constant":  # which are pooled at the top
                self._line = next((line for file, line in _places(node) if file == self._file), self._line)
            if kind == "prim::If":
                self._branch(depth, node)
            elif kind == "prim::Loop":
                self._loop(depth, node)
            elif kind not in _IGNORED:
                self.emit(depth, self._statement(node))

    def _branch(self, depth: int, node: Any) -> None:
        for head, block in zip((f"if {_name(node.input())}:", "else:"), node.blocks()):
            self.emit(depth, head)
            self.block(depth + 1, block)
            self.emit(depth + 1, f"({_names(node.outputs())}) = ({_names(block.outputs())})")

    def _loop(self, depth: int, node: Any) -> None:
        """A loop, whose inputs are the most steps, whether to begin, and the values that it carries."""
        [body], (most, *first) = node.blocks(), node.inputs()
        step, *carried = body.inputs()
        goes_on = f"{_name(step)}_goes_on"
        self.emit(depth, f"{goes_on}, {_names(carried)} = {_names(first)}")
        self.emit(depth, f"for {_name(step)} in range({_name(most)}):")
        self.emit(depth + 1, f"if not {goes_on}: break")
        self.block(depth + 1, body)
        self.emit(depth + 1, f"{goes_on}, {_names(carried)} = {_names(body.outputs())}")
        self.emit(depth, f"({_names(node.outputs())}) = ({_names(carried)})")

    def _statement(self, node: Any) -> str:
        inputs, outputs = list(map(_name, node.inputs())), _names(node.outputs())
        if node.kind() == "prim::RaiseException":
            return f"raise RuntimeError({inputs[0]})"
        if (expression := self._expression(node, inputs)) is None:
            is_ignored = node.kind() == "prim::PythonOp"
            subject = "a method marked `torch.jit.ignore`" if is_ignored else f"TorchScript's `{node.kind()}`"
            # A `raise` here would pass for the module's own assertion, and the branch to it would be dropped.
            return f"{self._bound(refuse)}({self._bound(subject)})"
        if node.outputsSize() == 1 and not node.kind().endswith("Unpack"):
            outputs = _name(node.output())
        return f"{outputs} = {expression}" if outputs else expression

    def _expression(self, node: Any, inputs: list[str]) -> str | None:
        """The Python for a node's result or results, or `None` if it has none."""
        kind, listed = node.kind(), _names(node.inputs())
        name = self._bound(node.s("name")) if node.hasAttribute("name") else None
        match kind:
            case "prim::Constant":
                is_function = node.output().type().kind() == "FunctionType"  # its calls have been inlined
                return "None" if is_function else self._constant(node.output().toIValue())
            case "prim::GetAttr":
                return f"getattr({inputs[0]}, {name})"
            case "prim::SetAttr":
                return f"setattr({inputs[0]}, {name}, {inputs[1]})"
            case "cgraph::method":  # a module is called as such, so that the trace knows its path
                method = inputs[0] if node.s("name") == "forward" else f"getattr({inputs[0]}, {name})"
                return f"{method}({', '.join(inputs[1:])})"
            case "cgraph::function":
                return f"{self._bound(library_function(node.s('name'), len(inputs)))}({listed})"
            case "prim::ListConstruct":
                return f"[{listed}]"
            case "prim::TupleConstruct":
                fields = _fields(node.output().type())
                return f"{self._bound(_named_tuple(fields))}({listed})" if fields else f"({listed})"
            case "prim::DictConstruct":
                return f"{{{', '.join(f'{key}: {value}' for key, value in zip(inputs[::2], inputs[1::2]))}}}"
            case "prim::CreateObject":
                return f"{self._bound(SimpleNamespace)}()"
            case "prim::isinstance":
                return f"{self._bound(is_instance)}({inputs[0]}, {self._bound(node.tys('types'))})"
            case "prim::Enter" | "prim::Exit":
                return "None" if node.input().type().annotation_str.endswith(".no_grad") else None
            case "prim::fork":
                return f"{self._bound(_written(node.g('Subgraph').copy(), 'fork', self._modules))}({listed})"
            case "prim::PythonOp":  # a function that scripting was told to ignore
                takes_objects = any(each.type().kind() == "ClassType" for each in node.inputs())
                return None if takes_objects or node.scalar_args() else f"{self._bound(node.pyobj())}({listed})"
            case "aten::is_autocast_enabled" if Path(self._file).is_relative_to(_TORCH / "nn" / "modules"):
                return "True"  # attention layers ask only in order to choose a fused kernel, which cannot be decomposed
            case "aten::Int" if _only_wraps_a_size(node.input()):  # as a trace does with every size that it reads
                return _name(node.input().node().input())
            case "aten::len" if node.input().type().kind() == "TensorType":  # `len` would freeze a size
                return f"{inputs[0]}.size(0)"
        spelling = spelling_of(node, self._bound)
        return spelling and spelling.format(*inputs, rest=", ".join(inputs[1:]))

    def _constant(self, value: Any) -> str:
        return f"{self._bound(value)}.copy()" if isinstance(value, list | dict) else self._bound(value)

    def _bound(self, value: Any) -> str:
        """The name of a new global with this value."""
        name = f"constant_{len(self.namespace)}"
        self.namespace[name] = value
        return name


def _name(value: Any) -> str:
    return f"value_{value.unique()}"


def _names(values: Any) -> str:
    """The values' names, each with a comma after it, as in a tuple of any length."""
    return "".join(f"{_name(value)}, " for value in values)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _only_wraps_a_size(tensor: Any) -> bool:
    is_wrapper = tensor.node().kind() == "prim::NumToTensor" and tensor.node().input().type().kind() == "IntType"
    return is_wrapper and all(use.user.kind() == "aten::Int" for use in tensor.uses())


def _places(node: Any) -> list[tuple[str, int]]:
    """The files and lines that a node came from, innermost first. PyTorch's are moved to where it is installed here."""
    found = ((a or c, int(b or d)) for a, b, c, d in _PLACES.findall(node.sourceRange()))
    return [(_INSTALLED.sub(lambda _: str(_TORCH), file), line) for file, line in found]


def _users_first(places: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    return sorted(places, key=lambda place: Path(place[0]).is_relative_to(_TORCH))


def _fields(kind: Any) -> tuple[str, ...]:
    """The fields of a named tuple's type, which only its text gives. A plain tuple has none."""
    pattern = ", ".join(rf"(\w+) : {re.escape(each.str())}" for each in kind.elements())
    match = re.fullmatch(rf"NamedTuple\({pattern}\)", kind.str())
    return match.groups() if match else ()


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("NamedTuple", fields, rename=True)
