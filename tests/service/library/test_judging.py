"""`kernelloop.check` and `kernelloop check` agree."""

import json

import pytest

import kernelloop

SUBMISSION = "#!POPCORN leaderboard scale\nfrom reference import ref_kernel as custom_kernel\n"


def test_a_server_that_stays_busy_is_no_fault_of_the_problem(serve_api, samples, command):
    busy = serve_api("openai")
    refusal = {"error": {"code": "queue_full", "message": "The queue is full."}}
    busy.script = [busy.answer(429, refusal, {"Retry-After": "9999"})]
    files = [samples / "wasteful.py", samples / "direct.py"]
    assert kernelloop.check(*files, server=busy.url).status == "infra_error"
    process = command("check", *files, "--server", busy.url, "--json")
    assert (json.loads(process.communicate()[0])["status"], process.returncode) == ("infra_error", 3)
    with kernelloop.Client(busy.url) as client, pytest.raises(kernelloop.Refused):
        client.submit("gibbs", "pass")


@pytest.mark.slow
def test_a_candidates_header_chooses_its_task(samples):
    verdict = kernelloop.check(samples / "gpumode", SUBMISSION, device="cpu", stop_after="check")
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize(("flags", "timeout"), [([], 360), (["--timeout", 180], 180)])
def test_the_command_tells_a_timeout_of_180_from_none(samples, cli, write, flags, timeout):
    files = [samples / "gpumode", write("submission.py", SUBMISSION)]
    done = cli("check", *files, "--device", "cpu", "--stop-after", "build", "--json", *flags)
    assert json.loads(done.stdout)["options"]["timeout"] == timeout
