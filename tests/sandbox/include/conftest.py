import ctypes
import importlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path

import pytest

HERE = Path(__file__).parent
INCLUDE = HERE.parents[2] / "sandbox" / "include"
KINDS = ["rand", "randn", "exponential", "bernoulli", "rand4", "randn4", "keep", "keep4"]


class Request(ctypes.Structure):
    _fields_ = (("kind", c_int64), ("first", c_int64), ("count", c_int64), ("call", c_int64), ("p", c_double))


def shared_library(path, *command):
    built = subprocess.run([*command, "-shared", f"-I{INCLUDE}", "-o", path], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return ctypes.CDLL(str(path))


class Filler:
    """probe_fill.cu. A reservation is its C type's name and its bytes."""

    def __init__(self, library):
        self.library = library

    def fill_at(self, address, stream, kind, reservation, count, call=0, p=0.0, first=0):
        name, data = reservation
        request = Request(KINDS.index(kind), first, count, call, p)
        error = self.library[f"fill_{name}"](data, ctypes.byref(request), c_void_p(address), c_void_p(stream))
        assert error == 0


class Header(Filler):
    """<kernelloop/rng.cuh>, with the interface of kernelloop_rng."""

    def __init__(self, library, host):
        super().__init__(library)
        self.host = host

    def _reserve(self, name, *arguments):
        data = ctypes.create_string_buffer(128)
        self.host[f"probe_{name}"](data, *arguments)
        return name, data

    def reserve_draws(self, numel, calls=1, dtype=None):
        import torch

        if dtype == torch.float64:
            return self._reserve("double", c_int64(numel), c_int64(calls))
        like = torch.empty(0, dtype=dtype)
        return self._reserve("draws", c_int64(numel), c_int64(calls), c_void_p(like._cdata))

    def reserve_bernoulli(self, numel, calls=1):
        return self._reserve("bernoulli", c_int64(numel), c_int64(calls))

    def reserve_dropout(self, x, p, calls=1):
        return self._reserve("dropout", c_void_p(x._cdata), c_double(p), c_int64(calls))

    def repeat(self, passes, draws, mask):
        self.host.probe_repeat(c_int64(passes), draws[1], mask[1])
        return draws, mask

    def fill(self, kind, reservation, count, call=0, p=0.0):
        import torch

        dtype = torch.float64 if reservation[0] == "double" else torch.float32
        out = torch.full((count,), float("nan"), dtype=dtype, device="cuda")
        self.fill_at(out.data_ptr(), torch.cuda.current_stream().cuda_stream, kind, reservation, count, call, p)
        return out


class Triton:
    def __init__(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(INCLUDE)
            patch.syspath_prepend(HERE)
            self.probe = importlib.import_module("probe_triton")

    def __getattr__(self, name):
        return getattr(self.probe.rng, name)

    def fill(self, kind, reservation, count, call=0, p=0.0):
        import torch

        out = torch.full((count,), float("nan"), device="cuda")
        self.probe.fill_kernel[(count // 1024 + 1,)](out, count, reservation, call, p, kind)
        return out


@pytest.fixture(scope="session")
def header_on_cpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "fill.so"
    return Filler(shared_library(path, "g++", "-O1", "-Wall", "-Werror", "-fPIC", "-xc++", HERE / "probe_fill.cu"))


@pytest.fixture(scope="session")
def headers(tmp_path_factory):
    """The header built for this machine's GPU, with and without fast math."""
    import torch
    from torch.utils.cpp_extension import include_paths, library_paths

    folder = tmp_path_factory.mktemp("probe")
    arch = "{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "90"
    nvcc = ["nvcc", f"-arch=sm_{arch}", "-Xcompiler=-fPIC", HERE / "probe_fill.cu"]
    # nvcc hands a .cpp file to g++, with the toolkit's folders.
    gxx = ["nvcc", "-std=c++20", "-Xcompiler=-fPIC", HERE / "probe_reserve.cpp"]
    gxx += [*(f"-I{path}" for path in include_paths()), *(f"-L{path}" for path in library_paths())]
    gxx += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    commands = {"host.so": gxx, "plain.so": nvcc, "fast.so": [*nvcc, "--use_fast_math"]}
    with ThreadPoolExecutor() as pool:
        host, plain, fast = pool.map(lambda name: shared_library(folder / name, *commands[name]), commands)
    return {"header": Header(plain, host), "fast_math": Header(fast, host)}


@pytest.fixture(params=["header", "fast_math", "triton"])
def rng(request):
    """Each way of drawing torch's stream, on the GPU."""
    return Triton() if request.param == "triton" else request.getfixturevalue("headers")[request.param]
