"""From a whole model to a package that runs without kernelloop, through each interface."""

import io
import json
import subprocess
import sys
import zipfile

import pytest
from service_harness import TOKEN

import kernelloop
from kernelloop.errors import ProblemError

QUICK = "class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n"
FORGETS_THE_CACHE = """import copy

class ModelNew(Model):
    def forward(self, *args, **kwargs):
        return self.module(*args, **copy.deepcopy(kwargs))
"""


def printed_by(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


# A fused layer leaves the pause out, so no noise hides its gain.
WITH_A_PAUSE = """
import time

class PausingSiLU(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.0005)
        return torch.nn.functional.silu(x)

def get_model():
    model = LlamaForCausalLM(CONFIG)
    for layer in model.model.layers:
        layer.mlp.act_fn = PausingSiLU()
    return model.eval()
"""


def without_kernelloop(folder, script):
    code = f"import sys; sys.modules['kernelloop'] = None\n{script}"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_llama_goes_from_its_profile_to_a_faster_package(cli, samples, tmp_path):
    (tmp_path / "tiny_chat.py").write_text((samples / "tiny_chat.py").read_text() + WITH_A_PAUSE)
    profile = printed_by(cli("profile", "tiny_chat.py", "--device", "cpu", "--json"))
    targets, matches = profile["targets"], {each["operator"]: each["count"] for each in profile["matches"]}
    assert matches == {"decode_attention": 4, "gated_activation": 4, "linear": 29, "rms_norm": 9}
    by_class, shares = {each["class"]: each for each in targets}, [each["share"] for each in targets]
    assert shares == sorted(shares, reverse=True) and shares[-1] > 0 and shares[0] <= 1
    attention, layer = by_class["LlamaAttention"], by_class["LlamaDecoderLayer"]
    assert (attention["instances"], attention["calls"]) == (4, 4 * 14) and attention["share"] < layer["share"]
    assert 0 < by_class["Linear"]["share_inside"]["LlamaDecoderLayer"] < by_class["Linear"]["share"]
    verdict = kernelloop.check(attention["problem"], FORGETS_THE_CACHE, device="cpu")
    assert verdict.status == "incorrect" and "layers[" in verdict.feedback

    flags = ["--only", "LlamaDecoderLayer", "--device", "cpu", "--eager-only", "--out", "fast", "--json"]
    result = printed_by(cli("optimize", "tiny_chat.py", *flags))
    assert result["kept"] == ["LlamaDecoderLayer"] and result["best"]["label"] == "library: attention, linear, norm", (
        result
    )
    assert result["end_to_end"]["compile"] is None and result["error"] < result["error_bound"] < 1e-3
    without_kernelloop(tmp_path, (samples / "use_fast_chat.py").read_text())

    # The package holds code and its description, and the runtime once.
    files = [path for path in (tmp_path / "fast").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.suffix for path in files} == {".py", ".cpp", ".json", ".md"}
    assert [path.name for path in files].count("drop_in.py") == 1 and sum(x.stat().st_size for x in files) < 500_000
    assert not any(b"vocab_size=128" in path.read_bytes() for path in files)
    printed_by(cli("export", result["run"], "fast", "--test-data", "--json"))
    script = "import runpy; runpy.run_path('fast/kernels/LlamaDecoderLayer/test_kernel.py', run_name='__main__')"
    assert without_kernelloop(tmp_path, script).endswith("OK\n")


@pytest.mark.slow
def test_a_kernel_that_is_faster_alone_but_not_in_the_model_is_not_kept(samples, tmp_path):
    study = kernelloop.optimize(
        samples / "paced.py",
        tmp_path / "fast",
        device="cpu",
        only=["Slow"],
        start_from=QUICK,
        attempts=1,
        eager_only=True,
    )
    (decision,) = study.progress.decisions
    assert decision.alone.low > 5 and "not clearly faster" in decision.reason and not decision.kept
    assert (study.result, study.progress.end_to_end, (tmp_path / "fast").exists()) == ("no gain", None, False)


SCALES = """
import time, torch

class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn({width}))

    def forward(self, x):
        time.sleep(0.01)
        return {formula}

def get_model():
    return torch.nn.Sequential({name}(), torch.nn.Tanh())

def run(model):
    return model(torch.randn(4, {width}))
"""


def test_a_kernel_is_tried_on_the_next_model_with_its_structure(server, write, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_TOKEN", TOKEN)

    def optimize(name, width, formula, **settings):
        workload = write(f"{name}/work.py", SCALES.format(name=name, width=width, formula=formula))
        settings |= {"device": "cpu", "only": [name], "eager_only": True, "server": server.url, "attempts": 1}
        (decision,) = kernelloop.optimize(workload, tmp_path / f"fast_{name}", **settings).progress.decisions
        return decision

    kernel = "class ModelNew(Model):\n    def forward(self, x):\n        return x.sin() * self.module.gain\n"
    assert optimize("Mine", 8, "x.sin() * self.gain", start_from=kernel).kept
    assert optimize("Theirs", 24, "self.gain.view(1, -1) * torch.sin(x)").kept
    assert "No starter" in optimize("Forgetful", 8, "x.sin() * self.gain", memory=False).reason


def test_a_server_optimizes_a_workload_and_its_page_shows_before_and_after(server, samples, tmp_path):
    source = (samples / "paced.py").read_text().replace("+ 0.05", "+ 0")
    search = {"start_from": QUICK, "attempts": 1, "options": {"baselines": ["eager"]}}
    body = {"workload": {"name": "paced", "source": source}, "optimize": True, "only": ["Slow"], "search": search}
    assert server.http.post("/v1/workloads", json=body | {"allow_read": ["/"]}).status_code == 422
    path = f"/v1/workloads/{server.http.post('/v1/workloads', json=body).json()['id']}"
    progress = server.http.get(path, params={"wait": 190}).json()["progress"]
    assert progress["end_to_end"] and "Slow" in progress["shares_after"], progress
    page = server.http.get(path.removeprefix("/v1")).text
    assert 'aria-label="before"' in page and 'aria-label="after"' in page and ">kept<" in page
    zipfile.ZipFile(io.BytesIO(server.http.get(f"{path}/export").content)).extractall(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    without_kernelloop(tmp_path, (samples / "use_fast_paced.py").read_text())


READS = """
import pathlib, torch

def get_model():
    return torch.nn.Linear(2, 2)

def run(model):
    readable = []
    for path in {paths}:
        try:
            readable.append(pathlib.Path(path).read_text())
        except OSError:
            pass
    raise ValueError(readable)
"""


@pytest.mark.slow
def test_a_workload_reads_its_folder_models_and_what_is_allowed_but_no_token(write, tmp_path, monkeypatch):
    names = ["own/data", "own/hf/hub/model", "own/hf/token", "allowed/data", "other/data"]
    paths = [str(write(name, name)) for name in names]
    monkeypatch.setenv("HF_HOME", str(tmp_path / "own/hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    with pytest.raises(ProblemError) as failure:
        kernelloop.profile(
            write("own/work.py", READS.format(paths=paths)), allow_read=[tmp_path / "allowed"], device="cpu"
        )
    assert "work.py:14" in str(failure.value) and str(["own/data", "own/hf/hub/model", "allowed/data"]) in str(
        failure.value
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def run(", "def work(", "no run"),
        ("return outputs", "return None", "returns no tensor"),
        ("return torch.nn.Sequential(Slow(), torch.nn.Tanh())", "return print", "must return an nn.Module"),
        ("Slow", "Other", "no target Slow. It has"),
    ],
)
def test_a_faulty_workload_is_refused_in_words(samples, write, tmp_path, old, new, words):
    workload = write("faulty.py", (samples / "paced.py").read_text().replace(old, new))
    with pytest.raises(ProblemError, match=words):
        kernelloop.optimize(workload, tmp_path / "fast", device="cpu", only=["Slow"])
