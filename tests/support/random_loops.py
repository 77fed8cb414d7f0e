"""Random Python loops over time, as source. Each is a function like those of `loops.py`."""

import linecache

import torch

from support.case_drawing import Draw
from support.loops import zeros

# Each gives the number of the step as `t`, and leaves `frame` as [N, 4]. `y` is `x` with the batch first.
_HEADS = [
    ["for t in range(x.size(0)):", "frame = x[t]"],
    ["for t in range(y.shape[1]):", "frame = y[:, t]"],
    ["for t in range(len(x)):", "frame = y[:, t : t + 1, :].squeeze(1)"],
    ["for t in range(len(x)):", "frame = x[-1 - t]"],
    ["for t in range(len(x)):", "frame = x[-t]"],
    ["for t in range(len(x)):", "frame = x[t - 1]"],
    ["for t in range(len(x)):", "frame = x[t // 2] + y.narrow(1, t, 1)[:, 0]"],
    ["for t in range(1, len(x)):", "frame = x[t - 1 : t + 1].sum(0)"],
    ["for t in range(0, len(x), 2):", "frame = x[t]"],
    ["for t in reversed(range(len(x))):", "frame = x[t]"],
    ["for t in range(len(x) - 1, -1, -1):", "frame = y[:, t]"],
    ["for t in range(len(x))[::-1]:", "frame = x[t]"],
    ["for t, frame in enumerate(x):"],
    ["for t, frame in enumerate(x.flip(0)):"],
    ["for t, frame in enumerate(torch.unbind(y, dim=1)):"],
    ["for t, frame in zip(range(len(x)), reversed(y.unbind(1))):"],
    ["for t, piece in enumerate(y.split(1, dim=1)):", "frame = piece[:, 0]"],
    ["for t, (frame, other) in enumerate(zip(x, x[1:])):", "frame = frame - other"],
]
_STARTS = [
    ("h, c = zeros(x), zeros(x) + 1", []),
    ("h = c = m.gru(x[-1])", []),
    ("h = c = None", ["if h is None: h, c = zeros(x), m.h0.repeat(x.size(1), 1)"]),
    ("h, c, fresh = zeros(x), zeros(x), True", ["if fresh: h, fresh = m.rnn(frame), False"]),
]
_ALIKE = [
    "h = m.step(frame, h)",
    "h, c = m.lstm(frame, (h, c))",
    "h = m.gru(frame, c)",
    "h, c = c, h",
    "c = h",
    "c = c.clone(); c += h.sigmoid(); c *= 0.5",
    "h = torch.where(frame[:, :1] > 0, h, c)",
    "h = h + (c - h) * (1 / (t + 2))",
    "h = torch.nn.functional.layer_norm(h + m.h0, [5])",
    "c = (c - c.mean(0)).cumsum(1).tanh()",
    "h = m.rnn(m.table(m.head(h).argmax(1)), h)",
    "count += 1; c = c * 0.5 + count / 50",
    "for layer in m.each[:2]: h = layer(h).tanh()",
]
_UNLIKE = [
    "if t % 3 == 2: h = -h",
    "if t > 7: h = h / 2",
    "if t == len(x) - 1: c = h",
    "if t < 2: h = h * 2",
    "if t == 0: h = h * 2",
    "if t: c = c + h",
    "count += 1; h = h / 2 if count == 9 else h",
    "count = count * 2 % 7 + 1; h = h / count",
    "h = m.each[min(t, 5)](h)",
    "h = h * 0.9**t",
    "c += h",
    "h.mul_(0.9)",
    "frame.mul_(2)",
    "if t == 8: continue",
]
# What comes before the loop, at the end of a step, and is returned.
_RESULTS = [
    ("pass", "pass", "h, c"),
    ("outs = []", "outs.append(h)", "torch.stack(outs), c"),
    ("outs = []", "outs += [c[:, None]]", "torch.cat(outs, 1)"),
    ("outs = []", "outs.insert(0, m.head(h))", "torch.stack(outs, dim=-1)"),
    ("outs = []", "outs = outs + [h + c]", "torch.stack(outs[::-1], 1), outs[0], x"),
    ("outs = [zeros(x)]", "outs.append(outs[-1] / 2 + h)", "torch.cat(outs, -1) * len(outs)"),
    ("outs = x.new_ones(len(x), x.size(1), 5)", "outs[t] = h", "outs, h"),
    ("outs = x.new_ones(x.size(1), 5, len(x))", "outs[..., t] += c", "outs"),
    ("outs = x.new_ones(len(x) + 1, x.size(1), 5)", "outs[t + 1] = outs[t] / 2 + h", "outs"),
    ("outs = x.new_ones(x.size(1), 2 * len(x), 5)", "outs[:, 2 * t : 2 * t + 2] = torch.stack([h, c], 1)", "outs"),
]


def random_loop(seed):
    """The function, its source, and whether its body has only lines that are the same at every step."""
    d = Draw(seed)
    (head, *frame), (start, first), (before, last, result) = map(d.choice, (_HEADS, _STARTS, _RESULTS))
    lines = [_ALIKE[0], *(d.choice(_ALIKE) for _ in range(d.randrange(3)))]
    if not (is_alike := d.randrange(3) > 0):
        lines.append(d.choice(_UNLIKE))
    d.shuffle(lines)
    body = (f"    {line}" for line in (*frame, *first, *lines, last))
    statements = ["x = x + 0", "y, count = x.transpose(0, 1), 0", start, before, head, *body, f"return {result}"]
    source = "\n    ".join(["def loop(m, x):", *statements]) + "\n"
    file, namespace = f"<loop {seed}>", {"__name__": __name__, "torch": torch, "zeros": zeros}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), namespace)
    return namespace["loop"], source, is_alike
