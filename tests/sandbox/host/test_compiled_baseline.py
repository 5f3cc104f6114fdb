import shutil
from pathlib import Path

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.compile.cache import Cache
from kernelloop.sandbox.devices.inventory import matching_devices
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.host.compiled_baseline import CompiledBaseline
from kernelloop.sandbox.host.compiler_caches import INDUCTOR_FOLDER, TRITON_FOLDER
from kernelloop.sandbox.options import Options

PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * 2 + 1
def get_inputs(): return [torch.randn(2000)]
def get_init_inputs(): return []
"""


def baseline(cache, source=PROBLEM):
    problem = problem_from_source("sample", source)
    return CompiledBaseline(Cache(cache), problem, Options().problem_settings(), matching_devices("cpu")[0])


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_it_is_timed_on_request_and_a_later_evaluator_does_not_compile_it_again(device, tmp_path, monkeypatch):
    def graphs(scratch):
        return {path: path.stat().st_mtime_ns for path in scratch.glob(f"{INDUCTOR_FOLDER}/fxgraph/*/*/*")}

    starts, restore = [], CompiledBaseline.restore

    def watched(self, scratch):
        restore(self, scratch)
        starts.append((scratch, graphs(scratch)))

    monkeypatch.setattr(CompiledBaseline, "restore", watched)
    options = Options(device=device, baselines=["eager", "compile"], candidate_class="Model")
    compiled = []
    for _ in range(2):
        with Evaluator(tmp_path) as evaluator:
            verdict = evaluator.evaluate(problem_from_source("sample", PROBLEM), PROBLEM, options)
            assert verdict.speedup.keys() == {"eager", "compile"}, verdict.warnings
            scratch, at_start = starts.pop()
            compiled.append(graphs(scratch) != at_start)
    assert compiled == [True, False]


def test_another_problem_gets_none_of_it(tmp_path):
    (tmp_path / "old" / INDUCTOR_FOLDER).mkdir(parents=True)
    (tmp_path / "old" / INDUCTOR_FOLDER / "graph").write_text("code")
    baseline(tmp_path / "cache").save(tmp_path / "old")
    baseline(tmp_path / "cache").restore(tmp_path / "same")
    baseline(tmp_path / "cache", PROBLEM.replace("2", "3")).restore(tmp_path / "other")
    assert (files_in(tmp_path / "same"), files_in(tmp_path / "other")) == (["graph"], [])


def test_triton_finds_its_kernels_in_the_new_folder(tmp_path, monkeypatch):
    def tritons_cache(scratch):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / scratch / TRITON_FOLDER))
        return pytest.importorskip("triton.runtime.cache").FileCacheManager("key")

    old = tritons_cache("old")
    old.put_group("kernel.json", {"kernel.cubin": old.put(b"code", "kernel.cubin")})
    baseline(tmp_path / "cache").save(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    baseline(tmp_path / "cache").restore(tmp_path / "new")
    assert Path(tritons_cache("new").get_group("kernel.json")["kernel.cubin"]).read_bytes() == b"code"


@pytest.mark.parametrize("link", ["", "folder", "file"])
def test_links_do_not_bring_in_the_users_files(tmp_path, link):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/secret").write_text("secret")
    place = tmp_path / "old" / INDUCTOR_FOLDER / link
    place.parent.mkdir(parents=True)
    place.symlink_to(tmp_path / ("private/secret" if link == "file" else "private"))
    baseline(tmp_path / "cache").save(tmp_path / "old")
    baseline(tmp_path / "cache").restore(tmp_path / "new")
    assert files_in(tmp_path / "new") == []
