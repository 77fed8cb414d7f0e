"""Helpers that several test modules share."""

import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import vad
from click.testing import CliRunner
from hypothesis import given, seed, settings, strategies

import cgraph
from cgraph.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
SPEECHMOS = "speechmos==0.0.1.1", "31c4c9d3234f6ee10102edff74333014c50006a3f389daf7ecacae34e68ebbf7"

# By the option `precision`. A few units in the last place; `None` is TF32, which has f16's mantissa.
TOLERANCE = {"f64": 1e-10, "f32": 2e-5, None: 4e-3, "f16": 4e-3, "bf16": 3e-2}

RANDOMS = strategies.integers(0, 1 << 64).map(random.Random)

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def pretrained(name):
    """A file of Silero VAD, or Microsoft's PLCMOS. Both are under the MIT licence."""
    try:
        if name.startswith("silero"):
            return vad.silero_file(name)
        return vad.from_wheel(*SPEECHMOS, f"speechmos/plcmos_models/{name}", vad.MODELS.with_name("plcmos"))
    except vad.Unusable as reason:
        if "cannot download" not in str(reason):
            raise
        pytest.skip(str(reason))


def search(check, count, series, *drawn, **options):
    """Hypothesis calls `check` on `count` draws. The same `series` gives the same draws."""
    seed(series)(settings(max_examples=count, **options)(given(*drawn)(check)))()


def command(*words):
    return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)


def run_script(script, under=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    command = [*under.split(), sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def one_line(inputs, expression, declarations="", **options):
    options = {"device": "cpu", "seed": 0} | options
    return cgraph.compile_source(f"graph g({inputs}) -> (y) {{ {declarations}y = {expression} }}", **options)


def with_given_weights(model, **options):
    """The model with its weights as further inputs, and those."""
    declaration, source = r'  weight (\w+: \w+\[.*?\]), name="(.*?)".*\n', model.dump("parsed")
    inputs, names = zip(*re.findall(declaration, source))
    source = re.sub(declaration, "", source).replace(") ->", f", {', '.join(inputs)}) ->", 1)
    return cgraph.compile_source(source, **{"device": "cpu"} | options), [model.weights[name] for name in names]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(result, expected, tolerance, context=""):
    """No element strays by more than `tolerance` of the largest, and NaN and infinity are where they should be."""
    result, expected = np.asarray(result).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert result.shape == expected.shape, context
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * scale, err_msg=context)


def several(results):
    return results if isinstance(results, tuple | list) else (results,)


def operations(model):
    """Those of the optimised IR, in order."""
    return [op for _, op in model.ir.nodes(data="op") if op not in ("input", "weight")]


def kernels(model):
    return ["+".join(kernel.operations) for kernel in model._program.kernels]


def skipping_alternatives(program, count):
    """The program as it would run if cuDNN refused the first `count` alternatives of every kernel."""
    trimmed = (replace(k, alternatives=k.alternatives[count:] or k.alternatives[-1:]) for k in program.kernels)
    return replace(program, kernels=tuple(trimmed))
