"""Which schedules a resident kernel has, and which the cost model picks. No kernel runs."""

import pytest
from support.cells import Layer

import cgraph
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.resident.choice import Repertoire
from cgraph.compiler.kernels.resident.costs import promising_schedules, ranked_schedules, step_microseconds
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, MmaSchedule, misfit
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope
from cgraph.compiler.kernels.target import H100, Device

A100, CONSUMER = Device(80, 108, 166912), Device(89, 24, 101376)


def shape_of(name, hidden):
    return next(leaves(Layer(name, hidden).compile(precision="f16")._program, Resident)).shape


@pytest.mark.parametrize(("hidden", "scope"), [(32, SyncScope.BLOCK), (256, SyncScope.CLUSTER), (1024, SyncScope.CARD)])
def test_the_weights_decide_the_scope(hidden, scope):
    assert ranked_schedules(shape_of("lstm", hidden), 16, H100)[0].scope == scope


@pytest.mark.parametrize(("name", "hidden"), [("gru", 4), ("lstm", 384)])
def test_a_few_schedules_serve_every_batch(name, hidden):
    cell = shape_of(name, hidden)
    few = Repertoire.of(cell, H100)
    pipelines = sum(isinstance(schedule, PipelineSchedule) for schedule in few.schedules)
    assert len(few.schedules) - pipelines <= 12 and pipelines <= 10
    for batch in (1, 3, 50, 200, 700, 3000, 20_000):
        best = step_microseconds(ranked_schedules(cell, batch, H100)[0], batch, H100)
        assert few.fastest(batch)[1] <= 1.15 * best


@pytest.mark.parametrize(("width", "kind"), [(12, LaneSchedule), (60, MmaSchedule)])
def test_only_a_tiny_cell_gives_up_the_tensor_cores_to_spare_a_copy(width, kind):
    source = f"""cell c(x) -> (h) {{ state h: [{width}]  h = tanh(x + linear(h, {width})) }}
    graph g(x: f16[T, N, {width}]) -> (y) {{ y = c(x) }}"""
    (step,) = leaves(cgraph.compile_source(source, device="cpu")._program, Resident)
    assert isinstance(ranked_schedules(step.shape, 4096, H100)[0], kind)
    assert step.shape.in_vectors == (kind is MmaSchedule)


def test_only_a_large_batch_takes_a_pipeline():
    few = Repertoire.of(shape_of("lstm", 1024), H100)
    assert [isinstance(few.fastest(batch)[0], PipelineSchedule) for batch in (1, 32, 512)] == [False, False, True]


def test_only_long_and_slow_layers_run_in_legs():
    few = Repertoire.of(shape_of("lstm", 384), H100)
    assert few.later_legs(1000, 512) and not few.later_legs(10, 512) and not few.later_legs(1000, 4)


@pytest.mark.parametrize("device", [H100, A100, CONSUMER])
def test_schedules_keep_to_the_device(device):
    for hidden, batch in [(37, 1), (200, 3000), (512, 64)]:
        for schedule in promising_schedules(shape_of("gru", hidden), batch, device):
            rows, teams = schedule.spread(batch, device)
            assert rows <= schedule.capacity and (teams - 1) * rows < batch <= teams * rows
            assert schedule.shared_bytes <= device.shared_bytes and schedule.blocks <= device.multiprocessors
            assert device.clusters or schedule.scope != SyncScope.CLUSTER


def test_a_card_that_is_too_small_or_too_old_has_none():
    assert misfit(shape_of("lstm", 1024), A100) is None
    assert "8.0 MiB" in misfit(shape_of("lstm", 1024), CONSUMER)
    assert "sm_80" in misfit(shape_of("lstm", 8), Device(75, 40, 65536))
