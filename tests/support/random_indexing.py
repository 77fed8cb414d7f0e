"""Random calls of the operations that sort, scatter and sample, and of `einsum`."""

import torch
import torch.nn.functional as F

from support.case_drawing import Case, generates, ranks, written

_REDUCTIONS = ["sum", "prod", "amax", "amin"]


def _with_a_long_axis(d):
    """A long row is sorted in several pieces."""
    shape = d.shape(1, 3)
    dim = d.axis(shape)
    shape[dim] = d.choice([shape[dim], d.size(17, 70), d.size(500, 700)])
    return shape, dim


@generates("sort", "argsort", "topk", "cummax")
def ordering(d, name):
    (shape, dim), descending = _with_a_long_axis(d), d.flag()
    types = d.choice([{}, {}, {"a": "i32"}, {"a": "bool"}])
    if name == "cummax":
        return Case(written(name, "a", dim=dim), [shape], lambda a: a.cummax(dim), 2, types)
    if name == "argsort":
        call = written(name, "a", dim=dim, descending=descending)
        return Case(call, [shape], lambda a: a.argsort(dim=dim, descending=descending, stable=True), 1, types)
    few = d.randint(0, min(shape[dim], 20))
    text, k = d.choice([(few, few), (f"size(a, {dim}) // 2", shape[dim] // 2)]) if name == "topk" else (0, shape[dim])
    call = f"topk(a, {text}, {dim}, " if name == "topk" else f"sort(a, {dim}, "

    def forward(a):  # PyTorch's own `topk` leaves the order of ties open
        return [each.narrow(dim, 0, k) for each in a.sort(dim=dim, descending=descending, stable=True)]

    return Case(f"{call}{str(descending).lower()})", [shape], forward, 2, types)


def _in_order(a, dim, index, src):
    """`scatter`, one slice after another: PyTorch does not promise which of several values for an index stays."""
    for k in range(index.size(dim)):
        a = a.scatter(dim, index.narrow(dim, k, 1), src.narrow(dim, k, 1))
    return a


def _types(d):
    kind = d.choice(["f32", "f32", "i64"])
    return {"a": kind, "b": d.choice(["i32", "i64"]), "c": kind}


@generates("put_along_dim")
def put_along_dim(d, name):
    shape, reduce = d.shape(), d.choice([None, None, *_REDUCTIONS])
    dim, count = d.axis(shape), d.size(0) if reduce == "prod" else d.choice([d.size(0), d.size(), d.size(300, 310)])
    places, values = ([d.choice([1, size]) for size in shape] for _ in range(2))
    places[dim], values[dim] = count, d.choice([1, count, count])

    def forward(a, b, c):
        whole = [count if axis == dim % a.ndim else size for axis, size in enumerate(a.shape)]
        index, src = (b.long() % a.size(dim)).expand(whole), c.expand(whole)
        return a.scatter_reduce(dim, index, src, reduce) if reduce else _in_order(a, dim, index, src)

    call = written(name, "a", f"b % {shape[dim]} - {d.flag() * shape[dim]}", "c", dim=dim, reduce=reduce)
    return Case(call, [shape, places, values], forward, types=_types(d))


@generates("scatter", "scatter_add", "scatter_reduce")
def scatter(d, name):
    shape = d.shape()
    dim = d.axis(shape)
    places = [d.choice([size, size, min(size, d.size(1, max(size, 1)))]) for size in shape]
    places[dim] = d.size()
    values = [d.choice([size, size, size + 1]) for size in places]
    options = {"reduce": d.choice([*_REDUCTIONS, "mean"]), "include_self": d.flag()} if "reduce" in name else {}

    def forward(a, b, c):
        return (_in_order if name == "scatter" else getattr(torch, name))(a, dim, b.long() % a.size(dim), c, **options)

    call = written(name, "a", str(dim), f"b % {shape[dim]}", "c", **options)
    return Case(call, [shape, places, values], forward, types=_types(d))


@generates("index_add", "index_copy")
def index_add(d, name):
    shape = d.shape()
    dim, values = d.axis(shape), list(shape)
    values[dim] = d.size()

    def forward(a, b, c):
        for k, place in enumerate(b.long() % a.size(dim)):
            a = getattr(a, name)(dim, place[None], c.narrow(dim, k, 1))
        return a

    return Case(f"{name}(a, {dim}, b % {shape[dim]}, c)", [shape, [values[dim]], values], forward, types=_types(d))


@generates("index_put")
def index_put(d, name):
    shape, accumulate, count = d.shape(), d.flag(), d.size()
    sizes = shape[: d.randint(1, min(len(shape), 3))]
    values = [d.choice([1, size]) for size in [count, *shape[len(sizes) :]]]
    indices = ", ".join(f"(b * {k + 1} // 2) % {size} - {d.flag() * size}" for k, size in enumerate(sizes))

    def forward(a, b, c):
        for place, value in zip(b.long(), c.expand(count, *shape[len(sizes) :])):
            a = a.index_put([(place * (k + 1) // 2) % size for k, size in enumerate(sizes)], value, accumulate)
        return a

    call = written(name, "a", f"[{indices}]", "c", accumulate=accumulate)
    return Case(call, [shape, [count], values], forward, types=_types(d))


@generates(*ranks("max_unpool"))
def max_unpool(d, name):
    axes = int(name[-2])
    shape = d.operand([*[d.size(1, 3)] * d.flag(), d.width(), *(d.size(1, 4) for _ in range(axes))])
    kernel, sizes = d.ints(axes, 1, 3), shape[-axes:]
    options = {"output_size": [size * k + d.randrange(k) for size, k in zip(sizes, kernel)]} if d.flag() else {}
    texts = [f"size(a, {axis})" for axis in range(len(shape))]
    backwards = f"flip(arange({' * '.join(texts[-axes:])}), 0)"
    places = f"expand(reshape({backwards}, [{', '.join(texts[-axes:])}]), [{', '.join(texts)}])"

    def forward(a):
        indices = torch.arange(a.shape[-axes:].numel()).flip(0).view(sizes).expand(a.shape).contiguous()
        return getattr(F, name)(a, indices, kernel, **options)

    return Case(written(name, "a", places, str(kernel), **options), [shape], forward)


@generates("grid_sample")
def grid_sample(d, name):
    axes = d.choice([2, 2, 3])
    options = {
        "mode": d.choice(["bilinear", "nearest", *["bicubic"] * (axes == 2)]),
        "padding_mode": d.choice(["zeros", "border", "reflection"]),
        "align_corners": d.flag(),
    }
    shape = d.operand([d.size(1, 3), d.width(), *(d.size() for _ in range(axes))])
    grid = [shape[0], *(d.size(1, 4) for _ in range(axes)), axes]

    def forward(a, b):  # the points are integers in the program, since rounding them would move the samples
        return F.grid_sample(a, b.double() / 8 + 2**-7, **options)

    return Case(
        written(name, "a", "cast(b, f32) / 8 + 0.0078125", **options), [shape, grid], forward, types={"b": "i32"}
    )


@generates("affine_grid")
def affine_grid(d, name):
    axes, batch, corners = d.randint(2, 3), d.size(), d.flag()
    sizes = d.ints(axes - 1, 1 + corners, 5)
    call = written(name, "a", f"[size(a, 0), 3, size(a, 0) + 1, {', '.join(map(str, sizes))}]", align_corners=corners)
    return Case(call, [[batch, axes, axes + 1]], lambda a: F.affine_grid(a, [batch, 3, batch + 1, *sizes], corners))


@generates("einsum")
def einsum(d, name):
    sizes = {letter: d.choice([d.size(), d.width()]) for letter in "ijkZ"}
    texts = ["".join(d.sample("ijkZ", d.randint(0, 3))) for _ in range(d.choice([1, 2, 2, 2, 3]))]
    texts[0] += texts[0][:1] * (d.random() < 0.2)
    shapes = [[sizes[letter] if d.random() < 0.9 or not k else 1 for letter in text] for k, text in enumerate(texts)]
    letters, batch = sorted(set("".join(texts))), [d.size() for _ in range(2)]
    output = "".join(d.sample(letters, d.randint(0, len(letters))))
    if d.random() < 0.3:
        texts, output = [f"...{text}" for text in texts], d.choice([f"{output}...", f"...{output}"])
        shapes = [[*batch[d.randint(0, 2) :], *shape] for shape in shapes]
    equation, names = ", ".join(texts) + d.choice(["", *[f" -> {output}"] * 3]), "abc"[: len(texts)]
    types = dict.fromkeys(names, "i64") if d.random() < 0.15 else {}
    call = f'einsum("{equation}", [{", ".join(names)}])'
    return Case(call, shapes, lambda *operands: torch.einsum(equation, operands), types=types)
