"""Random calls of the operations that move, pick and repeat elements."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from support.case_drawing import Case, Free, Wrapped, generates, written


@generates("rearrange")
def rearrange(d, name):
    q, r = d.ints(2, 1, 4)
    shape = d.operand([Free(d.randint(1, 4)), d.choice([int, Free])(q * r), d.randint(1, 4)])
    q = math.gcd(q, shape[1] or 1)
    sizes = dict(zip("pqrs", [shape[0], q, shape[1] // q, shape[2]]))
    order, cut = d.sample("pqrs", 4), d.randint(0, 4)
    pattern = f"p (q r) s -> ({' '.join(order[:cut])}) 1 {' '.join(order[cut:])}"

    def forward(a):
        moved = a.reshape(*sizes.values()).permute(["pqrs".index(axis) for axis in order])
        return moved.reshape(-1, 1, *moved.shape[cut:])

    known = d.choice("qr" if shape[1] else "q")
    return Case(written(name, "a", pattern=pattern, **{known: sizes[known]}), [shape], forward)


@generates("reshape", "size")
def reshape(d, name):
    shape = d.shape(2)
    order, dim = d.sample(range(len(shape)), len(shape)), d.axis(shape)
    call = f"reshape(permute(a, {order}), [-1, size(a, {dim})])"
    return Case(call, [shape], lambda a: a.permute(order).reshape(-1, a.size(dim)))


@generates("permute", "flip")
def reorder(d, name):
    shape = d.shape()
    dims = d.sample(range(-len(shape), 0), len(shape) if name == "permute" else d.randint(1, len(shape)))
    return Case(written(name, "a", dims=dims), [shape], lambda a: getattr(a, name)(dims))


@generates("squeeze", "unsqueeze")
def squeeze(d, name):
    shape = [d.choice([1, int(size)]) for size in d.shape()]
    dim = [d.axis(shape)] * (name == "unsqueeze" or d.flag())
    return Case(written(name, "a", *map(str, dim)), [shape], lambda a: getattr(a, name)(*dim))


@generates("cond")
def cond(d, name):
    shape = d.shape()
    if d.flag():
        return Case("cond(c, a, b)", [shape, shape, []], lambda a, b, c: a if c else b, types={"c": "bool"})
    least, shapes = d.randint(0, 8), [shape, [d.choice([size, d.size()]) for size in shape]]
    return Case(f"cond(size(a, 0) - {least}, a, b)", shapes, lambda a, b: a if len(a) > least else b)


@generates("cat")
def cat(d, name):
    shape = d.shape()
    dim = d.axis(shape) % len(shape)
    sizes = [shape[dim], *(d.choice([d.size(0), 8, shape[dim]]) for _ in range(d.randint(0, 2)))]
    shapes = [[*shape[:dim], size, *shape[dim + 1 :]] for size in d.sample(sizes, len(sizes))]
    return Case(f"cat([{', '.join('abc'[: len(shapes)])}], {dim})", shapes, lambda *parts: torch.cat(parts, dim))


@generates("chunk", "split")
def pieces(d, name):
    shape = d.shape()
    dim, sections = d.axis(shape), d.ints(d.randint(1, 3), 0, 4)
    how = sections if name == "split" and d.flag() else d.randint(1, 4)
    shape[dim] = Free(sum(sections)) if how is sections else d.randint(1, 9)
    if name == "chunk" and len(torch.zeros(shape[dim]).chunk(how)) == how:
        shape[dim] = Free(shape[dim])
    count = len(getattr(torch.zeros(shape), name)(how, dim))
    return Case(f"{name}(a, {how}, {dim})", [shape], lambda a: getattr(a, name)(how, dim), results=count)


@generates("pad")
def pad(d, name):
    mode, axes = d.choice(["constant", "constant", "reflect", "replicate", "circular"]), d.randint(1, 3)
    amounts = d.ints(2 * axes, 0 if mode == "circular" else -1, 3)
    options = {"mode": mode, "value": d.choice([None, -1.5]) if mode == "constant" else None}
    shape = d.operand([d.size(), d.width(), *(d.size(4, 8) for _ in range(axes))])
    return Case(written(name, "a", pad=amounts, **options), [shape], lambda a: F.pad(a, amounts, **options))


@generates("arange")
def arange(d, name):
    dtype = d.choice(["i32", "i64"])
    call = f"arange(size(a, 0) + 3, dtype={dtype})"
    return Case(call, [[d.size(0, 40)]], lambda a: torch.arange(len(a) + 3, dtype=getattr(torch, f"int{dtype[1:]}")))


@generates("take_along_dim")
def take_along_dim(d, name):
    shape = d.shape()
    dim = d.axis(shape)
    picks = [d.choice([1, size]) for size in shape]
    picks[dim] = d.size()
    call = f"take_along_dim(a, b % {shape[dim]} - {d.flag() * shape[dim]}, {dim})"
    return Case(call, [shape, picks], lambda a, b: a.take_along_dim(b % a.size(dim), dim), types={"b": "i64"})


@generates("with_lengths", "lengths_of")
def with_lengths(d, name):
    shape = d.shape(2)
    dim, batch = d.sample(range(len(shape)), 2)
    marked = f"with_lengths(a, b % {shape[dim] + 1}, {dim}, {batch})"

    def forward(a, b):
        lengths, moved = b % (a.size(dim) + 1), a.movedim((dim, batch), (-2, -1))
        real = moved.where(torch.arange(a.size(dim))[:, None] < lengths, 0)
        return real.movedim((-2, -1), (dim, batch)) if name == "with_lengths" else lengths

    call = marked if name == "with_lengths" else f"lengths_of({marked})"
    return Case(call, [shape, [shape[batch]]], forward, types={"b": d.choice(["i32", "i64"])})


@generates("pack", "unpack")
def pack(d, name):
    shape = d.shape(2)
    lengths = f"(b % {shape[0]} + 1)"

    def forward(a, b):
        order = (b % len(a)).argsort(descending=True, stable=True)
        packed = pack_padded_sequence(a[:, order], b[order] % len(a) + 1)
        return packed.data if name == "pack" else pad_packed_sequence(packed)[0][:, order.argsort()]

    call = f"pack(a, {lengths})" if name == "pack" else f"unpack(pack(a, {lengths}), {lengths})"
    return Case(call, [shape, [shape[1]]], forward, types={"b": d.choice(["i32", "i64"])})


@generates("slice")
def sliced(d, name):
    shape = d.shape()
    dim, step = d.axis(shape), d.randint(1, 3)
    start, stop = (d.choice([None, d.randint(-9, 9)]) for _ in range(2))
    index = (*itertools.repeat(slice(None), dim % len(shape)), slice(start, stop, step))
    return Case(written(name, "a", dim=dim, start=start, stop=stop, step=step), [shape], lambda a: a[index])


@generates("select", "sym_constrain_range")
def select(d, name):
    shape = d.shape()
    dim = d.axis(shape)
    index = d.randrange(-shape[dim], shape[dim])
    if name == "select":
        return Case(written(name, "a", dim=dim, index=index), [shape], lambda a: a.select(dim, index))
    call = f"select(a, {dim}, sym_constrain_range(size(a, {dim}), min=1, max={shape[dim]}) - 1)"
    return Case(call, [shape], lambda a: a.select(dim, -1))


@generates("stack")
def stack(d, name):
    shape, count = d.shape(0, 3), d.randint(1, 3)
    dim = d.axis([1, *shape])
    return Case(f"stack([{', '.join('abc'[:count])}], {dim})", [shape] * count, lambda *parts: torch.stack(parts, dim))


@generates("expand")
def expand(d, name):
    shape = d.shape()
    own = [d.choice([1, size]) for size in shape][d.randint(0, len(shape)) :]
    aligned = enumerate(zip([None] * (len(shape) - len(own)) + own, shape))
    sizes = ", ".join("-1" if size == whole and d.flag() else f"size(b, {axis})" for axis, (size, whole) in aligned)
    return Case(f"expand(a, [{sizes}])", [own, shape], lambda a, b: a.expand(b.shape))


@generates("full")
def full(d, name):
    shape = d.shape()
    sizes = ", ".join(f"size(a, {axis})" for axis in range(len(shape)))
    text, value = d.choice([("-1.5", -1.5), ("7", 7), ("true", True), ("2 * size(a, 0) // 3", 2 * shape[0] // 3)])
    return Case(f"full([{sizes}], {text})", [shape], lambda a: torch.full(a.shape, value))


@generates("index_select")
def index_select(d, name):
    shape = d.shape()
    dim = d.axis(shape)
    call = f"index_select(a, {dim}, b % {shape[dim]})"
    types = {"b": d.choice(["i32", "i64"])}
    return Case(call, [shape, d.shape(0, 1)], lambda a, b: a.index_select(dim, b % a.size(dim)), types=types)


@generates("embedding")
def embedding(d, name):
    rows, width = d.randint(1, 9), d.width()
    padding = d.choice([None, None, 0, -1])
    layer, types = nn.Embedding(rows, width, padding), {"a": d.choice(["i32", "i64"])}
    call = written(name, f"a % {rows}", str(rows), str(width), padding_idx=padding, name="l")
    return Case(call, [d.shape(0, 3)], Wrapped(layer, lambda a: layer(a % rows)), types=types)


@generates("interpolate")
def interpolate(d, name):
    axes = d.randint(1, 3)
    blends = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]
    options = {"mode": d.choice(["nearest", "nearest-exact", *blends, *blends])}
    options |= {"align_corners": d.flag()} if options["mode"] in blends else {}
    if d.flag():
        options["size"] = d.ints(axes, 1, 12)
    else:
        options["scale_factor"] = [d.choice([0.5, 1, 1.5, 2, 3, 1 / 3, 2.75]) for _ in range(axes)]
        options["recompute_scale_factor"] = d.random() < 0.2
    shape = d.operand([d.size(1, 2), d.width(), *(d.size(3, 8) for _ in range(axes))])
    return Case(written(name, "a", **options), [shape], lambda a: F.interpolate(a, **options))
