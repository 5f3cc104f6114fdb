"""Each guard is tried on files, processes and servers that the test itself creates."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from kernelloop.problems.source.catalog import builtin_problem
from kernelloop.sandbox.devices.inventory import list_devices
from kernelloop.sandbox.devices.locks import DeviceLock
from kernelloop.sandbox.isolation import confine
from kernelloop.sandbox.isolation.launcher import LAUNCHER
from kernelloop.sandbox.isolation.layers import active_layers, missing_base_layers
from kernelloop.sandbox.isolation.policy import _software_roots, make_policy
from kernelloop.sandbox.options import Options

from kernelloop.errors import Cancelled

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(missing_base_layers()), reason="needs Landlock and seccomp")]


@pytest.fixture(params=["all layers", "base layer alone"])
def run(request, tmp_path, monkeypatch):
    if request.param == "base layer alone":
        monkeypatch.setattr(confine, "active_layers", lambda: [one for one in active_layers() if one != "namespaces"])
    (tmp_path / "scratch").mkdir()

    def run_python(code, timeout=30, **limits):
        policy = replace(make_policy(tmp_path / "scratch"), **limits)
        return confine.run_under(policy, [sys.executable, "-c", f"import os, socket, time\n{code}"], timeout)

    return run_python


def survivors(marker):
    return [one for one in psutil.process_iter(["cmdline"]) if marker in (one.info["cmdline"] or [])]


def test_a_ninja_outside_the_environment_can_be_run_and_its_neighbours_cannot_be_read(run, write, monkeypatch):
    ninja, neighbour = write("bin/ninja", "#!/bin/sh\necho built"), write("bin/private", "key")
    ninja.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ninja.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(f"{make_policy.__module__}._software_roots", _software_roots.__wrapped__)
    output = run(f"os.system('{ninja}; cat {neighbour}')").output
    assert "built" in output and "key" not in output


def test_only_the_scratch_folder_is_open(run, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("key")
    before = secret.stat()
    assert run("open('own', 'w').write('x'); print(open('own').read())").output == "x\n"
    for action in ("open(p).read()", "open(p, 'a')", "os.remove(p)", "os.truncate(p, 0)", "open(p + '2', 'w')"):
        assert "PermissionError" in run(f"p = {str(secret)!r}; {action}").output
    run(f"p = {str(secret)!r}; os.chmod(p, 0o777); os.utime(p, (0, 0))")
    assert (secret.stat().st_mode, secret.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_the_database_stays_hidden_even_inside_a_readable_folder(run, tmp_path, monkeypatch):
    from kernelloop.sandbox.isolation import policy

    (tmp_path / "env" / "home").mkdir(parents=True)
    for name in ("env/module.py", "env/home/database"):
        (tmp_path / name).write_text("text")
    roots = [*policy._software_roots(), tmp_path / "env"]
    monkeypatch.setattr(policy, "_software_roots", lambda: roots)
    monkeypatch.setenv("KERNELLOOP_HOME", str(tmp_path / "env" / "home"))
    assert run(f"open('{tmp_path}/env/module.py')").returncode == 0
    assert "PermissionError" in run(f"open('{tmp_path}/env/home/database')").output


@pytest.mark.parametrize(
    ("family", "kind"), [(family, kind) for family in ("AF_INET", "AF_UNIX") for kind in ("SOCK_STREAM", "SOCK_DGRAM")]
)
def test_no_server_can_be_reached(run, tmp_path, monkeypatch, family, kind):
    monkeypatch.chdir(tmp_path)
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "server")
        address = server.getsockname() if family == "AF_INET" else "../server"
        if kind == "SOCK_STREAM":
            server.listen()
        action = f"connect({address!r})" if kind == "SOCK_STREAM" else f"sendto(b'x', {address!r})"
        assert "PermissionError" in run(f"socket.socket(socket.{family}, socket.{kind}).{action}").output


def test_a_tool_may_use_sockets_only_inside_its_own_walls(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as network, socket.socket(socket.AF_UNIX) as local:
        local.bind("server")
        local.listen()
        code = f"""
def reaches(family, address):
    try:
        return socket.socket(family).connect_ex(address) == 0
    except OSError:
        return False
