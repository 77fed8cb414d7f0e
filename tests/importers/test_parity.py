"""What imports by one route imports by the others, and equals PyTorch at other sizes than the traced ones.

A snippet is skipped only where it finds, as it runs, that the exporter fails or writes a wrong file.
"""

import contextlib
import random

import numpy as np
import pytest
from support import assert_close, normal, operations
from support.parity import ROUTES, ExporterFault, Snippet, chain, check, is_steady, load_snippets
from support.snippets.indexing import masking

SNIPPETS = load_snippets()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet(name, route):
    try:
        check(SNIPPETS[name], route)
    except ExporterFault as fault:
        pytest.skip(str(fault))


@pytest.mark.rounds(4)
@pytest.mark.parametrize("route", ROUTES)
def test_a_chain_of_snippets(round, route, device):
    """It draws until it has a chain that the exporter can write."""
    draws, links = random.Random(f"{route} {round}"), sorted(name for name in SNIPPETS if SNIPPETS[name].chains)
    for _ in range(30):
        print(names := draws.sample(links, 4))
        with contextlib.suppress(ExporterFault):
            if is_steady(chain(names)):
                check(chain(names), route, device)
                return
    pytest.fail("the exporter writes none of them")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["add_to_every_other_channel", "assign_last_channel", "assign_channels"])
def test_assigning_to_a_slice_takes_no_scatter_and_streams(name, route):
    assert "put_along_dim" not in operations(streamed(name, route))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["causal_norm", "assign_listed_channels", "einsum_grouped", "sort_descending"])
def test_what_is_causal_streams(name, route):
    streamed(name, route)


def streamed(name, route):
    """Checks that pushing a few steps at a time gives the whole result."""
    model, x = check(SNIPPETS[name], route), normal(2, 8, 17)
    time, (result,) = model.inputs[next(iter(model.inputs))].shape[2], model.outputs.values()
    stream = model.stream(str(time))
    pieces = [*(stream.push(piece) for piece in np.split(x, [1, 7], 2)), stream.flush()]
    assert_close(np.concatenate(pieces, result.shape.index(time)), model(x), 1e-5)
    return model


def shifts(x):
    whole, counts = (x * 99).long(), (x.abs() * 30).long() % 64
    return whole >> 2, whole << 3, whole >> counts, whole << counts, whole.int() >> 31


@pytest.mark.parametrize(
    "function",
    [shifts, masking(lambda x: x[..., 0] > 0, lambda x: x[0, 0]), masking(lambda x: (..., x[0, 0] > 0), lambda x: 0)],
)
def test_what_exporters_write_with_unsigned_integers_or_nonzero_imports_from_a_module(function):
    check(Snippet(function), "from_torch")
