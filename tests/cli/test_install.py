"""What pip would do with the extras beside PyTorch and JAX. It fetches only the metadata of their wheels."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

pytestmark = pytest.mark.index

ROOT = Path(__file__).parents[2]
EXTRAS = ["cuda12", "cuda13"]
OLDEST_TORCH = Version("2.11")


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """Runs pip in an empty environment. Before 25.3, a dry run downloads everything."""
    env = tmp_path_factory.mktemp("env")
    subprocess.run([sys.executable, "-m", "venv", env], check=True)

    def run(*arguments, installed=""):
        command = [env / "bin/python", "-m", "pip", "--quiet", *arguments]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(installed)}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("install", "pip>=25.3")
    run("uninstall", "--yes", "setuptools")
    return run


@pytest.fixture(scope="module")
def resolve(pip):
    """Gives the metadata of each package that pip would install, by name."""

    @functools.cache
    def run(*arguments, installed=""):
        dry_run = ["install", "--dry-run", "--use-feature=fast-deps", "--only-binary=:all:", "--report=-"]
        report = json.loads(pip(*dry_run, *arguments, installed=installed))
        return {canonicalize_name(each["metadata"]["name"]): each["metadata"] for each in report["install"]}

    return run


@pytest.fixture(scope="module")
def wheel(pip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def torches(resolve):
    """The last release of each minor version that pip can reach, newest first."""
    versions, wanted = [], "torch"
    while (version := Version(resolve("--no-deps", wanted)["torch"]["version"])) >= OLDEST_TORCH:
        versions.append(version.public)
        wanted = f"torch<{version.major}.{version.minor}"
    return versions


@pytest.fixture
def changes(resolve, wheel, tmp_path_factory):
    """Gives the packages that installing some extras would replace, where `peer` is installed, with both versions."""

    def run(extras, peer):
        before, folder = resolve(peer), tmp_path_factory.mktemp("installed")
        assert any(name.startswith("nvidia-cudnn") for name in before), f"{peer} is not a build for CUDA"
        for name, metadata in before.items():
            fields = [("Metadata-Version", "2.1"), ("Name", name), ("Version", metadata["version"])]
            fields += [("Provides-Extra", each) for each in metadata.get("provides_extra", [])]
            fields += [("Requires-Dist", each) for each in metadata.get("requires_dist", [])]
            (info := folder / f"{name.replace('-', '_')}-{metadata['version']}.dist-info").mkdir()
            (info / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in fields))
        after = resolve(f"{wheel}[{extras}]", installed=folder)
        print(f"[{extras}] beside", *(f"{name} {before[name]['version']}" for name in before.keys() & {"torch", "jax"}))
        return {name: (before[name]["version"], after[name]["version"]) for name in before.keys() & after.keys()}

    return run


@pytest.mark.parametrize("extras", [*EXTRAS, "cuda13,test"])
def test_an_extra_changes_nothing_beside_pytorch(extras, torches, changes):
    # `===` passes over local builds such as +cpu, which pin none of NVIDIA's libraries.
    replaced = {version: changes(extras, f"torch==={version}") for version in torches}
    assert replaced and not any(replaced.values()), replaced


@pytest.mark.parametrize("cuda", EXTRAS)
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_changes_nothing_beside_jax(extra, cuda, changes):
    assert changes(extra, f"jax[{cuda}]") == {}


@pytest.mark.parametrize("other", ["torch", "test"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_extras_resolve_together_to_the_newest_pytorch(extra, other, resolve, wheel, torches):
    assert Version(resolve(f"{wheel}[{extra},{other}]")["torch"]["version"]).public == torches[0]
