import gc
import os
import signal
from collections import Counter

# Workers that each start a thread for every core only slow one another down.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, Phase, settings
from support.slow import ONE_IN

from cgraph.runtime.cuda.device.libraries import gpu_present

settings.register_profile(
    "seeded", database=None, deadline=None, suppress_health_check=HealthCheck, phases=[Phase.generate, Phase.shrink]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--longer", type=int, default=1, metavar="N", help="run N times as many random programs and files")
    parser.addoption("--short", action="store_true", help="run only a sample of the tests that slow.py lists")


def pytest_configure():
    # A script's background jobs ignore SIGINT, and pass that on to the processes that tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("rounds"):
        metafunc.parametrize("round", range(marker.args[0] * metafunc.config.getoption("longer")))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("short"):
        return
    kept, dropped, seen = [], [], Counter()
    for item in items:
        test = item.path.name, item.originalname
        one_in = 1 if item.get_closest_marker("gpu") else ONE_IN.get(test[0], {}).get(test[1], 1)
        (kept if one_in and seen[test] % one_in == 0 else dropped).append(item)
        seen[test] += one_in > 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch and all the test cases


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_present():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["CGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def without_tiled(monkeypatch):
    """For tests of cuDNN, which would not be given such small convolutions."""
    for own in ("tiled", "depthwise_kernels"):
        monkeypatch.setattr(f"cgraph.compiler.lowering.contractions.{own}", lambda *_: None)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cudnn"))])
def product_device(request):
    """Like `device`, and once more with every product left to cuDNN."""
    if request.param == "cudnn":
        request.getfixturevalue("without_tiled")
    return "cpu" if request.param == "cpu" else "cuda"
