import pytest
from kernelloop.sandbox.times import Speedup


@pytest.mark.parametrize(
    ("low", "ratio", "high", "too_noisy"),
    [
        (0.46, 5.25, 60.46, True),
        (0.95, 1.2, 1.5, True),
        (0.5, 0.9, 1.6, True),
        (1.44, 7.63, 861.63, False),
        (0.91, 1.0, 1.1, False),
        (0.99, 1.08, 1.18, False),
        (0.1, 0.3, 0.9, False),
        (0.6, 0.8, 1.05, False),
    ],
)
def test_too_noisy_is_neither_a_gain_nor_a_loss_nor_a_tie(low, ratio, high, too_noisy):
    assert Speedup(ratio=ratio, low=low, high=high).too_noisy == too_noisy
