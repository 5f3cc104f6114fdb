"""What users stored with a release still opens, whole."""

import json
import subprocess
import sys

import pytest
from in_process import run_in
from kernelloop.sandbox.verdict import CHECKER_VERSION
from surface import CANDIDATE, PROBLEM, TESTS

pytestmark = pytest.mark.slow
SAMPLES = TESTS / "samples"


def holds_all_of(now, before):
    if isinstance(before, dict):
        return all(key in now and holds_all_of(now[key], value) for key, value in before.items())
    if isinstance(before, list):
        return len(now) == len(before) and all(map(holds_all_of, now, before))
    return now == before


def kernelloop_in(folder, *arguments):
    return run_in(folder, *arguments, env={"KERNELLOOP_HOME": str(folder / "home")})


def succeeded(folder, *arguments):
    done = kernelloop_in(folder, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def passes_its_own_test(export):
    script = "import runpy, sys; sys.modules['kernelloop'] = None; runpy.run_path(sys.argv.pop(), None, '__main__')"
    return subprocess.run([sys.executable, "-c", script, export / "test_kernel.py"], cwd=export.parent).returncode == 0


def test_every_attempt_of_the_database_reads_as_it_did(stored):
    before = [json.loads(line) for line in (stored / "attempts.jsonl").read_text().splitlines()]
    now = [json.loads(line) for line in succeeded(stored, "attempts", "dump").splitlines()]
    for attempt in before:
        if attempt["verdict"]["options"]["backward"]:  # Release 84ba718 filed these as forward kernels.
            del attempt["variant"], attempt["options"]["backward"]
    assert len(before) > 4 and holds_all_of(now, before)
    assert "mine" in succeeded(stored, "problems", "list")


def test_a_stored_run_goes_on_and_a_stored_winner_is_exported(stored):
    flags = ["--resume", "--attempts", "1", "--device", "cpu", "--json"]
    resumed = json.loads(succeeded(stored, "optimize", PROBLEM, *flags))
    assert resumed["best"]["id"] in (stored / "attempts.jsonl").read_text()
    succeeded(stored, "export", PROBLEM, "again")
    assert (stored / "again/kernel.py").read_text() == CANDIDATE.read_text() and passes_its_own_test(stored / "again")


def test_a_captured_folder_is_judged_and_its_export_still_works_and_is_replaced(stored):
    assert passes_its_own_test(stored / "fast")
    candidate = (SAMPLES / "mixer_candidate.py").read_text()
    (stored / "wrong.py").write_text(candidate.replace("self.gain * scale", "self.gain"))
    assert kernelloop_in(stored, "check", "mixer", "wrong.py", "--device", "cpu").returncode == 1
    succeeded(stored, "check", "mixer", SAMPLES / "mixer_candidate.py", "--device", "cpu")
    succeeded(stored, "export", "mixer", "fast", "--test-data")
    assert passes_its_own_test(stored / "fast") and passes_its_own_test(stored / "fast-previous")


def test_a_users_copy_of_the_prompts_still_renders(stored):
    (stored / "replies").mkdir()
    right = CANDIDATE.read_text()
    for number, code in enumerate([right.replace("return", "return 1 +"), right, f"{right}\nunused = 1\n"]):
        (stored / f"replies/{number}").write_text(f"```python\n{code}```\n")
    command = 'cat >> asked; next=$(ls replies/* | head -1); cat "$next"; rm "$next"'
    flags = ["--attempts", "3", "--parallel", "1", "--eager-only", "--device", "cpu"]
    succeeded(stored, "optimize", PROBLEM, "--command", command, "--prompts", "prompts", *flags)
    asked = (stored / "asked").read_text()
    assert all(words in asked for words in ("Write a new candidate", "send the repaired file", "Make it faster"))


def test_a_stored_backward_kernel_leaves_the_forward_leaderboard(stored):
    attempts = [json.loads(line) for line in succeeded(stored, "attempts", "dump").splitlines()]
    filed = {(each["verdict"]["options"]["backward"], each["variant"]) for each in attempts}
    assert filed == {(False, ""), (True, '{"backward": true}')}


def test_an_older_checkers_verdict_is_made_again_for_an_export_and_only_once(stored):
    assert "older checker" in kernelloop_in(stored, "export", PROBLEM, "again").stderr
    evidence = json.loads((stored / "again/evidence.json").read_text())
    assert evidence["verdict"]["checker_version"] == CHECKER_VERSION and evidence["verdict"]["coverage"]
    old = json.loads(succeeded(stored, "attempts", "dump").splitlines()[0])["parent"]
    assert json.loads(succeeded(stored, "export", old, "again", "--json"))["attempt"] == old
    assert json.loads((stored / "again/evidence.json").read_text())["attempt"] == evidence["attempt"]


USE_PACED = """
import sys, torch, mine
sys.modules["kernelloop"] = None
fast = __import__(sys.argv[1])
model = fast.accelerate(mine.get_model())
with torch.no_grad():
    for rows in (3, 5, 9):
        torch.testing.assert_close(model(x := torch.randn(rows, 8)), torch.tanh(2 * x))
assert fast.usage(model).kernel_calls == 2, fast.usage(model)
"""


@pytest.mark.parametrize("release", ["6fd48d1"])
def test_a_studys_package_still_works_and_the_study_is_exported_even_after_pruning(stored):
    study = json.loads((stored / "study.json").read_text())["run"]
    succeeded(stored, "check", "targets/Slow", stored / "fast_paced/kernels/Slow/kernel.py", "--device", "cpu")
    succeeded(stored, "attempts", "prune", "--older-than", "0d", "--yes")
    succeeded(stored, "export", study, "again")
    for package in ("fast_paced", "again"):
        subprocess.run([sys.executable, "-c", USE_PACED, package], cwd=stored, check=True)
