"""Random calls of the operations that compute. Importing it registers a generator for every operation."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support import random_indexing, random_moves, random_spectra  # noqa: F401
from support.case_drawing import Case, Free, Wrapped, generates, ranks, written

PRODUCTS = [*ranks("conv"), *ranks("conv_transpose"), "linear", "matmul"]
FILTER_GRADIENTS = [f"{name}_weight" for name in ranks("conv")]
OPTIONS = {
    "softplus": lambda d: {"beta": d.choice([1, 0.5, 3]), "threshold": d.choice([20, 1.25])},
    "elu": lambda d: {"alpha": d.choice([1, 0.3])},
    "gelu": lambda d: {"approximate": d.choice(["none", "tanh"])},
    "leaky_relu": lambda d: {"negative_slope": d.choice([0.01, 2.5])},
    "clamp": lambda d: d.choice([{"min": -1}, {"max": 0.5}, {"min": -1, "max": 2}, {"min": 1, "max": -1}]),
}
UNARY = [*OPTIONS, "relu", "sigmoid", "tanh", "selu", "silu", "mish", "hardsigmoid", "hardswish", "softsign"]
UNARY += ["exp", "log", "sqrt", "abs", "neg", "logsigmoid", "erf", "log1p", "expm1", "sin", "cos"]
UNARY += ["floor", "ceil", "round", "atan", "sinh", "cosh", "asinh", "erfc"]
BINARY = ["add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "minimum", "maximum"]
BINARY += ["lt", "le", "gt", "ge", "eq", "ne", "atan2", "hypot"]


def _fixed(shape, *axes):
    return [int(size) if {axis, axis - len(shape)} & {*axes} else size for axis, size in enumerate(shape)]


@generates(*UNARY)
def unary(d, name):
    options, function = OPTIONS.get(name, lambda d: {})(d), getattr(F, name, None) or getattr(torch, name)
    types = {"a": "i64"} if name in ("floor", "ceil", "round") and d.random() < 0.3 else {}
    call, positive = written(name, "a", **options), name in ("log", "log1p", "sqrt")
    return Case(call, [d.shape(0)], lambda a: function(a, **options), types=types, positive=positive)


@generates("relu_backward", "softplus_backward")
def activation_gradient(d, name):
    options = OPTIONS["softplus"](d) if name == "softplus_backward" else {}

    def forward(a, b):
        a, b = torch.broadcast_tensors(a, b)
        if options:
            return torch.ops.aten.softplus_backward(a, b, *options.values())
        return torch.ops.aten.threshold_backward(a, b, 0)

    return Case(written(name, "a", "b", **options), d.broadcasting(2), forward)


@generates("tan", "asin", "acos", "atanh", "acosh")
def away_from_poles(d, name):
    offset = 2 * (name == "acosh")
    return Case(f"{name}(tanh(a) / 2 + {offset})", [d.shape(0)], lambda a: getattr(torch, name)(a.tanh() / 2 + offset))


@generates(*BINARY)
def binary(d, name):
    function, positive = getattr(torch, name), name == "pow"
    if d.random() < 0.3:
        number = torch.tensor(d.choice([2.0, -1.5, 0.5]), dtype=torch.float64)
        return Case(f"{name}(a, {number.item()})", [d.shape()], lambda a: function(a, number), positive=positive)
    if name not in ("div", "pow", "atan2", "hypot") and d.random() < 0.4:
        types = {"a": d.choice(["i32", "i64"]), "b": "i32"}
        return Case(f"{name}(a, b * 2 + 1)", d.broadcasting(2), lambda a, b: function(a, b * 2 + 1), types=types)
    right = "minimum(b, 3)" if positive else "b"
    reference = (lambda a, b: function(a, b.minimum(torch.tensor(3)))) if positive else function
    return Case(f"{name}(a, {right})", d.broadcasting(2), reference, positive=positive)


@generates("logical_and", "logical_or", "logical_not")
def logical(d, name):
    count = 1 if name == "logical_not" else 2
    return Case(
        written(name, *"ab"[:count]), d.broadcasting(count), getattr(torch, name), types=dict.fromkeys("ab", "bool")
    )


@generates("bitwise_and", "bitwise_or", "bitwise_xor")
def bitwise(d, name):
    types = {"a": d.choice(["i32", "i64"]), "b": "i32"}
    return Case(f"{name}(a, b)", d.broadcasting(2), getattr(torch, name), types=types)


@generates("where")
def where(d, name):
    return Case("where(a, b, c)", d.broadcasting(3), torch.where, types={"a": "bool"})


@generates("cast")
def cast(d, name):
    targets = {"f16": torch.half, "bf16": torch.bfloat16, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
    target, source = d.choice(list(targets)), d.choice(["f32", "i64", "bool"])
    types = {} if source == "f32" else {"a": source}
    return Case(f"a |> cast({target}) |> cast(f64)", [d.shape()], lambda a: a.to(targets[target]).double(), types=types)


@generates("dropout")
def dropout(d, name):
    shape = d.shape()
    options = d.choice([{}, {"p": 0}, {"p": 0.25, "broadcast_dims": d.axis(shape)}])
    return Case(written(name, "a", **options), [shape], lambda a: F.dropout(a, training=False))


@generates("detach")
def detach(d, name):
    if d.flag():
        return Case("detach(a) * a", [d.shape()], lambda a: a.detach() * a)
    return Case("detach(a, a > 0)", [d.shape()], lambda a: torch.where(a > 0, a.detach(), a))


@generates("inference_only")
def inference_only(d, name):
    return Case('inference_only(a, "it is a test")', [d.shape()], torch.clone)


@generates("prelu")
def prelu(d, name):
    shape = _fixed(d.shape(2), 1)
    slopes = d.choice([1, shape[1]])
    return Case(f'prelu(a, {slopes}, name="l")', [shape], nn.PReLU(slopes))


@generates("glu")
def glu(d, name):
    shape = d.shape()
    dim = d.axis(shape)
    shape[dim] = type(shape[dim])(shape[dim] + shape[dim] % 2)
    return Case(written(name, "a", dim=dim), [shape], lambda a: F.glu(a, dim))


def _filter_options(d, axes, sizes):
    """`sizes` gives the input's spatial sizes, from how far the filter reaches."""
    groups = d.choice([1, 1, 2, 8])
    channels, out = (groups * (d.choice([1, 1, 4]) if groups > 1 else d.width()) for _ in range(2))
    options = {"kernel_size": d.ints(axes, 1, 4), "stride": d.ints(axes, 1, 3), "dilation": d.ints(axes, 1, 2)}
    reach = [step * (kernel - 1) + 1 for kernel, step in zip(options["kernel_size"], options["dilation"])]
    extras = {"mode": d.choice(["cross_correlation", "convolution"]), "name": "l"}
    shape = _fixed(d.operand([d.size(1, 3), channels, *map(sizes, reach)]), 1)
    return shape, out, options | {"groups": math.gcd(groups, shape[1]), "bias": d.flag()}, reach, extras


