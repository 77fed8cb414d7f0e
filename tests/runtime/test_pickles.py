"""Pickles that earlier releases wrote open whole. The files are never rewritten."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import cgraph

SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("name", ["version_1.pickle", "version_1_with_files.pickle"])
def test_a_stored_pickle_opens(name):
    stored = pickle.loads((SAVED / name).read_bytes())
    model, results, error = stored["model"], stored["results"], stored["error"]
    original = cgraph.load(SAVED / "version_1.safetensors", device="cpu")
    assert model.source == original.source and model.inputs == stored["inputs"] == original.inputs
    assert model.weights.keys() == original.weights.keys()
    assert all(np.array_equal(array, original.weights[name]) for name, array in model.weights.items())
    assert model._settings.true_f32 and model._settings.limits.deterministic

    fresh = model(np.linspace(-1, 1, 24).reshape(4, 2, 3))
    assert results._fields == fresh._fields == ("scores", "last")
    assert_close(results.scores, fresh.scores, 1e-6)
    assert_close(results.last, fresh.last, 1e-6)
    assert isinstance(error, cgraph.InputError) and "found the shape [4, 2, 5]" in str(error)
