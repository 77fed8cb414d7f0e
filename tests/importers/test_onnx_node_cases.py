"""All of ONNX's own node tests. Each gives the right result or a `cgraph.Error`."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from support import several
from support.onnx_models import imported

import cgraph

LEAST_RIGHT = {"fed": 1180, "constant": 1445}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_array(given):
    """The array for a tensor. It is `None` for a sequence or a missing optional."""
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.ndarray | np.generic | bool | int | float) else None


def outcome(case, others, device):
    """Whether a case is right, or else refused. Its inputs after the first are `others`: "fed", or "constant"."""
    inputs, outputs = ([*map(as_array, side)] for side in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if others == "constant" and all(each is not None for each in inputs):
        constants = zip(inputs[1:], model.graph.input[1:])
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, each.name) for array, each in constants)
        inputs = inputs[:1]
    inputs = [each.astype(int) if each is not None and "int" in each.dtype.name else each for each in inputs]
    try:
        results = several(imported(model, device=device, precision=None if device == "cpu" else "f32")(*inputs))
    except cgraph.Error as error:
        assert isinstance(error, cgraph.CompileError) and "E0301" in str(error) and "malformed" not in str(error), error
        return False
    for result, wanted in zip(results, outputs, strict=True):
        assert result.shape == wanted.shape
        if wanted.dtype.kind in "iub" or "int" in wanted.dtype.name:
            np.testing.assert_array_equal(result, wanted.astype(np.int64))
        else:
            assert device != "cpu" or result.dtype == wanted.dtype
            rtol, atol = {"float16": (2e-3, 2e-3), "bfloat16": (2e-2, 1e-2)}.get(wanted.dtype.name, (case.rtol, 1e-5))
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, max(atol, case.atol))
    return True


@pytest.mark.parametrize("others", LEAST_RIGHT)
def test_each_case_is_right_or_is_refused(others, cases, device):
    """A GPU runs one case of each operator, in f32."""
    right, faults = Counter(), []
    for case in cases:
        kind = case.model.graph.node[0].op_type
        in_f32 = all(getattr(each, "dtype", None) in (np.float32, np.int64, bool) for each in case.data_sets[0][1])
        if device != "cpu" and (right[kind] or others == "fed" or len(case.model.graph.node) > 1 or not in_f32):
            continue
        try:
            right[kind] += outcome(case, others, device)
        except Exception as error:
            faults.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)
    assert len(cases) > 1500 and (device != "cpu" or right.total() >= LEAST_RIGHT[others]), right.total()
