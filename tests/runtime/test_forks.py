"""A child that is forked while other threads are at work can compile and run on the CPU."""

import subprocess
import sys

import pytest

# It runs in a process of its own, so that the first forks come while the compiler is being imported.
SCRIPT = """
import itertools, os, pickle, signal, sys, threading, time
import cgraph

SOURCE = "graph g(x: f32[T, 64, 64]) -> (y) {{ y = x |> linear({}) |> gru(4) |> cast(bf16) }}"
shared, done = [], threading.Event()

def use(model):
    x = [[[1.0] * 64] * 64] * 2
    assert model(x).shape == model.stream("T").push(x).shape == model.fetch("gru_0", x).shape == (2, 64, 4)
    assert model.dump("kernels") and model.ir

def work():
    for width in itertools.takewhile(lambda _: not done.is_set(), itertools.count(64)):
        model = cgraph.compile_source(SOURCE.format(width), seed=0, device="cpu")
        shared[:] = [pickle.loads(pickle.dumps(model))]
        use(shared[0])

sys.setswitchinterval(1e-5)
threads = [threading.Thread(target=work) for _ in range(2)]
for thread in threads:
    thread.start()
statuses = []
for turn in range(int(sys.argv[1])):
    time.sleep(0.002 * (turn % 7))
    if not (child := os.fork()):
        signal.alarm(30)
        for model in [cgraph.compile_source(SOURCE.format(8), seed=0, device="cpu"), *shared]:
            use(model)
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
done.set()
sys.exit(f"the children ended with {statuses}" if any(statuses) else 0)
"""


@pytest.mark.rounds(1)
def test_no_child_hangs(round):
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", SCRIPT, "12"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
