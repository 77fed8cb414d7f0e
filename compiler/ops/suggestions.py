"""Suggestions for errors: what people write from PyTorch or Keras, and how it is written here."""

import itertools
import re
from collections.abc import Collection

from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Code, Mistake, misspelt, quoted

_INFERRED = "input sizes are inferred, so leave it out"

# Our operations, with their names elsewhere. Those are in lower case with no underscores, and `{}` is a name's `2d`.
_OPERATIONS = {
    "conv{}": ("convolution{}",),
    "conv_transpose{}": ("conv{}transpose", "deconv{}"),
    "max_pool{}": ("maxpooling{}",),
    "avg_pool{}": ("averagepooling{}", "averagepool{}"),
    "batch_norm": ("batchnorm{}", "batchnormalization"),
    "instance_norm": ("instancenorm{}",),
    "layer_norm": ("layernormalization",),
    "group_norm": ("groupnormalization",),
    "linear": ("dense",),
    "rnn": ("simplernn",),
    "cat": ("concat", "concatenate"),
    "reshape": ("view",),
    "unsqueeze": ("expanddims",),
    "clamp": ("clip",),
    "silu": ("swish",),
    "matmul": ("mm", "bmm"),
    "interpolate": ("upsample",),
}
_SPELLINGS = {other: ours for ours, others in _OPERATIONS.items() for other in others}
# Names from elsewhere that no one operation replaces, with what to write instead.
_INSTEAD = {
    ("dropout{}", "spatialdropout{}"): "use `dropout`, with the spatial axes as its `broadcast_dims`",
    ("identity", "contiguous", "clone"): "it would do nothing, so leave it out",
    ("flatten",): 'merge axes with `rearrange`, whose pattern puts them in parentheses: "n c h w -> n c (h w)"',
    ("transpose",): "reorder axes with `permute`, or with `rearrange`",
    ("bidirectional",): "give the layer `bidirectional=true`",
    ("sequential",): "join layers with `|>`",
    ("timedistributed",): "`linear` works on the last axis at every step",
    ("adaptiveavgpool{}", "globalaveragepooling{}"): "pool whole axes with `mean`",
    ("adaptivemaxpool{}", "globalmaxpooling{}"): "pool whole axes with `amax`",
    ("zeropad{}", "zeropadding{}"): "use `pad`",
    ("activation",): "name the function itself, as in `|> relu`",
    ("separableconv{}", "depthwiseconv{}"): (
        "depthwise is `groups` equal to the channels, and separable is that, then a 1×1"
    ),
    ("upsampling{}",): "use `interpolate`",
    ("max",): "use `amax` along axes, or `maximum` of two tensors",
    ("min", "amin"): "use `-amax(-x, dim)` along axes, or `minimum` of two tensors",
    ("argmin",): "use `argmax(-x, dim)`",
    ("log2", "log10"): "divide `log(x)` by the `log` of the base",
    ("rsqrt",): "use `1 / sqrt(x)`",
    ("celu",): "use `alpha * elu(x / alpha)`",
    ("relu6",): "use `clamp(0, 6)`",
    ("len",): "use `size(x, 0)`",
    ("to", "float", "half", "astype"): "use `cast`, as in `cast(f16)`",
}
_ADVICE = {name: advice for names, advice in _INSTEAD.items() for name in names}

# Keras means something else by these, so their names alone are not mended.
_KERAS_DIFFERS = {
    "BatchNormalization": "Keras's defaults are `dim=-1, eps=1e-3, momentum=0.01`",
    "LayerNormalization": "Keras's default is `eps=1e-3`",
    "GroupNormalization": "Keras's has its channels last, and the default `eps=1e-3`",
    "Reshape": "unlike Keras's, its shape includes the batch",
    "Permute": "unlike Keras's, its list includes the batch, as axis 0",
    "Concatenate": "Keras's default is `dim=-1`",
    "LeakyReLU": "its default slope is PyTorch's 0.01, where Keras's is 0.3",
    **dict.fromkeys(("LSTM", "GRU", "SimpleRNN"), "it reads [time, batch, features]; Keras's is `batch_first=true`"),
}

