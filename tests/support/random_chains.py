"""Random chains of moves and cheap arithmetic, with the sizes and the sharing that inlining tells apart.

Their elements are small whole numbers, so every back end has to give exactly the same result.
"""

import math

import numpy as np

_SIZES = [1, 2, 3, 4, 8, 8, 12, 16, 40]
_MAX_ELEMENTS = 20_000


def chain(random, steps=9):
    """The source of a program, and its input."""
    dtype, shape = random.choice(["f16", "f16", "f32"]), random.choices(_SIZES[1:], k=3)
    declared = [name if random.random() < 0.2 else size for name, size in zip("ABC", shape)]
    tensors, lines = {"x": shape}, []
    while len(lines) < steps:
        name = random.choice([*tensors, *[[*tensors][-1]] * 8])
        call, result = random.choice(_STEPS)(random, name, tensors)
        if 0 < math.prod(result) <= _MAX_ELEMENTS and 0 < len(result) <= 5:
            tensors[f"v{len(lines)}"] = result
            lines.append(f"v{len(lines)} = {call}")
    text = "\n".join(lines)
    outputs = [name for name in [*tensors][1:] if text.count(name) == 1 or random.random() < 0.05]
    source = f"graph g(x: {dtype}[{', '.join(map(str, declared))}]) -> ({', '.join(outputs)}) {{\n{text}\n}}"
    array = np.random.default_rng(random.getrandbits(32)).integers(-9, 10, shape)
    return source, array.astype(dtype.replace("f", "float"))


def _resized(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _permute(random, name, tensors):
    dims = random.sample(range(len(tensors[name])), len(tensors[name]))
    return f"permute({name}, {dims})", [tensors[name][axis] for axis in dims]


def _merge(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    sizes = [f"size({name}, {k})" for k in range(len(shape))]
    sizes[axis : axis + 2] = [" * ".join(sizes[axis : axis + 2])]
    merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
    return f"reshape({name}, [{', '.join(sizes)}])", merged


def _reshape(random, name, tensors):
    rest, shape = math.prod(tensors[name]), []
    for _ in range(random.randint(1, 3)):
        shape.append(random.choice([size for size in _SIZES if rest % size == 0]))
        rest //= shape[-1]
    shape.insert(random.choice([0, len(shape)]), rest)
    return f"reshape({name}, {shape})", shape


def _slice(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    start, step = random.choice([0, 1, 2, 4, 8]), random.choice([1, 1, 1, 2])
    stop = start + random.choice(_SIZES)
    return f"slice({name}, {axis}, {start}, {stop}, {step})", _resized(
        shape, axis, len(range(shape[axis])[start:stop:step])
    )


def _flip(random, name, tensors):
    return f"flip({name}, {random.randrange(len(tensors[name]))})", tensors[name]


def _unfold(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    size, step = min(random.choice(_SIZES), shape[axis]), random.choice([1, 2, 4, 8])
    return f"unfold({name}, {axis}, {size}, {step})", [*_resized(shape, axis, (shape[axis] - size) // step + 1), size]


def _expand(random, name, tensors):
    shape, axis, size = tensors[name], random.randint(0, len(tensors[name])), random.choice([2, 4])
    sizes = _resized([-1] * (len(shape) + 1), axis, size)
    return f"expand(unsqueeze({name}, {axis}), {sizes})", [*shape[:axis], size, *shape[axis:]]


def _pad(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    pair = [min(random.choice([0, 1, 2, 4, 8]), shape[axis] - 1) for _ in range(2)]
    how = random.choice(["value=0", "value=3", 'mode="reflect"', 'mode="replicate"', 'mode="circular"'])
    amounts = [0, 0] * (len(shape) - 1 - axis) + pair
    return f"pad({name}, {amounts}, {how})", _resized(shape, axis, shape[axis] + sum(pair))


def _cat(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    fitting = [
        each for each, own in tensors.items() if len(own) == len(shape) and _resized(own, axis, shape[axis]) == shape
    ]
    other = random.choice(fitting)
    pieces = random.sample([name, random.choice([other, f"-{other}"])], 2)
    return f"cat([{', '.join(pieces)}], {axis})", _resized(shape, axis, shape[axis] + tensors[other][axis])


def _stack(random, name, tensors):
    shape, axis = tensors[name], random.randint(0, len(tensors[name]))
    return f"stack([{name}, 1 - {name}], {axis})", [*shape[:axis], 2, *shape[axis:]]


def _arithmetic(random, name, tensors):
    shape = tensors[name]
    other = random.choice([each for each, own in tensors.items() if own == shape[len(shape) - len(own) :]])
    calls = [
        f"{name} - {other}",
        f"maximum({name}, -{other})",
        f"relu({name} + 2)",
        f"{name} * -1",
        f"cast({name}, f32)",
    ]
    return random.choice(calls), shape


def _largest(random, name, tensors):
    shape, axis = tensors[name], random.randrange(len(tensors[name]))
    largest = f"amax({name}, {axis}, keepdim=true)"
    return random.choice([(largest, _resized(shape, axis, 1)), (f"{name} - {largest}", shape)])


_STEPS = [
    _permute,
    _permute,
    _merge,
    _merge,
    _reshape,
    _slice,
    _slice,
    _flip,
    _unfold,
    _expand,
    _pad,
    _cat,
    _cat,
    _stack,
]
_STEPS += [_arithmetic, _arithmetic, _arithmetic, _largest]
