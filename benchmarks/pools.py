"""Times a pool's pushes in f16, beside PyTorch twins that gather and scatter their states, and finds what it can serve.

A random half of the pool pushes, and 1% of the streams are replaced before each push, outside its time.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from measuring import captured, compile_workload, exit_if_wrong, in_turns, prepared, print_card, print_table
from soak import memory_in_use
from streams import CASES, Streaming, microseconds
from twins import error

import cgraph

PUSHES, ROWS = 200, (256, 4096)
# For each step model: its file, the inputs to fix, its states, the shape of a row, its hop in ms, and sizes of pool.
LIVE = {
    "Silero": ("silero_vad.onnx", {"sr": 16000}, {"state": "stateN"}, (576,), 32, (25_000, 50_000, 100_000)),
    "GTCRN": (
        "gtcrn_stream.onnx",
        {},
        {f"{kind}_cache": f"{kind}_cache_out" for kind in ("conv", "tra", "inter")},
        (1, 257, 1, 2),
        16,
        (2500, 5000, 10_000),
    ),
}


class Pooled(Streaming):
    """A twin whose states are tables, of which a push gathers and scatters the rows at `slots`."""

    def __init__(self, twin, slots, capacity):
        super().__init__(twin)
        self.slots, self.capacity = slots, capacity

    def after_held(self, key, x, count):
        if key not in self.states:
            self.states[key] = x.new_zeros(self.capacity, x.shape[1], count, *x.shape[3:])
        joined = torch.cat([self.states[key].index_select(0, self.slots), x], 2)
        self.states[key].index_copy_(0, self.slots, joined[:, :, -count:])
        return joined

    def recurrent(self, x, count):
        rnn = self.twin.rnn
        if rnn not in self.states:
            self.states[rnn] = [x.new_zeros(rnn.num_layers, self.capacity, rnn.hidden_size) for _ in range(count)]
        states = [table.index_select(1, self.slots) for table in self.states[rnn]]
        y, finals = rnn(x, states if count > 1 else states[0])
        for table, final in zip(self.states[rnn], finals if count > 1 else [finals]):
            table.index_copy_(1, self.slots, final)
        return y


def churned(pool, push, count):
    """The microseconds of each synchronised `push(ids)`, in order of size, and the median of replacing streams."""
    rng, ids = np.random.default_rng(0), np.array([pool.open() for _ in range(pool.capacity)])
    times, replacing = [], []
    for _ in range(count + 10):
        leaving, pushing = (rng.choice(len(ids), len(ids) // part, replace=False) for part in (100, 2))
        start = time.perf_counter()
        pool.close(ids[leaving])
        ids[leaving] = [pool.open() for _ in leaving]
        torch.cuda.synchronize()
        replacing.append(1e6 * (time.perf_counter() - start))
        chosen, start = ids[pushing], time.perf_counter()
        push(chosen)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    pool.close(ids)
    return sorted(times[10:]), statistics.median(replacing)


def measure(name, rows):
    (_, *chunk), axis = CASES[name]
    twin, peer, x = prepared(name, (rows, chunk[0], 8 * chunk[1], *chunk[2:]), "cuda", half=True)
    model = compile_workload(name, twin, precision="f16", device="cuda")
    pool, stream = model.pool("T", capacity=2 * rows), model.stream("T")
    chunks = [each.contiguous() for each in x.split(chunk[1], 2)]
    ids = [pool.open() for _ in range(rows)]
    result = torch.cat([*(pool.push(ids, each)[0] for each in chunks), pool.close(ids)[0]], axis)
    exact = twin.cuda().double()
    references = exact(x[-4:].double()), exact(torch.randn_like(x[-4:].double()))
    stream.push(chunks[0])
    yield

    ours, replacing = churned(pool, lambda ids: pool.push(ids, chunks[0]), PUSHES)
    slots = torch.randperm(2 * rows, device="cuda")[:rows]
    on_host, replay = slots.cpu(), captured(getattr(Pooled(peer, slots, 2 * rows), name), chunks[0])
    theirs = statistics.median(microseconds(lambda: (slots.copy_(on_host, non_blocking=True), replay()), PUSHES))
    yield {
        "Push, µs": statistics.median(ours),
        "Replacing, µs": replacing,
        "Lockstep, µs": statistics.median(microseconds(lambda: stream.push(chunks[0]), PUSHES)),
        "PyTorch, µs": theirs,
        "Ratio": theirs / statistics.median(ours),
        "Error": error(result.narrow(0 if axis else 1, rows - 4, 4), *references),
        "Bound": 2 * error(peer(x[-4:]), *references),
    }


def live(folder, name, capacity):
    """Two pushes of half the pool make a hop, with the replacing before each. The audio is NumPy's, in f32."""
    file, fixed, state, shape, hop, _ = LIVE[name]
    model = cgraph.compile(next(folder.rglob(file)), precision="f16", device="cuda")
    pool = (model.specialize(**fixed) if fixed else model.batched()).pool(state=state, capacity=capacity)
    audio = 0.1 * np.random.default_rng(0).standard_normal((capacity // 2, *shape), np.float32)
    churned(pool, lambda ids: pool.push(ids, audio), 0)
    yield

    times, replacing = churned(pool, lambda ids: pool.push(ids, audio), 100)
    row = {"Push, ms": statistics.median(times) / 1e3, "99th percentile, ms": times[len(times) * 99 // 100] / 1e3}
    yield row | {"Share of a hop": 2 * (statistics.mean(times) + replacing) / (1e3 * hop)}


def turn_over(streams):
    twin, _, x = prepared("keyword", (1000, 80, 6), "cuda", half=True)
    pool = compile_workload("keyword", twin, precision="f16", device="cuda").pool("T", capacity=len(x))
    for done in range(len(x), streams + 1, len(x)):
        pool.push(ids := [pool.open() for _ in range(len(x))], x)
        pool.close(ids)
        if done in (streams // 100, streams // 10, streams):
            host, card = (size / 2**20 for size in memory_in_use())
            print(f"After {done:,} streams, {host:,.1f} MiB are in use on the host and {card:,.1f} on the GPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a folder with silero_vad.onnx and gtcrn_stream.onnx in it")
    parser.add_argument("--streams", type=int, default=1_000_000, help="how many to open and close")
    arguments = parser.parse_args()
    print_card()
    cases = [(name, (rows,)) for name in CASES for rows in ROWS]
    print_table(cases, rows := in_turns(measure, [(name, *size) for name, size in cases]))
    if arguments.models:
        pools = [(name, (size,)) for name in LIVE for size in LIVE[name][-1]]
        print_table(pools, in_turns(live, [(arguments.models, name, *size) for name, size in pools]))
    turn_over(arguments.streams)
    exit_if_wrong(cases, rows)


if __name__ == "__main__":
    main()
