"""What can be checked of the random-stream header without a GPU."""

import ctypes
import os
import runpy
import subprocess
import sys
from ctypes import c_int64, c_uint64
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

HERE = Path(__file__).parent
launches = SimpleNamespace(**runpy.run_path(str(HERE / "torch_launches.py")))

seeds = st.integers(0, 2**64 - 1)
offsets = st.one_of(st.integers(0, 2**60), st.integers(2**32 - 8, 2**32)).map(lambda block: 4 * block)
residents = st.sampled_from([256, 768])


def place(header, name, seed, offset, *numbers):
    data, function = ctypes.create_string_buffer(128), header.library[f"place_{name}"]
    function.restype = c_uint64
    return (name, data), function(data, c_uint64(seed), c_uint64(offset), *map(c_int64, numbers))


def fill(header, kind, reservation, numel, call=0):
    out = np.full(numel, np.nan, np.float32)
    header.fill_at(out.ctypes.data, None, kind, reservation, numel, call)
    return out


def test_the_model_gives_philoxs_published_answer():
    block = launches.philox(0x299F31D0_A4093822, [0x03707344_13198A2E], 0x85A308D3_243F6A88)
    assert block.tolist() == [[0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]]


@given(seeds, offsets, st.integers(1, 20_000), residents, st.sampled_from([2**29, 2048, 2049]))
def test_each_element_finds_the_bits_that_torch_gives_it(header_on_cpu, seed, offset, numel, resident, limit):
    for size in (numel, 2 * limit % 2**29 + 1, 4 * limit % 2**29 + 3):
        _, second = launches.distribution(seed, offset, size, resident, limit)
        expected, _ = launches.distribution(seed, second, size, resident, limit)
        draws, length = place(header_on_cpu, "draws", seed, offset, size, resident, limit)
        assert length == second - offset
        for kind in ("rand", "rand4"):
            np.testing.assert_array_equal(fill(header_on_cpu, kind, draws, size, call=1), expected)


@given(seeds, offsets, st.integers(1, 3000), residents, st.integers(0, 3))
def test_dropout_follows_the_width_of_torchs_kernel(header_on_cpu, seed, offset, chunks, resident, log2):
    numel = chunks << log2
    uniform, end = launches.dropout(seed, offset, numel, resident, 1 << log2)
    mask, length = place(header_on_cpu, "dropout", seed, offset, numel, resident, log2)
    assert length == end - offset
    for kind in ("keep", "keep4"):
        np.testing.assert_array_equal(fill(header_on_cpu, kind, mask, numel), uniform < 0.5)


@pytest.mark.parametrize(("kind", "law"), [("randn", "norm"), ("randn4", "norm"), ("exponential", "expon")])
def test_values_follow_their_law(header_on_cpu, kind, law):
    draws, _ = place(header_on_cpu, "draws", 1, 0, 200_000, 1024, 2**29)
    assert stats.kstest(fill(header_on_cpu, kind, draws, 200_000), law).pvalue > 0.01


@pytest.mark.nvcc
def test_the_header_builds_and_links_against_torch(headers):
    assert all(header.host.probe_dropout and header.library.fill_dropout for header in headers.values())


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_triton_without_a_gpu(mode):
    pytest.importorskip("triton")
    paths = [str(HERE.parents[2] / "sandbox" / "include"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Triton chooses between its interpreter and its compiler when it is imported.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": str(int(mode == "interpret"))}
    run = subprocess.run([sys.executable, HERE / "triton_offline.py", mode], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
