"""Which of the real libraries a new process loads when it has a choice, and what it says of those it cannot use."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.planner

PACKAGES = Path(sysconfig.get_path("purelib"))
CUDNN = "nvidia/cudnn/lib"

# It plans a fused graph, so that the libraries that cuDNN and the frontend open late are loaded too.
PLANNING = f"""
try:
    print(libraries.load())
except cgraph.DeviceError as error:
    sys.exit(f"unusable: {{error}}")
import cudnn
from cgraph.runtime.cuda.plans.frontend import describe
from cgraph.runtime.settings import Limits

model = cgraph.compile_source("graph g(x: f16[64, 64]) -> (y) {{ y = softplus(linear(x, 64)) }}", device="cpu")
h100 = cudnn.create_device_properties({Path(__file__).with_name("h100.json").read_text()!r})
describe(model._program.kernels[0].alternatives[0].steps[0], Limits(), device_property=h100, sm_version=90)
print(open("/proc/self/maps").read())
"""


def planning(first="", searched=None):
    """Plan in a process that runs the code `first` before it, with the folder `searched` on LD_LIBRARY_PATH."""
    code = f"import ctypes, sys, cgraph\nfrom cgraph.runtime.cuda.device import libraries\n{first}\n{PLANNING}"
    path = os.pathsep.join(map(str, filter(None, [searched, os.environ.get("LD_LIBRARY_PATH")])))
    environment = os.environ | {"LD_LIBRARY_PATH": path}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def cudnn_folders(done):
    assert (done.returncode, done.stderr) == (0, "")
    return set(map(Path, re.findall(r" (/.*)/libcudnn\w*\.so", done.stdout)))


def loading(*files):
    """Code that does what importing PyTorch does to the libraries of its wheels."""
    return "\n".join(f"ctypes.CDLL({str(file)!r}, ctypes.RTLD_GLOBAL)" for file in files)


def other_wheel(version):
    """Where `.ci/planner` has unpacked that version of cuDNN or NVRTC."""
    if "OTHER_WHEELS" not in os.environ:
        pytest.skip("run `make test-planner`, which fetches other versions of the libraries")
    return Path(os.environ["OTHER_WHEELS"], version).resolve()


def has_both_cudas():
    return len({path.name for path in PACKAGES.glob("nvidia/*/lib/libnvrtc.so.*")}) == 2


@pytest.mark.parametrize("pytorch_first", [False, True])
def test_a_systems_cudnn_does_not_displace_the_wheels(pytorch_first):
    first = loading(PACKAGES / CUDNN / "libcudnn.so.9") if pytorch_first else ""
    assert cudnn_folders(planning(first, other_wheel("9.18") / CUDNN)) == {(PACKAGES / CUDNN).resolve()}


@pytest.mark.skipif(not [*PACKAGES.glob("nvidia/cu13/lib/libnvrtc.so.13")], reason="there are no wheels for CUDA 13")
def test_a_cudnn_that_is_loaded_already_is_the_only_one():
    folder = other_wheel("9.20") / CUDNN
    done = planning(loading(folder / "libcudnn.so.9"))
    assert cudnn_folders(done) == {folder} and "'cuDNN': '9.20.0'" in done.stdout


@pytest.mark.skipif(not has_both_cudas(), reason="there are wheels for only one CUDA")
@pytest.mark.parametrize("pytorch_first", [False, True])
def test_cuda_12_loads_beside_wheels_for_13(pytorch_first):
    wheels = [PACKAGES / f"nvidia/cu13/lib/lib{name}.so.13" for name in ("cudart", "nvrtc", "cublasLt")]
    done = planning(loading(*wheels) if pytorch_first else "")
    assert cudnn_folders(done) == {(PACKAGES / CUDNN).resolve()}
    assert re.findall(r"'(?:CUDA runtime|cuBLAS|NVRTC)': '(\d+)", done.stdout) == ["12", "12", "12"]


@pytest.mark.parametrize("by", ["the wheel", "PyTorch", "the frontend"])
def test_an_old_cudnn_is_named(by):
    old = other_wheel("9.18")
    first = {
        "the wheel": f"sys.path.insert(0, {str(old)!r})",
        "PyTorch": loading(old / CUDNN / "libcudnn.so.9"),
        "the frontend": "import cudnn",
    }
    said = planning(first[by], old / CUDNN).stderr
    assert re.match(rf"unusable: cuDNN 9\.18\.\d+ in {re.escape(str(old))}.* is older than 9\.19.*pip install", said)


@pytest.mark.skipif(not [*PACKAGES.glob("cupy_cuda12x-*")], reason="every NVRTC 13 will do")
def test_an_old_nvrtc_is_named():
    said = planning(f"sys.path.insert(0, {str(other_wheel('12.3'))!r})").stderr
    assert re.match(r"unusable: NVRTC 12\.3 is older than 12\.4.*pip install", said)


def test_a_cudnn_of_another_major_version_is_passed_over_or_named(tmp_path):
    shutil.copytree(other_wheel("8.9") / CUDNN, tmp_path, copy_function=os.symlink, dirs_exist_ok=True)
    (tmp_path / "libcudnn.so").symlink_to("libcudnn.so.8")  # as in a system's folder
    assert cudnn_folders(planning(searched=tmp_path)) == {(PACKAGES / CUDNN).resolve()}
    assert re.match(r"unusable: .* has loaded cuDNN 8\.9.*LD_LIBRARY_PATH", planning("import cudnn", tmp_path).stderr)


def test_a_cudnn_for_a_newer_driver_is_named():
    first = f"sys.path.insert(0, {str(other_wheel('9.20'))!r}); libraries.driver_version = lambda: 12080"
    installed = [each.version for each in metadata.distributions(name="nvidia-cudnn-cu12")]
    advice = f"--force-reinstall --no-deps nvidia-cudnn-cu12=={installed[0]}" if installed else '".[cuda12]"'
    said = planning(first).stderr
    assert "is built for CUDA 13, which the driver does not run" in said and f"pip install {advice}" in said


@pytest.mark.skipif(not has_both_cudas(), reason="it takes the part from a recent cuDNN for CUDA 12")
def test_a_part_of_another_cudnn_is_named():
    """The wheel of 9.20, which PyTorch 2.12 and 2.13 pin, lacks a part that it then takes from wherever it can."""
    said = planning(f"sys.path.insert(0, {str(other_wheel('9.20'))!r})", PACKAGES / CUDNN).stderr
    assert re.match(r"unusable: cuDNN 9\.20.* another version's libcudnn_engines_tensor_ir", said)


@pytest.mark.parametrize(
    ("file", "library"),
    [
        ("libcudnn_engines_runtime_compiled.so.9", "cuDNN"),
        ("libnvrtc-builtins.so.*", "NVRTC"),
        ("libcudnn.so.9", "cuDNN"),
    ],
)
def test_a_missing_library_is_named(file, library):
    # Hard links, since the libraries find one another beside their real files.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as root:
        packages = sysconfig.get_path("purelib", vars={"base": root})
        shutil.copytree(
            sysconfig.get_path("purelib"), packages, copy_function=os.link, ignore=shutil.ignore_patterns(file)
        )
        shutil.copytree(Path(sys.prefix, "bin"), Path(root, "bin"), symlinks=True)
        shutil.copy(Path(sys.prefix, "pyvenv.cfg"), root)
        done = subprocess.run([Path(root, "bin", "python"), "-m", "cgraph", "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and re.search(f"FAULT {library} .*pip install", done.stdout), done.stdout + done.stderr