def _with_positions(x):
    """PyTorch would refuse this too, if it did the padding itself."""
    if 0 in x.shape[2:]:
        raise ValueError("a spatial axis is empty")
    return x


def _filtered(layer, x, mode):
    flipped = layer.weight.flip(list(range(2, x.ndim))) if mode == "convolution" else layer.weight
    return torch.func.functional_call(layer, {"weight": flipped}, x)


def _padding(d, shape, reach, strides):
    """A convolution's argument, and the amounts for `F.pad`."""
    padding, amounts = [d.choice([d.randint(0, 2), "valid", "same", "causal", d.ints(2, 0, 2)]) for _ in reach], []
    for each, size, r, stride in zip(padding, shape[2:], reach, strides):
        same = max((-(-size // stride) - 1) * stride + r - size, 0)
        named = {"valid": [0, 0], "same": [same // 2, same - same // 2], "causal": [r - 1, 0]}
        amounts[:0] = each if isinstance(each, list) else named.get(each, [each, each])
    return padding, amounts


@generates(*ranks("conv"))
def convolution(d, name):
    axes = int(name[-2])
    shape, out, options, reach, extras = _filter_options(d, axes, lambda r: d.size(max(r, 3), r + 6))
    padding, amounts = _padding(d, shape, reach, options["stride"])
    mode = d.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    layer = getattr(nn, f"Conv{axes}d")(shape[1], out, **options)

    def forward(a):
        padded = F.pad(_with_positions(a), amounts, "constant" if mode == "zeros" else mode)
        return _filtered(layer, padded, extras["mode"])

    call = written(name, "a", str(out), **options, padding=padding, padding_mode=mode, **extras)
    return Case(call, [shape], Wrapped(layer, forward))


@generates(*FILTER_GRADIENTS)
def filter_gradient(d, name):
    shape, out, options, reach, _ = _filter_options(d, int(name[4]), lambda r: d.size(max(r, 3), r + 6))
    padding, amounts = _padding(d, shape, reach, options["stride"])
    size = [out, shape[1] // options["groups"], *options["kernel_size"]]
    options = {key: options[key] for key in ("stride", "dilation", "groups")}
    sizes = F.pad(torch.empty(shape), amounts).shape[2:]
    positions = [max((n - r) // stride + 1, 1) for n, r, stride in zip(sizes, reach, options["stride"])]

    def forward(a, b):
        weight = torch.zeros(size, dtype=a.dtype, requires_grad=True)
        with torch.enable_grad():
            result = getattr(F, name[:6])(F.pad(_with_positions(a), amounts), weight, **options)
            return torch.autograd.grad(result, weight, b, create_graph=a.requires_grad or b.requires_grad)[0]

    call = written(name, "a", str(size), "b", **options, padding=padding)
    return Case(call, [shape, [shape[0], out, *(d.choice([n, Free(n)]) for n in positions)]], forward)


@generates(*ranks("conv_transpose"))
def transposed(d, name):
    axes = int(name[-2])
    shape, out, options, _, extras = _filter_options(d, axes, lambda r: d.size(5, 8))
    options["output_padding"] = [d.randrange(max(steps)) for steps in zip(options["stride"], options["dilation"])]
    padding = [d.choice([d.randint(0, 2), d.ints(2, 0, 2)]) for _ in range(axes)]
    cuts = [-n for each in padding[::-1] for n in (each if isinstance(each, list) else [each, each])]
    layer = getattr(nn, f"ConvTranspose{axes}d")(shape[1], out, **options)

    def forward(a):
        return _with_positions(F.pad(_filtered(layer, _with_positions(a), extras["mode"]), cuts))

    call = written(name, "a", str(out), **options, padding=padding, **extras)
    return Case(call, [shape], Wrapped(layer, forward))


@generates("lstm", "gru", "rnn")
def recurrent(d, name):
    features, hidden, batch, steps = d.width(), d.choice([2, 5, 8, 37, 64]), d.size(1, 5), d.size(1, 9)
    options = {"num_layers": d.randint(1, 3), "bias": d.flag(), "batch_first": d.flag(), "bidirectional": d.flag()}
    leading = [batch, steps] if options["batch_first"] else [steps, batch]
    shape = _fixed(d.operand([*leading, features]), 2)
    batch, features = shape[not options["batch_first"]], shape[2]
    options |= {"proj_size": d.randrange(hidden)} if name == "lstm" and d.flag() else {}
    options |= {"nonlinearity": d.choice(["tanh", "relu"])} if name == "rnn" else {}
    layer, reverse = getattr(nn, name.upper())(features, hidden, **options), not options["bidirectional"] and d.flag()
    widths = [options.get("proj_size") or hidden, hidden][: 1 + (name == "lstm")]
    states = [[options["num_layers"] * (1 + options["bidirectional"]), batch, width] for width in widths] * d.flag()
    time = [int(options["batch_first"])] * reverse

    def forward(a, *initial):
        output, final = layer(a.flip(time), (initial if name == "lstm" else initial[0]) if initial else None)
        return output.flip(time), final

    given = ["h=b", "c=c"][: len(states)]
    call = written(name, "a", str(hidden), *given, **options, reverse=reverse, name="l")
    return Case(call, [shape, *states], Wrapped(layer, forward), results=1 + len(widths))


@generates("linear")
def linear(d, name):
    shape, out, bias = _fixed(d.shape(), -1), d.width(), d.flag()
    call = written(name, "a", str(out), bias=bias, name="l")
    return Case(call, [shape], nn.Linear(shape[-1], out, bias))


@generates("matmul")
def matmul(d, name):
    left = [1 if size == 1 else size for size in d.shape()]  # a symbolic size does not broadcast
    batch = [d.choice([size, 1 if size != 1 else d.size()]) for size in [*[1] * d.flag(), *left[:-2]]]
    right = d.choice([[*batch[d.randint(0, 1) :], left[-1], d.width()]] * 3 + [left[-1:], [left[-1], d.width()]])
    return Case("matmul(a, b)", [left, right], torch.matmul)


def _with_a_long_axis(d):
    """Rows of a few, of tens and of thousands of elements are shared among threads differently."""
    shape = d.shape()
    dim = d.axis(shape)
    shape[dim] = d.choice([shape[dim], d.size(30, 70), d.size(1100, 1300)])
    return shape, dim


@generates("softmax", "log_softmax")
def softmax(d, name):
    shape, dim = _with_a_long_axis(d)
    return Case(written(name, "a", dim=dim), [shape], lambda a: getattr(a, name)(dim))


@generates("sum", "mean", "amax")
def reduction(d, name):
    (shape, dim), keep = _with_a_long_axis(d), d.flag()
    dim = d.choice([dim, None, d.sample(range(len(shape)), d.randint(1, len(shape)))])
    types = {"a": d.choice(["i32", "bool"])} if name != "mean" and d.random() < 0.3 else {}
    axes = tuple(range(len(shape))) if dim is None else dim
    return Case(written(name, "a", dim=dim, keepdim=keep), [shape], lambda a: getattr(a, name)(axes, keep), types=types)


@generates("cumsum", "cumprod", "logcumsumexp")
def cumulative(d, name):
    shape, dim = _with_a_long_axis(d)
    if name == "cumprod":
        return Case(f"cumprod(cast(a, f64) / 64 + 1, {dim})", [shape], lambda a: (a / 64 + 1).cumprod(dim))
    types = {"a": d.choice(["i32", "bool"])} if name == "cumsum" and d.random() < 0.3 else {}
    return Case(written(name, "a", dim=dim), [shape], lambda a: getattr(a, name)(dim), types=types)


@generates("prod")
def prod(d, name):
    shape, keep = d.shape(), d.flag()
    dim = d.choice([None, d.axis(shape), d.axis(shape)])
    call = written(name, "cast(a, f64) / 64 + 1", dim=dim, keepdim=keep and dim is not None)
    return Case(call, [shape], lambda a: (a / 64 + 1).prod(*(() if dim is None else (dim, keep))))


@generates("norm", "logsumexp")
def measure(d, name):
    (shape, dim), keep, p = _with_a_long_axis(d), d.flag(), d.choice([1, 2, 2, 3, math.inf])
    if name == "logsumexp":
        return Case(written(name, "a * 20", dim=dim, keepdim=keep), [shape], lambda a: (a * 20).logsumexp(dim, keep))
    return Case(written(name, "a", str(p), dim=dim, keepdim=keep), [shape], lambda a: a.norm(p, dim, keep))


def _ending_like(d, last):
    """A shape, and its fixed last sizes."""
    shape = _fixed(d.operand([*(d.size() for _ in range(d.randint(0, 2))), *last]), *range(-len(last), 0))
    return shape, shape[-len(last) :]


@generates("rms_norm")
def rms_norm(d, name):
    last, options = d.ints(d.randint(1, 2), 2, 40), {"eps": d.choice([None, 0.1]), "elementwise_affine": d.flag()}
    shape, last = _ending_like(d, last)
    call = written(name, "a * 128", str(last), **options, name="l")
    layer = nn.RMSNorm(last, **options)
    return Case(call, [shape], Wrapped(layer, lambda a: layer(a * 128)))


@generates("argmax")
def argmax(d, name):
    (shape, dim), keep = _with_a_long_axis(d), d.flag()
    dim, types = d.choice([dim, dim, None]), {"a": "i32"} if d.flag() else {}  # integers tie
    return Case(written(name, "a", dim=dim, keepdim=keep), [shape], lambda a: a.argmax(dim, keep), types=types)


@generates("batch_norm")
def batch_norm(d, name):
    shape, options = d.shape(2, 4), {"eps": d.choice([1e-5, 0.1]), "affine": d.flag()}
    dim = d.choice([1, -1, d.axis(shape)])
    shape = _fixed(shape, dim)
    layer = nn.BatchNorm1d(shape[dim], **options)

    def forward(a):
        moved = a.movedim(dim, -1)
        return layer(moved.reshape(-1, shape[dim])).reshape(moved.shape).movedim(-1, dim)

    return Case(written(name, "a", **options, dim=dim, name="l"), [shape], Wrapped(layer, forward))


@generates("layer_norm")
def layer_norm(d, name):
    shape, last = _ending_like(d, [*d.ints(d.randint(0, 1), 1, 4), d.choice([3, 8, 40, 1100])])
    options = {"eps": d.choice([1e-5, 0.1]), "elementwise_affine": d.flag(), "bias": d.flag()}
    call = written(name, "a", *[str(last)] * (len(last) > 1), **options, name="l")
    return Case(call, [shape], nn.LayerNorm(last, **options))


@generates("group_norm")
def group_norm(d, name):
    groups, affine = d.randint(1, 3), d.flag()
    shape = _fixed(d.operand([d.size(), groups * d.randint(3, 8), *(d.size() for _ in range(d.randint(0, 2)))]), 1)
    groups = math.gcd(groups, shape[1])
    call = written(name, "a", str(groups), affine=affine, name="l")
    return Case(call, [shape], nn.GroupNorm(groups, shape[1], affine=affine))


@generates("instance_norm")
def instance_norm(d, name):
    axes, options = d.randint(1, 3), {"affine": d.flag(), "track_running_stats": d.random() < 0.3}
    shape = _fixed(d.operand([d.size(), d.width(), *(d.size(3, 9) for _ in range(axes))]), 1)
    return Case(
        written(name, "a", **options, name="l"), [shape], getattr(nn, f"InstanceNorm{axes}d")(shape[1], **options)
    )


@generates(*ranks("max_pool"), *ranks("avg_pool"))
def pooling(d, name):
    axes = int(name[-2])
    kernel = d.ints(axes, 1, 4)
    options = {"kernel_size": kernel, "padding": [d.randint(0, k // 2) for k in kernel], "ceil_mode": d.flag()}
    options |= {"stride": d.ints(axes, 1, 3)} if d.flag() else {}
    options |= {"dilation": d.ints(axes, 1, 2)} if "max" in name else {"count_include_pad": d.flag()}
    options |= {"divisor_override": 3} if "avg" in name and axes > 1 and d.random() < 0.2 else {}
    shape = d.operand([*[d.size(1, 3)] * d.flag(), d.width(), *(d.size(7, 12) for _ in range(axes))])
    options |= {"return_indices": True} if (indexed := "max" in name and d.random() < 0.3) else {}
    return Case(written(name, "a", **options), [shape], lambda a: getattr(F, name)(a, **options), 1 + indexed)
