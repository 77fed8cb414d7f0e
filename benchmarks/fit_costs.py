"""Fits the prices of the cost models to a card: those of resident kernels' schedules, and of tiled kernels' tilings.

It times many candidates at many shapes, and minimises the squares of the errors in the logarithms of their times. It
prints the prices, and how well the old and the new ones rank the candidates. Copy them into the `Prices` of
`compiler/kernels/resident/costs.py` or `compiler/kernels/tiled/tilings.py`. Saved timings can be fitted without a GPU.
"""

import argparse
import functools
import itertools
import json
import os
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

import cgraph
from cgraph.compiler.ir.sizes import all_fixed, evaluate
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.kernels.resident import costs
from cgraph.compiler.kernels.resident.launches import Launches
from cgraph.compiler.kernels.resident.schedules import schedule_of
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.target import Device
from cgraph.compiler.kernels.tiled import tilings
from cgraph.compiler.kernels.tiled.step import Tiled

HOPELESS = 4  # candidates that should take so many times as long as the best are not timed
INERTIA = 0.1  # the pull of each old price, which holds one that the timings say nothing about

LIGRU = """cell ligru(x, n: int) -> (h) {
  state h: [n]
  update, candidate = chunk(linear(x, 2 * n) + linear(h, 2 * n, bias=false), 2, dim=-1)
  h = sigmoid(update) * h + (1 - sigmoid(update)) * softplus(candidate)
}
"""


class Schedules:
    """The cost model of resident kernels. A time is that of one step."""

    step, prices = Resident, costs.Prices()
    FEW_STEPS, MORE_STEPS = 8, 72

    @staticmethod
    def cases():
        """Gives programs, each with its shapes."""
        calls = ["lstm(x, {})", "gru(x, {}, bidirectional=true)", "gru(x, {}, 2)", "ligru(x, {})"]
        for hidden, call, dtype in itertools.product(
            (4, 8, 16, 32, 64, 128, 256, 384, 512, 1024), calls, ("f16", "f32")
        ):
            graph = f"graph g(x: {dtype}[T, N, {max(hidden // 2, 8)}]) -> (y) {{ y = {call.format(hidden)} }}"
            batches = [batch for batch in (1, 8, 32, 128, 512, 2048, 8192, 32768) if batch * hidden <= 1 << 19]
            yield (LIGRU if "ligru" in call else "") + graph, [{"N": batch} for batch in batches]

    @staticmethod
    def ranked(step, dims, device):
        return [schedule.setting for schedule in costs.ranked_schedules(step.shape, dims["N"], device)]

    @staticmethod
    def estimator(step, dims, setting, device):
        """The function from prices to microseconds."""
        return functools.partial(costs.step_microseconds, schedule_of(step.shape, device, setting), dims["N"], device)

    @staticmethod
    def plan(step, dims, setting, card):
        from cgraph.runtime.cuda.plans.resident import ResidentPlan

        legs = {dims["N"]: schedule_of(step.shape, card.device, setting)}
        (launches,) = Launches.of(with_dims(step, {"T": 1} | dims), legs, card.device)
        return ResidentPlan(launches, card.context)

    @classmethod
    def microseconds(cls, step, dims, setting, card):
        """The difference between two lengths leaves out the launch and the loading of weights."""
        shapes = (dims | {"T": steps} for steps in (cls.FEW_STEPS, cls.MORE_STEPS))
        short, long = (card.microseconds(cls.plan(step, shape, setting, card), shape) for shape in shapes)
        return (long - short) / (cls.MORE_STEPS - cls.FEW_STEPS)


