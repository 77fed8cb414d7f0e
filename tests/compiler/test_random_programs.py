"""The IR before and after the passes, generated CUDA and the GPU all agree with PyTorch in float64."""

import pytest
from hypothesis import Phase, assume
from support import search
from support.host_kernels import needs_compiler, run_generated, runs_without_cudnn
from support.random_programs import programs

import cgraph
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")


def compiled(program, source=None, **options):
    options = {"weights": program.weights, "precision": program.precision, "device": "cpu"} | options
    return cgraph.compile_source(source or program.source, **options)


@pytest.mark.rounds(2)
def test_the_ir_before_and_after_the_passes_and_its_dump(round):
    def check(program):
        model = compiled(program)
        unoptimised = NumpyBackend(model._stages.padded, fold_weights(model._stages.padded, model.weights))
        program.check(unoptimised.run(*model._arguments(program.arrays, {})), "before the passes")
        program.check(model(*program.arrays), "after the passes")
        program.check(compiled(program, model.dump("optimized"))(*program.arrays), "from the dump")

    search(check, 75, f"ir {round}", programs())


@needs_compiler
@pytest.mark.rounds(1)
def test_generated_cuda_on_the_host(round, tmp_path):
    def check(program):
        model = compiled(program)
        assume(runs_without_cudnn(model._program))
        program.check(run_generated(model, program.arrays, tmp_path))

    search(check, 20, f"host {round}", programs())


@pytest.mark.gpu
@pytest.mark.rounds(7)
@pytest.mark.parametrize("favouring", ["nothing", "cudnn"])
def test_the_gpu(round, favouring, request):
    if favouring == "cudnn":
        request.getfixturevalue("without_tiled")

    def check(program):
        rnn = "cudnn" if favouring == "cudnn" and not any(program.definitions) else "auto"
        model = compiled(program, device="cuda", rnn=rnn)
        for run in ("launched", "captured"):
            program.check(model(*program.arrays), run)

    # Shrinking would build plans for minutes.
    search(check, 20, f"{favouring} {round}", programs(), phases=[Phase.generate])