# Keywords from elsewhere, with the parameters that each may stand for.
_ARGUMENTS = {
    "strides": ("stride",),
    "axis": ("dim", "dims"),
    "axes": ("dims", "dim"),
    "filters": ("out",),
    "units": ("hidden_size", "out_features"),
    "dilation_rate": ("dilation",),
    "pool_size": ("kernel_size",),
    "use_bias": ("bias",),
    "keepdims": ("keepdim",),
    "epsilon": ("eps",),
    "alpha": ("negative_slope",),
    "rate": ("p",),
}
# Keywords whose fix is to leave them out.
_UNNEEDED = dict.fromkeys(("in_channels", "in_features", "input_size", "input_shape"), _INFERRED)
_UNNEEDED |= {"training": "the caller says whether a model is training, so leave it out"}
_UNNEEDED |= {"inplace": "the compiler reuses memory by itself, so leave it out"}
# Keywords whose job is done in another way.
_OTHERWISE = {
    "activation": 'put it after the layer as a stage of its own, such as `|> relu`; "linear" needs none',
    "data_format": "channels are on axis 1; reorder the input with `rearrange`",
    "return_sequences": "a recurrent layer always gives the sequence; `_, h = ...` takes a GRU's last state",
    "return_state": "name the states, as in `y, h, c = lstm(x, 64)`",
    "go_backwards": "`reverse=true` runs backwards, and keeps the order of its output",
    "kernel_initializer": "use `init`, as in `init=xavier_uniform`",
    "recurrent_dropout": "write a cell, with `dropout(h, locked=true)`",
    "hx": "give the initial states as `h=` and `c=`",
    "initial_state": "give the initial states as `h=` and `c=`",
    "device": "the option `device` chooses it for the whole model",
    "dtype": "a layer has the type of its input; use `cast`, or the option `precision`",
}

_RECURRENT = ("lstm", "gru", "rnn")
_SIZE_KEYWORDS = {"out_channels", "kernel_size", "out_features", "hidden_size"}
_AXES = {3: "nct", 4: "nchw", 5: "ncdhw"}

TYPE_NAMES = {dtype.numpy_name: dtype for dtype in DType} | {"half": DType.F16, "double": DType.F64, "long": DType.I64}


def our_name(name: str, known: Collection[str]) -> str | None:
    """The one of `known` that `name` surely stands for, if any: `conv2d` for `Conv2D`, or `cat` for `concat`."""
    key, axes = _key(name)
    by_key = {each.lower().replace("_", ""): each for each in known}
    ours = by_key.get(key.replace("{}", axes)) or _SPELLINGS.get(key, "").format(axes)
    return ours if ours in known else None


def unknown_operation(name: str, known: Collection[str]) -> Mistake:
    """The mistake for a callee that does not exist, with our name for it, advice, or the nearest spelling."""
    message = f"there is no operation or block `{name}`"
    if ours := our_name(name, known):
        notes = [_KERAS_DIFFERS[name]] if name in _KERAS_DIFFERS else []
        return Mistake(
            Code.UNKNOWN_NAME, message, f"did you mean `{ours}`?", notes=notes, respelling=None if notes else ours
        )
    if advice := _ADVICE.get(_key(name)[0]):
        return Mistake(Code.UNKNOWN_NAME, message, advice, respelling="" if advice.endswith("leave it out") else None)
    return misspelt(Code.UNKNOWN_NAME, message, name, known)


def unknown_argument(callee: str, name: str, known: Collection[str]) -> Mistake:
    """The mistake for a keyword that is not among `known`, with our name for it, advice, or the nearest spelling."""
    message = f"`{callee}` has no argument `{name}`"
    if ours := next((each for each in _ARGUMENTS.get(name, ()) if each in known), None):
        return Mistake(Code.ARGUMENTS, message, f"did you mean `{ours}`?", argument=name, respelling=ours)
    if name in _UNNEEDED:
        return Mistake(Code.ARGUMENTS, message, _UNNEEDED[name], argument=name, respelling="")
    if name.endswith("activation") and "num_layers" in known:
        help = "`lstm` and `gru` use tanh and sigmoid, and `rnn` takes `nonlinearity`; for any other, write a `cell`"
        return Mistake(Code.ARGUMENTS, message, help, argument=name)
    if name in _OTHERWISE:
        return Mistake(Code.ARGUMENTS, message, _OTHERWISE[name], argument=name)
    return misspelt(Code.ARGUMENTS, message, name, known, f"it takes {quoted(known)}", argument=name)


