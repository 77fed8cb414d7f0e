"""With no GPU, the real cuDNN plans the lowered graphs for an H100, and NVRTC compiles the generated kernels."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from support import EXAMPLES, one_line, operations

import cgraph
from cgraph.compiler.gradients.derivative import Derivative, Sources
from cgraph.compiler.gradients.training import Mode
from cgraph.compiler.gradients.two_passes import TwoPasses
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.headers import prelude
from cgraph.compiler.kernels.listing import cuda_source
from cgraph.compiler.kernels.program import Kernel, ParallelScan
from cgraph.compiler.kernels.resident.costs import ranked_schedules
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule
from cgraph.compiler.kernels.resident.source import HEADERS, kernel_source
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.target import H100, Device, MmaType
from cgraph.compiler.kernels.views import Buffer
from cgraph.compiler.lowering.lower import lower_for_pool
from cgraph.compiler.ops.pointwise import FORMULAS, Domain
from cgraph.runtime.cuda.device import libraries
from cgraph.runtime.cuda.device.background import wait_for_background
from cgraph.runtime.cuda.device.refusals import NotReady, Refused
from cgraph.runtime.settings import Limits

pytestmark = pytest.mark.planner

SHAPES = {
    "keyword": [{"N": 1, "T": 400}, {"N": 64, "T": 400}],
    "ocr": [{"N": 1, "W": 256}, {"N": 64, "W": 256}],
    "basecall": [{"N": 32, "T": 6000}, {"N": 512, "T": 6000}],
    "speech": [{"N": 1, "T": 1000}, {"N": 32, "T": 1000}],
    "enhance": [{"N": 1, "T": 400}, {"N": 32, "T": 400}],
    "vad": [{"T": 200}],
    "ligru": [{"N": 1, "T": 400}, {"N": 64, "T": 400}],
}

# Between them, every kind of generated kernel.
OTHER_KERNELS = [
    *("conv3d(unsqueeze(x, 2), 6, [1, 2, 2], groups=2)", 'conv2d(x, 8, 3, stride=2, padding="same")'),
    *("conv_transpose2d(x, 8, 2, stride=2)", "matmul(x, permute(x, [0, 1, 3, 2]))", "avg_pool2d(x, 2, ceil_mode=true)"),
    *(f'pad(x, [1, 2], "{mode}")' for mode in ("constant", "reflect", "replicate", "circular")),
    *("softmax(x, 1)", "mean(x, 2)", "amax(x > 0)", "sum(x > 0)", "amax(cast(x, i32))", "cast(x, i64) // 3 % 2"),
    *("layer_norm(x)", "group_norm(x, 2)", "cast(x, i32) ** 3", "not (x > 0 and x < 1 or x == 2)", "cast(x, bf16)"),
    *("cumsum(x, 3)", "cumprod(x, 1)", "logcumsumexp(x, 0)", "argsort(x, 3)", "argsort(x, 1, k=2)"),
    *(
        "argmax(x, 2)",
        "max_pool2d(pad(x, [8, 8, 8, 8]), 8, padding=1)",
        "matmul(slice(x, 2, 0, 1), permute(x, [0, 1, 3, 2]))",
    ),
    *(
        "scatter_add(x, 1, cast(x, i64), x)",
        "overlap_add(x, 2, 2)",
        "rfft(x, 24)",
        "irfft(rfft(x, 37), 74)",
        "rfft(x, dim=0)",
    ),
]


@pytest.fixture(scope="module")
def plan():
    libraries.load()
    import cudnn

    from cgraph.runtime.cuda.plans.frontend import describe

    h100 = cudnn.create_device_properties((Path(__file__).parent / "h100.json").read_text())
    return lambda step, engine=None, **limits: describe(
        step, Limits(**limits), engine, device_property=h100, sm_version=90
    )


@pytest.fixture(scope="module")
def nvrtc():
    libraries.load()
    import cupy

    from cgraph.runtime.cuda.device.nvrtc import compile_cubin

    def compile_if_known(source, architecture):
        if architecture > max(cupy.cuda.nvrtc.getSupportedArchs()):
            pytest.skip(f"this NVRTC is older than sm_{architecture}")
        return compile_cubin(source, architecture)

    return compile_if_known


def workload(name, precision, **options):
    return cgraph.compile(EXAMPLES / f"{name}.cgraph", precision=precision, device="cpu", seed=0, **options)


@pytest.mark.parametrize("precision", ["f16", "bf16", None, "f32", "f64"])
@pytest.mark.parametrize("name", SHAPES)
def test_cudnn_accepts_the_workloads(name, precision, plan):
    def graphs(alternative):
        return [step for step in alternative.steps if isinstance(step, CudnnGraph)]

    def accepted(alternative):
        try:
            return any(plan(step).get_execution_plan_count() for step in graphs(alternative))
        except Refused:
            return False

    program = workload(name, precision)._program
    for dims in SHAPES[name]:
        kernels = [k for outer in program.with_dims(dims).kernels for k in (outer, *leaves(outer.alternatives, Kernel))]
        products = [kernel for kernel in kernels if any(map(graphs, kernel.alternatives))]
        assert len(products) >= 3
        for kernel in products:
            # cuDNN does not fuse after the huge filters of `speech`, nor always after one channel.
            may_split = name == "speech" or kernel.inputs[0].shape[1] == 1
            assert any(map(accepted, list(filter(graphs, kernel.alternatives))[: 1 + may_split])), kernel.lines


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "f16") for name in SHAPES), ("keyword", "bf16"), ("ligru", None)]
)
def test_a_step_of_training_compiles_and_has_no_plain_product(name, precision, plan, nvrtc):
    def is_fast(kernel):
        def accepted(step):
            with contextlib.suppress(Refused):
                return not isinstance(step, CudnnGraph) or plan(step).get_execution_plan_count()

        if (first := kernel.alternatives[0]).only_kernels:
            return all(is_fast(each) for each in first.steps if each.multiply_adds)
        return any(all(map(accepted, each.steps)) for each in kernel.alternatives if not each.is_plain)

    model = workload(name, precision)
    passes = TwoPasses(Derivative(model._parsed, Sources.every(model._parsed), Mode(training=True)), live=True)
    for graph in (passes.forward, passes.backward(passes.varying)):
        program = model._backends.lowered(graph, trains=True)
        assert nvrtc(cuda_source(program, model._backends.target), 90).startswith(b"\x7fELF")
        kernels = program.with_dims(SHAPES[name][-1]).kernels
        assert not [kernel.lines for kernel in kernels if kernel.multiply_adds > 1 << 24 and not is_fast(kernel)]


@pytest.mark.parametrize(("name", "precision"), list(zip(SHAPES, itertools.cycle(["f16", "bf16", None, "f32"]))))
def test_cudnn_accepts_the_gradients_of_filters(name, precision, plan):
    model = workload(name, precision, kernels="cudnn")
    passes = TwoPasses(Derivative(model._parsed, Sources.every(model._parsed), Mode(training=True)), live=True)
    program = model._backends.lowered(passes.backward(passes.varying)).with_dims(SHAPES[name][-1])
    steps = [step for step in leaves(program, CudnnGraph) if step.summary == "conv_wgrad"]
    assert len(steps) == sum(operation.startswith("conv") for operation in operations(model)) > 0
    assert all(plan(step).get_execution_plan_count() for step in steps)


def test_cudnn_refuses_what_it_cannot_run(plan):
    (step,) = one_line("x: f16[64, 64]", "linear(x, 64, bias=false)")._program.kernels[0].alternatives[0].steps
    assert plan(step).get_execution_plan_count()
    with pytest.raises(Refused):
        plan(replace(step, tensor_cores=False))


@pytest.mark.parametrize("architecture", [80, 90, 120])
@pytest.mark.parametrize("name", SHAPES)
def test_nvrtc_compiles_the_workloads(name, architecture, nvrtc):
    assert nvrtc(workload(name, "f16").dump("cuda"), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["keyword", "enhance"])
def test_nvrtc_compiles_a_streams_step(name, nvrtc):
    model = workload(name, "f16")
    program = model._backends.lowered(model.stream("T")._streamer.push_graph.graph)
    assert nvrtc(cuda_source(program, model._backends.target), 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize("name", ["keyword", "enhance"])
def test_nvrtc_compiles_a_pools_pushes_and_closes(name, precision, nvrtc):
    model = workload(name, precision)
    driver, target = model.pool("T", capacity=4)._setup.driver, model._backends.target
    for runner in (runner for runner in driver.runners(2) if runner.has_work):
        program = lower_for_pool(runner.pool_graph, runner.layout, target)
        assert nvrtc(cuda_source(program, target), 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("precision", ["f16", "f64"])
def test_nvrtc_compiles_the_kernels_for_lengths(precision, nvrtc):
    source = """graph g(data: f32[S, 8], n: i64[N]) -> (y, h, c) {
      y, h, c = unpack(data, n) |> flip([0]) |> lstm(8, bidirectional=true)
      y = pack(y - mean(y, 0))
    }"""
    model = cgraph.compile_source(source, precision=precision, device="cpu")
    assert nvrtc(model.dump("cuda"), 90).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("architecture", "device"),
    [(80, Device(80, 108, 166912)), (90, H100), (120, Device(120, 170, 101376, (170, 85, 48, 40)))],
)
@pytest.mark.parametrize(
    ("call", "precision"), [("lstm(x, 104)", "f16"), ("two(x)", "bf16"), ("gru(x, 104)", None), ("two(x)", None)]
)
def test_nvrtc_compiles_every_scope_of_resident_kernel(call, precision, architecture, device, nvrtc):
    source = f"""cell two(x) -> (h) {{ state h: [104]  h = softplus(x + linear(h * sigmoid(linear(h, 104)), 104)) }}
    graph g(x: f32[T, N, 104]) -> (y) {{ y = {call} }}"""
    (kernel,) = cgraph.compile_source(source, precision=precision, device="cpu")._program.kernels
    (step,) = (each.lead for each in kernel.alternatives if each.title == "resident kernel")
    best = {
        (schedule.scope, type(schedule)): schedule for schedule in reversed(ranked_schedules(step.shape, 20, device))
    }
    on_hopper = 3 if step.shape.mma == MmaType.TF32X3 else 5 if call == "two(x)" else 6
    assert len(best) == {80: 2, 90: on_hopper, 120: 3}[architecture]
    for schedule in best.values():
        assert nvrtc(prelude(more=HEADERS) + kernel_source(step.source, schedule), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["norm_lstm", "slstm", "min_gru", "conv_gru", "decoder"])
def test_nvrtc_compiles_every_kind_of_cell(name, nvrtc):
    source = (EXAMPLES.with_name("benchmarks") / "cells" / f"{name}.cgraph").read_text().replace("WIDTH", "128")
    model = cgraph.compile_source(source, precision="f16", device="cpu")
    assert nvrtc(model.dump("cuda"), 90).startswith(b"\x7fELF")
    for step in leaves(model._program, Resident):
        for schedule in {each.scope: each for each in reversed(ranked_schedules(step.shape, 20, H100))}.values():
            assert nvrtc(prelude(more=HEADERS) + kernel_source(step.source, schedule), 90).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "call", ["lstm(x, 384)", "lstm(x, 384, lengths=n)", "gru(x, 1024, bidirectional=true, lengths=n)"]
)
def test_a_pipeline_uses_the_registers_that_it_takes(call, nvrtc, monkeypatch):
    """Where ptxas does not, it waits for every wgmma in turn, and a step takes over twice as long."""
    import cupy

    logs, destroy = [], cupy.cuda.nvrtc.destroyProgram
    monkeypatch.setattr("cgraph.runtime.cuda.device.nvrtc._OPTIONS", ("--std=c++17", "--ptxas-options=-v"))

    def keep_log(program):
        logs.append(cupy.cuda.nvrtc.getProgramLog(program))
        destroy(program)

    monkeypatch.setattr(cupy.cuda.nvrtc, "destroyProgram", keep_log)
    for step in leaves(one_line("x: f16[T, N, 384], n: i32[N]", call, device="cpu")._program, Resident):
        schedule = next(s for s in ranked_schedules(step.shape, 512, H100) if isinstance(s, PipelineSchedule))
        nvrtc(prelude(more=HEADERS) + kernel_source(step.source, schedule), 90)
    assert logs and all("registers" in log and "serialized" not in log for log in logs), logs


@pytest.mark.parametrize("call", ["lstm(x, 1, lengths=n)", "long(x)"])
def test_lanes_beside_a_wide_input_stay_in_registers(call, nvrtc):
    body = "a = linear(x, 1) + h  " + "a = tanh(a * h + 1) * sigmoid(a)  " * 30
    source = f"""cell long(x) -> (h) {{ state h: [1]  {body}  h = a }}
    graph g(x: f16[T, N, 16], n: i32[N]) -> (y) {{ y = {call} }}"""
    for step in leaves(cgraph.compile_source(source, device="cpu")._program, Resident):
        for schedule in ranked_schedules(step.shape, 20, H100):
            if isinstance(schedule, LaneSchedule):  # one that does not has many times more code
                assert len(nvrtc(prelude(more=HEADERS) + kernel_source(step.source, schedule), 90)) < 150_000


@pytest.mark.parametrize("index", ["int", "int64"])
@pytest.mark.parametrize("precision", ["f16", "bf16", "f32", "f64"])
def test_nvrtc_compiles_every_operation(precision, index, nvrtc):
    calls = list(OTHER_KERNELS)
    for name, formula in FORMULAS.items():
        required = [p.name for p in formula.signature.parameters.values() if p.default is p.empty]
        usual = {Domain.BOOLEANS: "x > 0", Domain.INTEGERS: "cast(x, i32)"}.get(formula.domain, "x")
        operands = ["x > 0" if each == "condition" else usual for each in required]
        calls.append(f"{name}({', '.join(operands)})")
    outputs = ", ".join(f"y{k}" for k in range(len(calls)))
    body = "\n".join(f"y{k} = {call}" for k, call in enumerate(calls))
    model = cgraph.compile_source(
        f"graph g(x: f32[N, 4, H, 8]) -> ({outputs}) {{ {body} }}", precision=precision, device="cpu"
    )
    source = model.dump("cuda").replace("using Index = int;", f"using Index = {index};")
    assert source.count("__global__") > 40
    assert nvrtc(source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", DType)
def test_nvrtc_compiles_the_kernels_that_check_tuning(dtype, nvrtc):
    from cgraph.runtime.cuda.bench import check_kernel

    for function in ("fill", "compare"):
        assert nvrtc(prelude() + check_kernel(function, [Buffer(dtype, 1)], [1]).source, 90).startswith(b"\x7fELF")


def test_an_engine_can_be_replayed_from_its_setting(plan):
    from cgraph.runtime.cuda.plans.frontend import engine_at

    (step,) = one_line("x: f16[64, 64]", "linear(x, 64)")._program.kernels[0].alternatives[0].steps
    listed = plan(step)
    assert plan(step, engine_at(listed, 2)).get_plan_name_at_index(0) == listed.get_plan_name_at_index(2)


def test_deterministic_bars_some_engines(plan):
    from cgraph.runtime.cuda.plans.frontend import refusing

    def buildable(graph):
        for index in range(graph.get_execution_plan_count()):
            with contextlib.suppress(Refused), refusing():
                yield graph.build_plan_at_index(index).get_plan_name_at_index(index)

    kernel = one_line("x: f32[8, 16, 9, 9]", "conv_transpose2d(x, 16, 3)", precision="f32")._program.kernels[0]
    (step,) = leaves(kernel.alternatives[0], CudnnGraph)
    assert set() < set(buildable(plan(step, deterministic=True))) < set(buildable(plan(step)))


def test_every_kind_of_step_has_a_planner():
    libraries.load()
    from cgraph.runtime.cuda.plans.kinds import PLANNERS
    from cgraph.runtime.cuda.plans.step_planner import StepPlanner

    kinds = [each for base in (Step, *Step.__subclasses__()) for each in base.__subclasses__() if hasattr(each, "kind")]
    assert PLANNERS.keys() == {each.kind for each in kinds}
    for each in kinds:
        planner = type(PLANNERS[each.kind])
        assert planner.plan is not StepPlanner.plan
        has_no_settings = each.is_plain or each is ParallelScan
        assert has_no_settings or planner.searches is not StepPlanner.searches, "tuning needs its settings"


def test_few_kernels_that_were_compiled_in_the_background_wait_to_be_claimed(monkeypatch):
    from cgraph.runtime.cuda.device import nvrtc

    monkeypatch.setattr(nvrtc, "_MOST_UNCLAIMED", 2)
    sources = [f'extern "C" __global__ void k{number}() {{}}' for number in range(5)]
    for source in sources:
        with pytest.raises(NotReady):
            nvrtc._compiled(source, 90, waits=False)
    wait_for_background()
    assert [source for source, _ in nvrtc._compiling] == sources[-2:]
    assert b"k4" in nvrtc._compiled(sources[4], 90, waits=False) and b"k0" in nvrtc._compiled(sources[0], 90, True)
