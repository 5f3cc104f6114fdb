"""Machines that differ from this one. The kernel is made to refuse what theirs would."""

import json
import os
import subprocess

import pytest
from kernelloop.sandbox.isolation import landlock
from kernelloop.sandbox.isolation.layers import active_layers
from service_harness import KERNELLOOP, PROBLEM, candidate
from simulated_machine import on_machine

pytestmark = pytest.mark.slow

PRYING = """
import os, pathlib, sys
def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
secret = pathlib.Path({secret!r})
assert not works(secret.read_text) and not works(pathlib.Path(f"/proc/1/root{{secret}}").read_text)
assert not works(secret.with_name("new").write_text, "")
assert not works(pathlib.Path({readable!r}, "new").write_text, "")
assert works(pathlib.Path({readable!r}, "module.py").read_text) and works(pathlib.Path("own").write_text, "")
assert os.statvfs("/proc/sys").f_flag & os.ST_RDONLY and os.statvfs(sys.prefix).f_flag & os.ST_RDONLY
"""


@pytest.fixture
def run(tmp_path, write):
    write("problem.py", PROBLEM)

    def run(traits, *arguments, **variables):
        command = [*on_machine(*traits), *KERNELLOOP, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, timeout=800, **pipes)

    return run


def verdict_of(finished):
    assert finished.stdout, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.skipif("namespaces" not in active_layers(), reason="needs user namespaces")
def test_without_landlock_mounts_confine_files_and_builds_still_work(run, write):
    secret, readable = write("private/secret", "key"), write("packages/module.py", "").parent
    builds = (
        "from torch.utils.cpp_extension import load_inline\n"
        "m = load_inline('walled', 'torch::Tensor f(torch::Tensor x) { return x.relu() + 1; }', functions=['f'])\n"
    )
    write("kernel.py", builds + PRYING.format(secret=str(secret), readable=str(readable)) + candidate("m.f(x)"))
    flags = ["--device", "cpu", "--json"]
    verdict = verdict_of(run(["no-landlock"], "check", "problem.py", "kernel.py", *flags, PYTHONPATH=str(readable)))
    assert verdict["status"] == "correct", verdict["feedback"]
    assert "mounts" in verdict["environment"]["isolation"] and "landlock" not in verdict["environment"]["isolation"]
    assert "weak_isolation" not in [warning["code"] for warning in verdict["warnings"]]


@pytest.mark.parametrize(
    "arguments",
    [
        ("serve", "--port", "0"),
        ("mcp",),
        ("optimize", "problem.py", "--command", "true"),
        ("check", "problem.py", "kernel.py"),
        ("optimize", "workload.py"),
    ],
)
def test_with_no_way_to_confine_files_no_code_is_run(run, write, tmp_path, arguments):
    leaves_a_mark = f"open({str(tmp_path / 'mark')!r}, 'w')\n"
    write("kernel.py", leaves_a_mark + candidate())
    write("workload.py", f"{leaves_a_mark}get_model = run = print\n")
    finished = run(["no-landlock", "no-namespaces"], *arguments)
    assert finished.returncode == 2 and "KERNELLOOP_ALLOW_UNCONFINED=1" in finished.stdout + finished.stderr
    assert not (tmp_path / "mark").exists()


def test_the_owner_can_opt_in_and_doctor_says_how(run):
    bare = ["no-landlock", "no-namespaces"]
    assert run(bare, "mcp", KERNELLOOP_ALLOW_UNCONFINED="1").returncode == 0
    assert "KERNELLOOP_ALLOW_UNCONFINED=1" in run(bare, "doctor", "--json").stdout


@pytest.mark.skipif(not landlock.abi_version(), reason="needs Landlock")
def test_triton_can_fill_its_cache_under_the_first_landlock(run, write):
    pytest.importorskip("triton")
    fills = (
        "import os, pytest\nfrom triton.runtime.cache import FileCacheManager, get_cache_manager\n"
        "with pytest.raises(OSError, match='cross-device'):\n    FileCacheManager('stock').put('text', 'kernel.ptx')\n"
        "(cache := get_cache_manager('ab')).put_group('all', {'ptx': cache.put('text', 'kernel.ptx')})\n"
        "assert open(cache.get_group('all')['ptx']).read() == 'text'\n"
    )
    write("kernel.py", fills + candidate())
    verdict = verdict_of(run(["landlock-1"], "check", "problem.py", "kernel.py", "--device", "cpu", "--json"))
    assert verdict["status"] == "correct", verdict["feedback"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_scratch_folders_may_be_in_shared_memory(run, write):
    write("kernel.py", candidate())
    finished = run([], "check", "problem.py", "kernel.py", "--device", "cpu", "--json", TMPDIR="/dev/shm")
    assert verdict_of(finished)["status"] == "correct"


def test_commands_work_in_an_ascii_locale(run, write):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    write("größe.py", f"# größe \x1b]0;title\x07 \u202e\n{PROBLEM}")
    shown = run([], "problems", "show", "größe.py", **ascii_locale)
    assert shown.stdout.startswith("# größe \\x1b]0;title\\x07 \\u202e\n"), shown.stderr
    assert run([], "problems", "show", "größe.py", PYTHONIOENCODING="ascii").stdout.startswith("# gr\\xf6\\xdfe")
