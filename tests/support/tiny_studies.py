"""A study that takes seconds: two modules that wait, and a model that writes them without the wait."""

import io
import subprocess
import sys
import zipfile

from scripted_endpoint import KEY

_WORKLOAD = """import time

import torch


class First{tag}(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.012)
        return x * 2


class Second{tag}(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.008)
        return 2 * x


def get_model():
    return torch.nn.Sequential(First{tag}(), Second{tag}())


def run(model):
    return model(torch.randn(4, 8))
"""
_USE = """
import sys; sys.modules["kernelloop"] = None
import torch, workload, {package} as fast
model, x = fast.accelerate(workload.get_model()), torch.randn(4, 8)
with torch.no_grad():
    for _ in range(3):
        torch.testing.assert_close(model(x), 4 * x)
assert fast.usage(model).kernel_calls, fast.usage(model)
"""
KERNEL = "class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n"
RIGHT_REPLY = f"```python\n{KERNEL}```"
WRONG_REPLY = RIGHT_REPLY.replace("x + x", "x + 1")


def workload_source(tag=""):
    return _WORKLOAD.format(tag=tag)


def study_request(tag=""):
    """For `POST /v1/workloads`. Each of its two targets gets one request to the model, whatever their shares."""
    search = {"model": "openai/scripted", "tools": False, "memory": False, "rounds": 1, "options": {"device": "cpu"}}
    workload = {"name": f"tiny{tag}", "source": workload_source(tag)}
    only = [f"First{tag}", f"Second{tag}"]
    return {"workload": workload, "optimize": True, "eager_only": True, "only": only, "search": search}


def model_env(endpoint):
    return {"OPENAI_BASE_URL": endpoint.url, "OPENAI_API_KEY": KEY, "CUDA_VISIBLE_DEVICES": ""}


def package_fault(server, study, folder, tag=""):
    """Uses the study's package without kernelloop. Returns what went wrong, or an empty text."""
    archive = zipfile.ZipFile(io.BytesIO(server.http.get(f"/v1/workloads/{study}/export").raise_for_status().content))
    archive.extractall(folder)
    (folder / "workload.py").write_text(workload_source(tag))
    script = _USE.format(package=archive.namelist()[0].partition("/")[0])
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    return done.stderr if done.returncode else ""