class Tilings:
    """The cost model of tiled kernels. A time is that of one launch."""

    step, prices = Tiled, tilings.Prices()

    @staticmethod
    def cases():
        layers = [
            ("N, {}, 2000", "conv1d(x, {}, 5, padding=2) |> silu"),
            ("N, {}, 2000", "conv1d(x, {}, 19, stride=6)"),
            ("N, {}, 32, 128", "conv2d(x, {}, 3, padding=1) |> relu |> max_pool2d(2)"),
            ("N, {}, 80, 100", "conv2d(x, {}, [11, 5], stride=2)"),
            ("N, {}, 100, 20", "conv_transpose2d(x, {}, [2, 3], stride=[1, 2]) |> elu"),
            ("N, 500, {}", "linear(x, {}) |> tanh"),
        ]
        widths = [(1, 32), (16, 16), (32, 64), (80, 128), (128, 37)]
        for (shape, call), (channels, filters), dtype in itertools.product(layers, widths, ("f16", "f32")):
            source = f"graph g(x: {dtype}[{shape.format(channels)}]) -> (y) {{ y = {call.format(filters)} }}"
            yield source, [{"N": batch} for batch in (1, 8, 64)]

    @staticmethod
    def ranked(step, dims, device):
        grid = all_fixed(with_dims(step.grid, dims))
        return [tiling.setting for tiling in tilings.ranked_tilings(step.stencil, grid, device)]

    @staticmethod
    def estimator(step, dims, setting, device):
        grid = all_fixed(with_dims(step.grid, dims))
        return functools.partial(tilings.microseconds, tilings.Tiling.of(step.stencil, setting), grid, device)

    @staticmethod
    def plan(step, dims, setting, card):
        from cgraph.runtime.cuda.plans.tiled import TiledPlan

        return TiledPlan(step, dims, card.context, setting)

    @classmethod
    def microseconds(cls, step, dims, setting, card):
        return card.microseconds(cls.plan(step, dims, setting, card), dims)


MODELS = {"schedules": Schedules, "tilings": Tilings}


@dataclass(frozen=True)
class Timing:
    """One candidate at one shape: the `setting` of a program's step with this `number` among those of its kind."""

    model: str
    source: str
    number: int
    dims: dict
    setting: tuple
    microseconds: float = 0

    @property
    def subject(self):
        """The first arguments of a model's functions."""
        return steps_of(self.model, self.source)[self.number], self.dims, tuple(self.setting)


@functools.cache
def steps_of(model, source):
    """The steps of a program that a model prices. Of a stack, that is the wavefront and its first layer alone."""
    return list(leaves(cgraph.compile_source(source, device="cpu")._program, MODELS[model].step))[:3]


class Card:
    """Times plans on the GPU, with every buffer in one block of memory."""

    COPIES, REPEATS = 4, 3

    def __init__(self):
        import cupy

        from cgraph.runtime.cuda.device import driver

        planner = cgraph.compile_source("graph g(x: f32[1]) -> (y) { y = -x }", device="cuda")._backend._planner
        self.context, self._stream = planner.plan_context(None), cupy.cuda.Stream(non_blocking=True)
        self.device, self._memory = driver.describe_device(planner.gpu, self.context.cache), cupy.empty(0, np.uint8)

    def microseconds(self, plan, dims):
        import cupy

        from cgraph.runtime.cuda.arena import end_to_end
        from cgraph.runtime.cuda.plans.plan import Launch

        buffers = list(dict.fromkeys(plan.buffers))
        sizes = [evaluate(buffer.elements, dims) * buffer.dtype.bytes for buffer in buffers]
        *offsets, workspace, total = end_to_end([*sizes, plan.workspace])
        if total > self._memory.size:
            self._memory = cupy.empty(2 * total, np.uint8)
        start, stream = self._memory.data.ptr, self._stream
        cupy.cuda.runtime.memsetAsync(start, 0x1C, total, stream.ptr)  # a small number in every type
        addresses = {buffer: start + offset for buffer, offset in zip(buffers, offsets)}
        stream.begin_capture()
        for _ in range(self.COPIES):
            plan.launch(Launch(addresses.__getitem__, start + workspace, None, stream.ptr))
        graph = stream.end_capture()
        graph.launch(stream)
        events = [stream.record()]
        for _ in range(self.REPEATS):
            graph.launch(stream)
            events.append(stream.record())
        stream.synchronize()
        return 1e3 * min(itertools.starmap(cupy.cuda.get_elapsed_time, itertools.pairwise(events))) / self.COPIES


