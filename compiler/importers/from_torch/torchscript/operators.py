"""TorchScript's operators in Python.

A table has the text for an operator's name, alone or with its overload or its number of inputs, as in `size/1`. `{0}`
stands for the first input, and `{rest}` for all after it. PyTorch's `sym_` functions are those that freeze no size.
"""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils import rnn

from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.refusals import refusal

QUERIES = {name: f"{{0}}.{name}({{rest}})" for name in ("dim", "numel", "item", "size", "stride", "squeeze")}
"""The operators on tensors that are called as methods, since that is where a trace watches for them."""
QUERIES |= {"size/1": "list({0}.size())", "stride/1": "list({0}.stride())", "squeeze_": "{0}.squeeze_({rest})"}
QUERIES |= {"is_nonzero": "bool({0})", "is_floating_point": "{0}.is_floating_point()", "is_complex": "{0}.is_complex()"}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%", "__is__": "is"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__isnot__": "is not"}
_INFIX |= {"__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<", "__rshift__": ">>"}
_SAME = ("ListUnpack", "TupleUnpack", "unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional", "wait")
_METHODS = ("insert", "pop", "remove", "index", "count", "copy", "get", "setdefault", "format", "cpu")
_IN_PLACE = ("append", "extend", "clear", "reverse", "update")
_ATTRIBUTES = ("device", "data", "requires_grad", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_quantized")
_NUMBER = "({0}.item() if torch.is_tensor({0}) else {0})"

SPELLINGS = {f"{name}/2": f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()}
"""The operators on numbers, strings and containers, some of which share a name with one on tensors."""
SPELLINGS |= dict.fromkeys(_SAME, "{0}")
SPELLINGS |= {name: f"{{0}}.{name}({{rest}})" for name in _METHODS}
SPELLINGS |= {name: f"{{0}}.{name}({{rest}}) or {{0}}" for name in _IN_PLACE}
SPELLINGS |= {name: f"{{0}}.{name}" for name in _ATTRIBUTES}
SPELLINGS |= {name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")}
SPELLINGS |= {name: f"{name}({{0}})" for name in ("len", "list", "str", "abs", "sum", "any", "all", "sorted")}
SPELLINGS |= {f"{name}/1": f"{name}({{0}})" for name in ("min", "max")}
SPELLINGS |= {f"{name}/2": f"torch.sym_{name}({{0}}, {{1}})" for name in ("min", "max")}
SPELLINGS |= {name: f"math.{name}({{0}})" for name in ("floor", "ceil")}
SPELLINGS |= dict.fromkeys(("Int", "IntImplicit"), f"torch.sym_int({_NUMBER})")
SPELLINGS |= dict.fromkeys(("Float", "FloatImplicit"), f"torch.sym_float({_NUMBER})")
SPELLINGS |= dict.fromkeys(("__getitem__", "TupleIndex"), "{0}[{1}]")
SPELLINGS |= {
    "Uninitialized": "None",
    "Bool": "bool({0})",
    "ScalarImplicit": "{0}.item()",
    "tolist": "{0}.tolist()",
    "shape": "list({0}.size())",
    "neg": "-{0}",
    "__not__": "not {0}",
    "pow": "torch.sym_float({0}) ** {1}",
    "pow.int_to_int": "{0} ** {1}",
    "sqrt": "torch.sym_sqrt({0})",
    "round": "torch.sym_float(round({0}))",
    "add_": "{0}.extend({1}) or {0}",
    "sort/2": "{0}.sort(reverse={1})",
    "slice/4": "{0}[{1}:{2}:{3}]",
    "__contains__": "{1} in {0}",
    "_set_item": "{0}.__setitem__({1}, {2}) or {0}",
    "Delete": "{0}.__delitem__({1})",
    "__range_length": "torch.sym_max(-(({0} - {1}) // {2}), 0)",
    "__derive_index": "{1} + {0} * {2}",
    "ModuleContainerIndex": "{0}._modules[{1} if isinstance({1}, str) else list({0}._modules)[{1}]]",
    "EnumName": "{0}.name",
    "EnumValue": "{0}.value",
}

# TorchScript holds these as their places here.
_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double]
_DTYPES += [torch.chalf, torch.cfloat, torch.cdouble, torch.bool]
_DTYPES += [torch.qint8, torch.quint8, torch.qint32, torch.bfloat16]
_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
_ENUMS = {"ScalarType": _DTYPES, "MemoryFormat": _FORMATS, "Layout": [torch.strided, torch.sparse_coo]}


def _pad_packed(data: Any, batch_sizes: Any, batch_first: bool, value: float, length: Any) -> Any:
    """What a trace records for `pad_packed_sequence`, which gives the longest row's length if it had no other."""
    total = None if statically_known_true(length == batch_sizes.shape[0]) else length
    return rnn.pad_packed_sequence(rnn.PackedSequence(data, batch_sizes), batch_first, value, total)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "prim::dtype": lambda x: _DTYPES.index(x.dtype),
    "prim::NumToTensor": lambda n: torch.tensor(n, dtype=torch.double if type(n) in (float, torch.SymFloat) else None),
    "aten::_convolution": lambda *args: torch.convolution(*args[:9]),  # what a trace records, with cuDNN's flags
    "aten::select": lambda x, dim, index: x.select(dim, index) if dim else x[index],  # a trace watches `batch_sizes[0]`
    "aten::pad": torch.nn.functional.pad,
    "aten::_pack_padded_sequence": lambda *args: rnn.pack_padded_sequence(*args)[:2],
    "aten::_pad_packed_sequence": _pad_packed,
    "aten::stack": torch.stack,
    "aten::cat": torch.cat,
    "aten::tensor": torch.tensor,
    "aten::as_tensor": torch.as_tensor,
}
_LIBRARY = "torch.functional", "torch.nn.functional", "torch.nn.utils.rnn"
_BINDINGS = torch._C._VariableFunctions, torch._C._nn, torch._C._fft, torch._C._linalg, torch._C.TensorBase
_TYPES = {"TensorType": torch.Tensor, "NoneType": type(None), "StringType": str, "BoolType": bool | torch.SymBool}
_TYPES |= {"IntType": int | torch.SymInt, "FloatType": float | torch.SymFloat, "AnyListType": list}
_TYPES |= {"AnyTupleType": tuple}