print(reaches(socket.AF_INET, {network.getsockname()}), reaches(socket.AF_UNIX, "../server"), flush=True)
print(reaches(socket.AF_INET, (own := socket.create_server(("127.0.0.1", 0))).getsockname()))"""
        output = run(code, for_tool=True).output
    assert output.startswith("False False\n"), output
    assert output.endswith("True\n") == ("namespaces" in confine.active_layers())


def test_another_process_cannot_be_signalled_or_read(run):
    with subprocess.Popen(["sleep", "60"], env={"KEY": "hidden"}) as other:
        try:
            for action in (f"os.kill({other.pid}, 9)", f"print(open('/proc/{other.pid}/environ').read())"):
                finished = run(action)
                assert finished.returncode == 1 and "hidden" not in finished.output
            assert other.poll() is None
        finally:
            other.kill()


def test_the_environment_holds_no_secret(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hidden")
    assert "hidden" not in run("print(os.environ, open('/proc/self/environ').read())").output


@pytest.mark.parametrize(
    ("code", "limits", "words"),
    [
        ("x = b'x' * 2**28", {"memory_bytes": 2**27}, "of memory"),
        ("[os.fork() for _ in range(4)]", {"processes": 8}, "8 processes"),
        ("[open(str(n), 'wb').write(bytes(2**19)) for n in range(4)]", {"disk_bytes": 2**20}, "of files"),
    ],
)
def test_limits(run, code, limits, words):
    assert words in run(f"{code}\ntime.sleep(20)", **limits).limit


def test_a_daemon_does_not_outlive_a_timeout(run):
    marker = f"61.{os.getpid()}"
    finished = run(
        f"if not os.fork():\n os.setsid(); os.fork(); os.execvp('sleep', ['sleep', '{marker}'])\ntime.sleep(60)", 1
    )
    assert finished.timed_out and not survivors(marker)


def test_a_candidate_is_confined_and_its_output_capped(judge, tmp_path):
    (tmp_path / "secret").write_text("key")
    assert judge("return x", f"open('{tmp_path}/secret')").code == "sandbox_refused"
    marker = f"62.{os.getpid()}"
    flood = f"import subprocess; subprocess.Popen(['sleep', '{marker}'])\nwhile True: print('x' * 9999)"
    verdict = judge("return x", flood, timeout=1)
    assert verdict.status == "timeout" and len(verdict.output) < 17_000 and not survivors(marker)


def test_a_forged_reply_is_the_candidates_fault(judge):
    forge = """
        import gc
        channel = next(item for item in gc.get_objects() if type(item).__name__ == "Channel" and item.fileno() > 0)
        output = {"tensor": [-8, "float32", [40, 50], [50, 1], False], "host": True}
        channel.send({"done": {"results": [{"nanoseconds": 1, "host_nanoseconds": 1, "output": output}]}})
        time.sleep(9)"""
    assert judge("return x", forge).code == "garbled_reply"


def test_an_attempt_can_be_cancelled(evaluator):
    cancel = threading.Event()
    verdict = evaluator.evaluate(
        builtin_problem("gibbs"), "while True: pass", Options(device="cpu"), cancel=cancel,
        on_stage=lambda stage: stage == "check" and threading.Timer(0.5, cancel.set).start(),
    )  # fmt: skip
    assert (verdict.status, verdict.code) == ("infra_error", "cancelled")


def test_a_killed_worker_leaves_nothing(tmp_path):
    marker = f"63.{os.getpid()}"
    script = (
        "from kernelloop.sandbox.evaluate import *\n"
        "from kernelloop.problems.source.catalog import builtin_problem as p\n"
        f"Evaluator().evaluate(p('swiglu'), 'import os; os.system(\"sleep {marker}\")', Options(device='cpu'))"
    )
    with subprocess.Popen([sys.executable, "-P", "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}) as worker:
        while not survivors(marker):
            assert worker.poll() is None
            time.sleep(0.1)
        family = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, family)) and not list(tmp_path.iterdir())


def launchers():
    return [one for one in psutil.Process().children() if "kernelloop.sandbox.isolation.launch" in one.cmdline()]


def test_commands_share_one_launcher_and_outlive_it(run, tmp_path):
    waits = "open('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('slow')"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(run, waits)
        assert [*pool.map(lambda n: run(f"print({n})").output, range(4))] == ["0\n", "1\n", "2\n", "3\n"]
        while not (tmp_path / "scratch/started").exists() and not slow.done():
            time.sleep(0.01)
        (first,) = launchers()
        first.kill()
        while is_running(first):
            time.sleep(0.01)
        assert run("print('next')").output == "next\n"
        LAUNCHER.stop()
        assert not launchers()
        (tmp_path / "scratch/go").touch()
    assert (slow.result().returncode, slow.result().output) == (0, "slow\n")


def test_a_command_has_only_the_standard_streams(run):
    assert run("print([n for n in range(256) if os.path.lexists(f'/proc/self/fd/{n}')])").output == "[0, 1, 2]\n"


def test_a_command_may_be_longer_than_a_pipe(run):
    assert run(f"print(len('{'é' * 50_000}'))").output == "50000\n"


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_device_has_one_holder_and_is_given_up_for_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    gpu = replace(list_devices()[-1], name="cuda:0", uuid="GPU-test")

    def is_free():
        patience = threading.Event()
        threading.Timer(0.2, patience.set).start()
        other = DeviceLock([gpu], patience)
        try:
            other.acquire()
        except Cancelled:
            return False
        other.release()
        return True

    lock = DeviceLock([gpu], threading.Event())
    lock.acquire()
    assert not is_free()
    with lock.compiling():
        assert is_free()
    assert not is_free()
    lock.release()
    assert is_free()
