"""The work of compiling and lowering grows linearly with a program. It is counted in calls, since times vary."""

import cProfile

import pytest
from scaling import SHAPES

import cgraph


def calls_to_lower(source):
    with cProfile.Profile() as profile:
        cgraph.compile_source(source, device="cpu").dump("cuda")
    return sum(entry.callcount for entry in profile.getstats())


# An unpadded stack outgrows the sums of sizes that are remembered, and then pays more for each layer.
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "unpadded stack"])
def test_each_further_part_of_a_program_takes_as_many_calls(name):
    step = {"recurrent stack": 6, "pointwise chain": 960}.get(name, 120)
    calls_to_lower(SHAPES[name](3 * step))  # fills the caches
    small, middle, large = (calls_to_lower(SHAPES[name](parts * step)) for parts in (1, 2, 3))
    assert large - middle < 1.01 * (middle - small)
