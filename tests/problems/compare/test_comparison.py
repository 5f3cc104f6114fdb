import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.compare import elements as compare
from kernelloop.problems.compare.bounds import calibrate, make_bound
from kernelloop.problems.compare.elements import Target, worst_error, wrong_elements
from kernelloop.problems.compare.error_patterns import with_pattern
from kernelloop.problems.findings import Draw
from kernelloop.problems.rng import distribution
from kernelloop.problems.rng.patterns import fold, identity, unrolled
from kernelloop.runtime.tensors.compare import Bound, relative_floor

scales = st.integers(-25, 25).map(lambda power: 10.0**power)
seeds = st.integers(0, 2**31)


def target_for(truth, dtype=torch.float32):
    native = truth.to(dtype)
    return Target(native, truth, make_bound(dtype, calibrate(native, truth), relative_floor(dtype, 1, tf32=False)))


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(scales, seeds)
def test_at_any_scale_rounding_passes_and_zeros_and_lower_precision_fail(scale, seed):
    target = target_for(normal(seed, 500) * scale)
    assert not worst_error("output", target.native * (1 + 4e-7), target).wrong
    assert worst_error("output", torch.zeros(500), target).wrong > 490
    assert worst_error("output", target.native.bfloat16().float(), target).wrong


@given(seeds, st.sampled_from([torch.float16, torch.bfloat16, torch.float32]), st.integers(0, 299))
def test_one_wrong_element_is_found_at_its_place_across_chunks(seed, dtype, place):
    target = target_for(normal(seed, 3, 4, 25), dtype)
    got = target.native.clone()
    got.view(-1)[place] += 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "_CHUNK", 64)
        error = worst_error("output", got, target)
    assert (error.wrong, error.index) == (1, [place // 100, place // 25 % 4, place % 25])


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1, max_size=20))
def test_inf_and_nan_match_only_themselves(pairs):
    got, truth = torch.tensor(pairs).T
    wrong = wrong_elements(got, Target(truth, truth, Bound(0.5, 0.25))).tolist()
    for (given_value, wanted), is_wrong in zip(pairs, wrong, strict=True):
        if not (math.isfinite(given_value) and math.isfinite(wanted)):
            assert is_wrong == (repr(given_value) != repr(wanted))
        elif given_value == wanted:
            assert not is_wrong


@given(st.lists(st.tuples(st.sampled_from(["normal", "uniform"]), st.integers(1, 2), st.integers(1, 9)), max_size=12))
def test_folding_draws_into_loops_loses_nothing(runs):
    common = {"operator": "", "dtype": "float32", "device": "cpu"}
    draws = [Draw(distribution=name, shape=[size], count=count, **common) for name, size, count in runs]
    unfolded = [draw for loop in fold(draws) for draw in loop.body * loop.repeats]
    assert [*map(identity, unfolded)] == [*map(identity, unrolled(draws))]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (30,), (6, 7)])
def test_the_distribution_test_keeps_its_level(shape):
    def sample(seed):
        return normal(seed, distribution.CALLS, *shape).exp()

    rejected = sum(bool(distribution.differences(sample(2 * n), sample(2 * n + 1), level=0.1)) for n in range(60))
    assert rejected <= 10


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        (lambda z: z * 1.05, "the variance"),
        (lambda z: z + (torch.arange(2000).reshape(50, 40) == 77) * 2, "the mean of particular elements"),
        (lambda z: z[:, :25].repeat(1, 2, 1), "the covariances along dimension 0"),
        (lambda z: z[:1].expand_as(z), "the dependence between calls"),
    ],
)
def test_the_distribution_test_names_what_differs(change, feature):
    ours, theirs = (normal(seed, distribution.CALLS, 50, 40) for seed in (1, 2))
    assert feature in [one.feature for one in distribution.differences(ours, change(theirs), level=5e-4)]


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (lambda index: index % 64 >= 62, "offsets 62 to 63 in every 64 indices of dimension 0"),
        (lambda index: index % 2 == 1, "offset 1 in every 2 indices of dimension 0"),
        (lambda index: index % 32 > 0, "offsets 1 to 31 in every 32 indices of dimension 0"),
        (lambda index: index >= 990, "the tail: the last 10 of 1,000"),
        (lambda index: (index * index) % 7 == 1, None),
    ],
)
def test_errors_that_recur_in_every_tile_are_named(is_wrong, words):
    truth = torch.randn(1000, 5, generator=torch.Generator().manual_seed(0))
    got, target = truth + is_wrong(torch.arange(1000))[:, None], Target(truth, truth, Bound(1e-4, 0))
    pattern = with_pattern(worst_error("output", got, target), got, target).pattern
    assert words in pattern if words else "lie only" not in pattern


def test_an_output_of_nearly_all_zeros_is_not_called_a_multiple_of_the_truth():
    target, got = target_for(normal(0, 500)), torch.zeros(500)
    got[0] = 7
    assert with_pattern(worst_error("output", got, target), got, target).pattern.endswith("all of them are zero.")
