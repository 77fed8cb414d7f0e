"""Times a push through two workloads in f16, beside PyTorch twins rewritten to stream, and follows a long stream."""

import argparse
import copy
import itertools
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from measuring import captured, compile_workload, prepared, print_card, print_table
from soak import memory_in_use
from twins import error

PUSHES, CHECKED_FRAMES = 1000, 400
# The shape of a chunk, and the output's time axis. Each input has time on axis 2.
CASES = {"enhance": ((1, 1, 1, 161), 2), "keyword": ((1, 80, 2), 0)}


class Streaming:
    """A twin's state is updated in place, so that a push can be a CUDA graph."""

    def __init__(self, twin):
        self.twin, self.states = twin, {}

    def after_held(self, key, x, count):
        if key not in self.states:
            self.states[key] = x.new_zeros(*x.shape[:2], count, *x.shape[3:])
        joined = torch.cat([self.states[key], x], 2)
        self.states[key].copy_(joined[:, :, -count:])
        return joined

    def recurrent(self, x, count):
        rnn = self.twin.rnn
        if rnn not in self.states:
            self.states[rnn] = [x.new_zeros(rnn.num_layers, 1, rnn.hidden_size) for _ in range(count)]
        y, finals = rnn(x, self.states[rnn] if count > 1 else self.states[rnn][0])
        for state, final in zip(self.states[rnn], finals if count > 1 else [finals]):
            state.copy_(final)
        return y

    def enhance(self, x):
        skips = []
        for layer in self.twin.down:
            x = F.elu(layer.norm(F.conv2d(self.after_held(layer, x, 1), layer.conv.weight, layer.conv.bias, (1, 2))))
            skips.append(x)
        x = self.recurrent(x.transpose(1, 2).flatten(2), 2).unflatten(2, (256, 4)).transpose(1, 2)
        for layer in self.twin.up:
            x = layer(self.after_held(layer, torch.cat([x, skips.pop()], 1), 1))[:, :, 1:-1]
            x = F.elu(x) if skips else F.softplus(x)
        return x

    def keyword(self, x):
        """Its first outputs are wrong, since it does not wait for its look-ahead. That spares it some work."""
        first, second = self.twin.conv0, self.twin.conv1
        x = F.softplus(F.conv1d(self.after_held(first, x, 4), first.weight, first.bias))
        x = F.relu(F.conv1d(self.after_held(second, x, 4), second.weight, second.bias, 2))
        return self.twin.head(self.recurrent(x.permute(2, 0, 1), 1)).log_softmax(-1)


def microseconds(run, count=PUSHES):
    """Of each of many synchronised calls, in order of size."""
    times = []
    for _ in range(count + 50):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return sorted(times[50:])


def chunks_of(x, frames):
    return [chunk.contiguous() for chunk in x.split(frames, 2)]


@torch.no_grad()
def measure(name):
    chunk, axis = CASES[name]
    twin, peer, x = prepared(name, (*chunk[:2], CHECKED_FRAMES, *chunk[3:]), "cuda", half=True)
    model, exact = compile_workload(name, twin, precision="f16", device="cuda"), copy.deepcopy(twin).cuda().double()
    stream, chunks = model.stream("T"), chunks_of(x, chunk[2])
    result = torch.cat([*map(stream.push, chunks), stream.flush()], axis)
    references = exact(x.double()), exact(torch.randn_like(x.double()))

    stream, on_host, rewritten = model.stream("T"), model.stream("T"), getattr(Streaming(peer), name)
    fresh, host_chunk = itertools.cycle(chunks), chunks[0].cpu().numpy()
    ours = microseconds(lambda: stream.push(next(fresh)))
    return {
        "Push, µs": statistics.median(ours),
        "99th percentile, µs": ours[len(ours) * 99 // 100],
        "NumPy in and out, µs": statistics.median(microseconds(lambda: on_host.push(host_chunk))),
        "PyTorch eager, µs": statistics.median(microseconds(lambda: rewritten(chunks[0]), PUSHES // 5)),
        "CUDA graph, µs": statistics.median(microseconds(captured(rewritten, chunks[0]))),
        "Error": error(result, *references),
        "Bound": 2 * error(peer(x), *references),
    }


@torch.no_grad()
def follow(name, frames):
    """The input repeats, and the network forgets, so the end of the stream must equal that of a short whole run."""
    chunk, axis = CASES[name]
    twin, _, x = prepared(name, (*chunk[:2], CHECKED_FRAMES, *chunk[3:]), "cuda", half=True)
    model = compile_workload(name, twin, precision="f16", device="cuda")
    stream, chunks = model.stream("T"), chunks_of(x, chunk[2])
    fresh, pushes, done = itertools.cycle(chunks), frames // chunk[2], 0
    print(f"\n| {name}: frames so far | Push, µs | Host, MiB | GPU, MiB |\n|---|---|---|---|")
    for goal in (pushes // 100, pushes // 10, pushes):
        for _ in range(goal - done - PUSHES - 50):
            stream.push(next(fresh))
        median, done = statistics.median(microseconds(lambda: stream.push(next(fresh)))), max(goal, done + PUSHES + 50)
        host, card = memory_in_use()
        print(f"| {done * chunk[2]:,} | {median:.0f} | {host / 2**20:,.1f} | {card / 2**20:,.1f} |")
    for _ in range(-done % len(chunks)):
        stream.push(next(fresh))
    ending = torch.cat([*map(stream.push, chunks), stream.flush()], axis)
    whole, other = (model(each.repeat(1, 1, 4, *[1] * (x.ndim - 3))) for each in (x, torch.randn_like(x)))
    last = (each.narrow(axis, -ending.shape[axis], ending.shape[axis]).double() for each in (whole, other))
    return error(ending, *last)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--follow", choices=list(CASES), default="keyword", help="the workload of the long stream")
    parser.add_argument("--frames", type=int, default=1_000_000, help="its length")
    arguments = parser.parse_args()
    print_card()
    rows = {name: measure(name) for name in CASES}
    print_table([(name, chunk) for name, (chunk, _) in CASES.items()], list(rows.values()))
    drift = follow(arguments.follow, arguments.frames)
    print(f"The error of its last frames is {drift:.1e}")
    if not (drift <= rows[arguments.follow]["Bound"] and all(row["Error"] <= row["Bound"] for row in rows.values())):
        sys.exit("outside the error bound")


if __name__ == "__main__":
    main()
