import fcntl
import functools
import gc
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest
from hypothesis import settings
from in_process import run_in
from kernelloop.problems.source.catalog import resolve_problem
from scripted_endpoint import KEY, Endpoint

SAMPLES = Path(__file__).with_name("samples")
SHARED = Path(os.environ.get("KERNELLOOP_TEST_SHARED", Path(__file__).parents[2] / "shared"))

SLOW_FIXTURES = {"evaluator", "builder", "cli", "command", "server", "start_server", "paused", "postgresql", "browser"}
"""Each needs a judge, a compiler or a server."""

SECOND_LANE = ("ops", "optimizer", "problems", "runtime", "sandbox/compile", "sandbox/include", "released")
SECOND_LANE += ("service/api", "service/dashboard", "service/library", "service/mcp", "service/store")
SECOND_LANE += ("agent/knowledge",)
"""The folders whose tests do not mind a busy machine. Those `ON_AN_IDLE_MACHINE` wait for their end."""
ON_AN_IDLE_MACHINE = ("test_compiled_baseline", "test_access", "test_cases", "test_noise", "test_timing")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each lane has one core, and threads that share it mostly wait for each other. The judge's tests undo this.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays, so no garbage collection need look through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` has two lanes. The service's tests mostly wait, so they come first, and the judge's timing last."""

    def folder(item):
        return item.path.parent.relative_to(Path(__file__).parent).as_posix()

    def turn(item):
        return item.path.stem in ON_AN_IDLE_MACHINE, {"service": 0, "sandbox": 2}.get(folder(item).partition("/")[0], 1)

    items.sort(key=turn)
    for item in items:
        is_beside = folder(item).startswith(SECOND_LANE)
        item.add_marker(pytest.mark.xdist_group("beside" if is_beside else "judges"))
        needs_compiler = item.get_closest_marker("nvcc") or folder(item) == "sandbox/include"
        judges = "gateway" in item.fixturenames and not folder(item).startswith("service")
        if SLOW_FIXTURES & set(item.fixturenames) or "postgresql" in item.name or needs_compiler or judges:
            item.add_marker(pytest.mark.slow)


@functools.cache
def has_gpu():
    from kernelloop.sandbox.devices.inventory import list_devices

    return any(device.kind == "cuda" for device in list_devices())


def can_compile_cuda():
    return bool(shutil.which("nvcc")) and not importlib.metadata.version("torch").endswith("+cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("nvcc") and not can_compile_cuda():
        pytest.skip("needs nvcc and a CUDA build of torch")
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("../shared is absent")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test sees the user's database or server. Precompiled headers are kept between runs."""
    cache = os.environ.get("KERNELLOOP_CACHE") or f"{tempfile.gettempdir()}/kernelloop-test-cache-{os.getuid()}"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("KERNELLOOP_URL", "KERNELLOOP_TOKEN", "KERNELLOOP_DATABASE_URL"):
            patch.delenv(name, raising=False)
        patch.setenv("KERNELLOOP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("KERNELLOOP_CACHE", cache)
        if not has_gpu():  # Otherwise one lane would wait for minutes while the other has the CPU's lock.
            patch.setenv("KERNELLOOP_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session")
def fork_parent(private_folders, tmp_path_factory):
    from kernelloop.sandbox.host.fork_server import ForkServer

    with ForkServer.held("cpu", tmp_path_factory.mktemp("fork_parent"), ()):
        yield


@pytest.fixture(autouse=True)
def torch_is_imported_once(request):
    """While it is held, the judges and studies of every test fork from one parent."""
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("fork_parent")


@pytest.fixture(scope="session")
def lanes(tmp_path_factory):
    """A file that both lanes see. A lock on it ends with its lane."""
    with (tmp_path_factory.getbasetemp().parent / "lanes").open("a+") as file:
        yield file


@pytest.fixture(autouse=True)
def the_second_lane_ends_first(request):
    if getattr(request.config.option, "loadgroup", False):
        if request.node.get_closest_marker("xdist_group").args == ("beside",):
            fcntl.lockf(request.getfixturevalue("lanes"), fcntl.LOCK_SH)
        elif request.path.stem in ON_AN_IDLE_MACHINE:
            fcntl.lockf(request.getfixturevalue("lanes"), fcntl.LOCK_EX)


@pytest.fixture(scope="session")
def shared():
    return SHARED


@pytest.fixture(scope="session")
def evaluator(private_folders):
    """One warm evaluator for the whole run, with torch's default number of threads."""
    from kernelloop.sandbox.evaluate import Evaluator

    with Evaluator(warm=True) as evaluator:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("OMP_NUM_THREADS", raising=False)
            evaluator.start("cpu")
        yield evaluator


@pytest.fixture(scope="session")
def gateway(private_folders):
    """One that really judges. The service's tests have their own."""
    from kernelloop.service.library.local import LocalGateway
    from kernelloop.service.worker.machine import MachinePool

    with LocalGateway(MachinePool(warm=True)) as gateway:
        yield gateway


@pytest.fixture
def serve_api(monkeypatch, tmp_path):
    servers = []
    # These speak plain HTTP, and each client would load all of the machine's certificates.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))

    def serve(api):
        monkeypatch.setenv("ANTHROPIC_API_KEY" if api == "anthropic" else "OPENAI_API_KEY", KEY)
        monkeypatch.setattr("kernelloop.agent.models.endpoint.FIRST_PAUSE", 0.001)
        servers.append(Endpoint(api))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1]

    yield serve
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def attention_as_cudnns(monkeypatch):
    """In half precision, a mask hides a key by a finite number, as under cuDNN in torch 2.11. Returns torch's own."""
    import torch

    def attention(query, key, value, mask=None, *rest, **how):
        if query.element_size() == 2 and mask is not None:
            return own(query.float(), key.float(), value.float(), ~mask * -65504.0, *rest, **how).to(query.dtype)
        return own(query, key, value, mask, *rest, **how)

    own = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attention)
    monkeypatch.setattr("kernelloop.problems.compare.wide_attention._ATTENTION", attention)
    return own


@pytest.fixture(scope="session")
def samples():
    return SAMPLES


@pytest.fixture(scope="session")
def wasteful():
    return resolve_problem(str(SAMPLES / "wasteful.py"))


@pytest.fixture(scope="session")
def direct():
    """A candidate for `wasteful` that is hundreds of times faster, so that no noise hides its gain."""
    return (SAMPLES / "direct.py").read_text()


@pytest.fixture
def cli(tmp_path):
    """Runs `kernelloop` in the test's folder and process."""
    return functools.partial(run_in, tmp_path)


@pytest.fixture
def command(tmp_path):
    """Starts `kernelloop` in the test's folder, in a process of its own."""
    started = []

    def start(*arguments):
        argv = [sys.executable, "-m", "kernelloop.cli.main", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(argv, cwd=tmp_path, env=os.environ, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def write(tmp_path):
    """Writes a file under the test's folder, and returns its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write
