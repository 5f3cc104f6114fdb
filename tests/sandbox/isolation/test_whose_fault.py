"""Faults of the machine, brought about for real, beside the same faults as a candidate's own doing."""

import contextlib
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.devices.locks import DeviceLock
from kernelloop.sandbox.isolation import confine
from kernelloop.sandbox.isolation.layers import active_layers
from kernelloop.sandbox.isolation.policy import make_policy
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from service_harness import PROBLEM, TOKEN, Served, candidate, eventually, fill, sandboxed
from simulated_machine import on_machine

from kernelloop.errors import Cancelled

WAITS = "open('waiting', 'w').close(); time.sleep(60)"
needs_namespaces = pytest.mark.skipif("namespaces" not in active_layers(), reason="needs user namespaces")


def waiting_process(root):
    """The one that has come to `WAITS`."""

    def find():
        with contextlib.suppress(psutil.Error):
            return next((each for each in sandboxed(root) if Path(f"/proc/{each.pid}/cwd/waiting").exists()), None)

    return eventually(find)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("victim", ["runner", "supervisor", "judge"])
def test_a_signal_from_outside_is_the_machines_fault(judge, victim, number):
    with ThreadPoolExecutor(1) as pool:
        judged = pool.submit(judge, *((WAITS, "return x") if victim == "judge" else ("return x", WAITS)))
        process = waiting_process(os.getpid())
        (process.parent() if victim == "supervisor" else process).send_signal(number)
    assert (judged.result().status, judged.result().code) == ("infra_error", "killed"), judged.result().feedback


@pytest.mark.parametrize(
    "body",
    [
        "os.kill(os.getpid(), 15); time.sleep(5)",
        "os.kill(os.getpid(), 9)",
        "import signal; signal.raise_signal(15)",
        "import ctypes; ctypes.CDLL(None).kill(os.getpid(), 9)",
        "os.abort()",
    ],
)
def test_a_candidates_own_signal_is_its_own_fault(judge, body):
    verdict = judge("return x", body)
    assert (verdict.status, verdict.code) == ("runtime_error", "crash"), verdict.feedback


def test_a_candidate_cannot_talk_itself_out_of_a_failure(judge):
    assert judge("return x", "raise OSError(28, 'No space left on device')").status == "runtime_error"


@needs_namespaces
@pytest.mark.slow
def test_a_full_disk_is_the_fault_of_whoever_filled_it(tmp_path):
    disk, options = tmp_path / "disk", Options(device="cpu", stop_after="check")
    writes = "x.clamp(min=0) + 1 + 0 * open('notes', 'wb', 0).write(bytes(2**16))"
    server = Served(tmp_path / "home", env={"TMPDIR": str(disk)}, launcher=on_machine(f"small:64:{disk}"))
    with contextlib.closing(server), Client(server.url, TOKEN) as client:
        client.add_problem(problem_from_source("relu", PROBLEM))
        filler = candidate("[open(f'f{n}', 'wb').write(bytes(2**20)) for n in range(999)]")
        assert client.judge("relu", filler, options).status == "runtime_error"

        pauses = "import os\nopen('waiting', 'w').close()\nwhile os.path.exists('waiting'): pass\n"
        attempt = client.submit("relu", pauses + candidate(writes), options)
        waiting = Path(f"/proc/{waiting_process(server.process.pid).pid}/cwd/waiting")
        ballast = fill(f"/proc/{server.process.pid}/root{disk}")
        waiting.unlink()
        eventually(lambda: "code=disk_full" in server.output)
        ballast.unlink()
        Path(f"/proc/{waiting_process(server.process.pid).pid}/cwd/waiting").unlink()
        assert client.wait(attempt.id).status == "correct"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "is_over"),
    [
        ("x = b'x' * 2**26; [os.fork() for _ in range(3)]", False),
        ("f = open('big', 'w+b'); f.truncate(2**28); m = mmap.mmap(f.fileno(), 0); sum(m[::4096])", False),
        ("[os.fork() for _ in range(3)]; x = b'x' * 2**26", True),
        ("m = mmap.mmap(-1, 2**28); m[::4096] = bytes(2**16)", True),
    ],
    ids=["shared by forks", "a mapped file", "one for each fork", "its own shared memory"],
)
def test_the_memory_limit_counts_a_page_once_and_files_not_at_all(tmp_path, code, is_over):
    policy = replace(make_policy(tmp_path), memory_bytes=2**27)
    finished = confine.run_under(policy, [sys.executable, "-c", f"import mmap, os, time; {code}; time.sleep(2)"], 30)
    assert bool(finished.limit) == is_over and (is_over or finished.returncode == 0), finished


def test_a_device_stays_locked_when_the_lock_folder_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path / "locks"))
    gpu, patience = Device("cuda:0", "cuda", "Some GPU"), threading.Event()
    (holder := DeviceLock([gpu], threading.Event())).acquire()
    shutil.rmtree(tmp_path / "locks")
    threading.Timer(0.3, patience.set).start()
    with pytest.raises(Cancelled):
        DeviceLock([gpu], patience).acquire()
    holder.release()
    assert DeviceLock([gpu], threading.Event()).acquire() == gpu


def test_a_cleaner_of_scratch_folders_costs_no_verdict(judge, evaluator):
    assert judge("return x + 3", "return 3 + x").status == "correct"
    shutil.rmtree(evaluator._root)
    assert judge("return x + 3", "return 3 + x").status == "correct"
