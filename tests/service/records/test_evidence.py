"""When a second measurement bears out the first."""

import pytest
from kernelloop.sandbox.times import Speedup
from kernelloop.service.records.evidence import compare
from service_doubles import correct


def measured(low, ratio, high):
    return correct().model_copy(update={"speedup": {"eager": Speedup(ratio=ratio, low=low, high=high)}})


@pytest.mark.parametrize(
    ("before", "now", "holds"),
    [
        ((1.9, 2.0, 2.1), (1.7, 1.8, 1.9), True),
        ((1.9, 2.0, 2.1), (1.4, 1.5, 1.6), False),
        ((1.19, 1.44, 1.74), (0.88, 1.11, 1.39), False),
        ((0.86, 1.27, 2.58), (0.72, 0.80, 0.88), False),
        ((0.98, 1.02, 1.06), (0.93, 0.97, 1.01), True),
    ],
)
def test_a_gain_that_is_gone_has_not_held_though_the_intervals_meet(before, now, holds):
    assert compare(measured(*before), measured(*now))[0] is holds
