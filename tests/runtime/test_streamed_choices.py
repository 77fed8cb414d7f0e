"""A stream makes a `cond`'s choice once, by the inputs that it is given."""

import numpy as np
import pytest
from support import assert_close, normal, one_line

import cgraph

INPUTS = "x: f32[N, 2, T], rate: i64[], gain: f32[]"
EITHER = 'gain * cond(rate == 16000, conv1d(x, 4, 9, stride=2, name="wide"), conv1d(x, 4, 5, name="narrow"))'


def test_each_stream_takes_its_own_branch(device):
    model, x = one_line(INPUTS, EITHER, device=device, precision="f32"), normal(2, 2, 30)
    for rate, gain in (16000, 2.0), (8000, 2.0), (16000, 3.0):
        stream = model.stream("T", rate=rate, gain=gain)
        pieces = [*map(stream.push, np.split(x, [4, 17], 2)), stream.flush()]
        assert_close(np.concatenate(pieces, 2), model(x, rate, gain), 1e-5)


def test_a_choice_that_is_still_open_is_refused():
    with pytest.raises(cgraph.CompileError, match=r"(?s)made for a whole call.*give `stream` the inputs"):
        one_line(INPUTS, EITHER).stream("T", gain=1.0)