def given_twice(callee: str, name: str) -> Mistake:
    """The mistake for an argument that is given twice, as when PyTorch's leading input size shifts the others."""
    shifted = name in ("kernel_size", "num_layers", "hidden_size", "out", "out_features")
    help = "if the first number is the input's size, leave it out, since that is inferred" if shifted else None
    return Mistake(Code.ARGUMENTS, f"`{callee}` is given `{name}` twice", help, argument=name)


def has_constructor_arguments(
    written: str, operation: str, positional: list[object], keywords: Collection[str]
) -> bool:
    """Whether a call of a PyTorch class starts with the input size, as `Conv1d(80, 128, 5)` does.

    `written` is the class's name, and `operation` is ours for it. Keras, whose names end in `D`, takes no input size.
    """
    if "conv" in operation:
        needed = 2
    elif operation in ("linear", *_RECURRENT):
        needed = 1
    else:
        return False
    input, *others = positional or [None]
    numbers = [*itertools.takewhile(lambda each: type(each) in (int, tuple), others)]
    is_pytorch = written[0].isupper() and "D" not in written
    if not (is_pytorch and numbers and len(numbers) + len(_SIZE_KEYWORDS.intersection(keywords)) > needed):
        return False
    return not isinstance(input, Value) or numbers[0] in input.shape[1:]


def leads_with_input_size(operation: str, positional: list[object]) -> bool:
    """Whether a call of one of our operations seems to start with the input size, as in `conv1d(80, 128, 5)`.

    Such a call may well compile, with each number taken for the parameter after the one that was meant.
    """
    match positional:
        case [_, int(), int(second), *_] if operation == "linear":
            return type(second) is int
        case [Value(shape=(*_, features)), first, int(layers), *_] if operation in _RECURRENT:
            return first == features and layers > 12
        case [Value(shape=(_, channels, *_)), first, int(kernel), stride, *_] if operation.startswith("conv"):
            strides = [each for each in (stride if isinstance(stride, tuple) else [stride]) if isinstance(each, int)]
            like_kernels = all(each % 2 or 8 * each <= kernel for each in strides)
            return first == channels and kernel >= 8 and kernel % 2 == 0 and like_kernels
    return False


def as_sequence(input: Value, batch_first: bool) -> str | None:
    """The `rearrange` that turns a convolution's result into a recurrent layer's input, if that is clear.

    Time is the axis after the batch whose size is symbolic, or else the last.
    """
    if input.rank not in _AXES or not isinstance(input.shape[1], int):
        return None
    names = _AXES[input.rank]
    varying = [k for k, size in enumerate(input.shape) if k > 0 and not isinstance(size, int)]
    if len(varying) > 1:
        return None
    time = names[varying[0] if varying else -1]
    features = " ".join(name for name in names[1:] if name != time)
    leading = f"n {time}" if batch_first else f"{time} n"
    return f'rearrange("{" ".join(names)} -> {leading} {f"({features})" if input.rank > 3 else features}")'


def as_channels_first(input: Value, rank: int, graph: Graph) -> str | None:
    """The stage that puts a convolution's channels on axis 1, if they are missing or last.

    They are last in Keras, and after a recurrent layer.
    """
    if input.rank == rank - 1:
        return "unsqueeze(1)" if rank == 3 or not isinstance(input.shape[1], int) else None
    if input.rank != rank or not isinstance(input.shape[-1], int):
        return None
    batch, channels, *others = list(_AXES[rank])
    leading = [size for value in graph.inputs.values() for size in value.shape[:1]]
    if rank == 3 and (input.shape[1] in leading or str(input.shape[1]).lower() in ("n", "b", "batch")):
        return 'rearrange("t n c -> n c t")'
    return f'rearrange("{" ".join([batch, *others, channels])} -> {" ".join(_AXES[rank])}")'


def _key(name: str) -> tuple[str, str]:
    """A name as the tables spell it, and the `2d` or the like that `{}` replaces in it."""
    plain = name.lower().replace("_", "")
    axes = re.search("[123]d", plain)
    return (plain.replace(axes[0], "{}", 1), axes[0]) if axes else (plain, "")