def to_time(name, cases, each, device):
    """The timings to make: at each shape the `each` best candidates by the old prices, and as many drawn at random."""
    model, rng = MODELS[name], random.Random(0)
    for source, shapes in cases:
        for (number, step), dims in itertools.product(enumerate(steps_of(name, source)), shapes):
            ranked = model.ranked(step, dims, device)
            times = [model.estimator(step, dims, setting, device)(model.prices) for setting in ranked]
            others = [setting for setting, time in zip(ranked, times) if time <= HOPELESS * times[0]][each:]
            for setting in [*ranked[:each], *rng.sample(others, min(each, len(others)))]:
                yield Timing(name, source, number, dims, setting)


def measured(wanted, card):
    """Compiles on every core, and then gives each timing with its time."""
    import cupy

    def compile_kernel(timing):
        with cupy.cuda.Device(card.context.gpu):
            MODELS[timing.model].plan(*timing.subject, card)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_kernel, wanted))
    for timing in wanted:
        yield replace(timing, microseconds=MODELS[timing.model].microseconds(*timing.subject, card))


def fit(old, estimators, times):
    """The prices that fit the times best, by the Levenberg-Marquardt method on their logarithms."""

    def prices(change):
        return type(old)(*(np.array(old) * np.exp(change)).tolist())

    def residuals(change):
        trial = prices(change)
        return np.concatenate([np.log([estimate(trial) for estimate in estimators]) - np.log(times), INERTIA * change])

    change, damping, nudges = np.zeros(len(old)), 1.0, 1e-4 * np.eye(len(old))
    for _ in range(30):
        now = residuals(change)
        slopes = np.stack([(residuals(change + nudge) - now) / 1e-4 for nudge in nudges], 1)
        trial = change - np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(old)), slopes.T @ now)
        is_better = np.sum(residuals(trial) ** 2) < np.sum(now**2)
        change, damping = (trial, damping / 3) if is_better else (change, damping * 4)
    return prices(change)


def quality(prices, estimators, timings):
    """An estimate's typical error, and the mean and the worst time of the first choice over that of the fastest."""
    shapes, errors = defaultdict(list), []
    for estimate, timing in zip(estimators, timings):
        shapes[timing.source, timing.number, str(timing.dims)].append((estimate(prices), timing.microseconds))
        errors.append(np.log(estimate(prices) / timing.microseconds))
    losses = [min(pairs)[1] / min(time for _, time in pairs) for pairs in shapes.values()]
    return f"{np.expm1(np.sqrt(np.mean(np.square(errors)))):.1%} | {np.mean(losses):.3f} | {max(losses):.2f}"


def report(name, timings, device):
    model = MODELS[name]
    timings = [timing for timing in timings if timing.model == name and timing.microseconds > 0]
    if not timings:
        return
    estimators = [model.estimator(*timing.subject, device) for timing in timings]
    new = fit(model.prices, estimators, [timing.microseconds for timing in timings])
    print(f"\n{name}, from {len(timings):,} timings\n\n| Price | Old | New |\n|---|---|---|")
    for price, before, after in zip(new._fields, model.prices, new):
        print(f"| {price} | {before:.3g} | {after:.3g} |")
    print("\n| Prices | Error | First choice over fastest, mean | Worst |\n|---|---|---|---|")
    for title, prices in (("Old", model.prices), ("New", new)):
        print(f"| {title} | {quality(prices, estimators, timings)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", default="", help="time only programs with this text, such as 'lstm(x, 256'")
    parser.add_argument("--each", type=int, default=4, help="how many good and random candidates at a shape")
    parser.add_argument("--save", type=Path, help="write the timings to this JSON file")
    parser.add_argument("--load", type=Path, help="fit the timings in this file, and measure nothing")
    arguments = parser.parse_args()
    if arguments.load:
        saved = json.loads(arguments.load.read_text())
        device = Device(**saved["device"] | {"clusters": tuple(saved["device"]["clusters"])})
        timings = [Timing(**timing) for timing in saved["timings"]]
    else:
        card, timings = Card(), []
        device = card.device
        for name in arguments.model:
            cases = [case for case in MODELS[name].cases() if arguments.only in case[0]]
            timings += measured(list(to_time(name, cases, arguments.each, device)), card)
    if arguments.save:
        arguments.save.write_text(json.dumps({"device": asdict(device), "timings": list(map(asdict, timings))}))
    for name in arguments.model:
        report(name, timings, device)


if __name__ == "__main__":
    main()
