"""From a workload that trains to a package that works under Trainer, with peft, and in several processes."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

ADAPTED = """    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"))
    model.optimizer ="""


def test_a_backward_pass_without_the_flag_names_it(cli, samples):
    done = cli("profile", samples / "tiny_training.py", "--device", "cpu")
    assert "pass --backward" in done.stderr and done.returncode == 2


def test_a_limit_on_memory_gets_the_loss_head_and_it_works_in_each_loop(cli, samples, write, tmp_path):
    source = (samples / "tiny_training.py").read_text().replace("    model.optimizer =", ADAPTED)
    write(
        "work.py",
        source.replace("vocab_size=512", "vocab_size=2**15").replace("range(2)", "range(1)").replace("(2, ", "(8, "),
    )
    flags = ["--device", "cpu", "--backward", "--eager-only", "--memory-gib", 0.06, "--out", "fast", "--json"]
    done = cli("optimize", "work.py", *flags)
    result, err = json.loads(done.stdout), done.stderr
    peaks = {plan["name"]: plan["peak_bytes"] for plan in result["plans"]}
    assert result["plan"] == "loss head" and peaks["loss head"] < 0.06 * 2**30 < peaks["eager"], err
    training = result["profile"]["training"]
    assert min(training["forward"], training["backward"], training["optimizer"]) > 0 and "backward" in err
    assert "activations of" in next(iter(training["memory"])) and not result["decisions"]
    script = [sys.executable, samples / "use_fast_training.py", "work.py", tmp_path / "fast", "trainer,uses,ddp"]
    subprocess.run(script, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