def library_function(name: str, count: int) -> Any:
    """PyTorch's Python for the scripted function of that qualified name, if it takes the same `count` of arguments."""
    module, _, short = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", name).rpartition(".")
    function = getattr(sys.modules[module], short, None) if module in _LIBRARY and short[0] != "_" else None
    if not inspect.isfunction(function):
        return None
    parameters = inspect.signature(function).parameters
    is_plain = all(each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters.values())
    return function if is_plain and len(parameters) == count and "dtype" not in parameters else None


def spelling_of(node: Any, bound: Callable[[Any], str]) -> str | None:
    """The text for a node's operator, as in the tables, or `None`. `bound` gives a name to a function that it calls."""
    schema = None if node.schema() == "(no schema)" else torch._C.parse_schema(node.schema())
    name, count = re.sub("^(aten|prim)::", "", node.kind()), node.inputsSize()
    # Such a twin takes a list of indices with no `None` in it, and is otherwise its namesake.
    overload = re.sub("_?hacked_twin", "", schema.overload_name) if schema else ""
    is_for_tensors = torch._C._dispatch_has_kernel(f"{node.kind()}.{overload}".rstrip("."))
    table = QUERIES if is_for_tensors else QUERIES | SPELLINGS
    if keys := [key for key in (f"{name}.{overload}", f"{name}/{count}", name) if key in table]:
        return table[keys[0]]
    if schema is None or (
        schema.is_mutable and not is_for_tensors and _type_name(schema.arguments[0].type) != "Tensor"
    ):
        return None  # the operator would change a copy of a container
    return f"{bound(_operator(schema, overload))}({'{0}, {rest}' if count else ''})"


def _operator(schema: Any, overload: str) -> Callable[..., Any]:
    """The function that takes a node's inputs and calls the operator, by a name that has a stand-in if there is one."""
    space, _, name = schema.name.partition("::")
    bindings = (getattr(each, name, None) for each in _BINDINGS if space == "aten")
    function = _FUNCTIONS.get(schema.name) or next((each for each in bindings if each in STAND_INS), None)
    parameters = [(each.name, each.kwarg_only, _ENUMS.get(_type_name(each.real_type))) for each in schema.arguments]

    def call(*inputs: Any) -> Any:
        args, kwargs = [], {}
        for (parameter, is_keyword, enum), value in zip(parameters, inputs, strict=True):
            value = enum[value] if enum and isinstance(value, int) else value
            if not is_keyword:
                args.append(value)
            elif value is not None or not function:
                kwargs[parameter] = value
        if function:
            return function(*args, **kwargs)
        return getattr(getattr(getattr(torch.ops, space), name), overload or "default")(*args, **kwargs)

    return call


def _type_name(kind: Any) -> str:
    """The name of a type, or of the one that it makes optional."""
    return str((kind.getElementType() if kind.kind() == "OptionalType" else kind).kind()).removesuffix("Type")


def refuse(subject: str) -> NoReturn:
    """Raises the refusal of a part of TorchScript that a twin cannot run."""
    raise refusal(f"{subject} is not supported", "import the module as it was before it was scripted")


def is_instance(value: Any, kinds: Sequence[Any]) -> bool:
    """Whether a value has one of these TorchScript types."""

    def fits(value: Any, kind: Any) -> bool:
        parts = kind.containedTypes()
        match kind.kind():
            case "OptionalType" | "UnionType":
                return is_instance(value, parts) or (value is None and kind.kind() == "OptionalType")
            case "ListType":
                return isinstance(value, list) and all(fits(each, parts[0]) for each in value)
            case "TupleType":
                return isinstance(value, tuple) and len(value) == len(parts) and all(map(fits, value, parts))
            case "DictType":
                return isinstance(value, dict) and all(all(map(fits, pair, parts)) for pair in value.items())
            case "IntType" if isinstance(value, bool):
                return False
        if kind.kind() not in _TYPES:
            refuse(f"TorchScript's test for the type `{kind}`")
        return isinstance(value, _TYPES[kind.kind()])

    return any(fits(value, kind) for kind in kinds)
