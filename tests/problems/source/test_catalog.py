import shutil
from pathlib import Path

import pytest
from kernelloop.problems.formats.table import format_of
from kernelloop.problems.source.catalog import (
    builtin_names,
    builtin_problem,
    problem_from_files,
    problem_from_source,
    read_candidate,
    resolve_problem,
    starters,
)
from kernelloop.problems.text import parse_python

from kernelloop.errors import InvalidCandidate, ProblemError

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x + 1
def get_inputs(): return [torch.rand(4)]
def get_init_inputs(): return []
"""


@pytest.mark.parametrize(
    ("path", "form", "files"),
    [
        ("sakana.py", "sakana", "problem.py"),
        ("robust", "robust_kbench", "config_backward.json config_forward.json func_backward.py func_forward.py"),
        ("gpumode/set/scale_py", "gpumode", "reference.py task.py task.yml utils.py"),
        ("gpumode/set/scale_py/task.yml", "gpumode", "reference.py task.py task.yml utils.py"),
    ],
)
def test_formats_are_recognised_and_survive_an_upload(samples, path, form, files):
    problem = resolve_problem(str(samples / path))
    assert (problem.format, sorted(problem.files)) == (form, files.split())
    assert problem_from_files("again", problem.files).digest == problem.digest


def test_a_problem_takes_along_what_it_uses_and_nothing_else(write):
    write("a b/tools/__init__.py", "from . import sizes")
    write("a b/tools/sizes.py", "TABLE = 'table.json'")
    write("a b/tools/table.json", "[]")
    write("a b/candidate.py", "class ModelNew: ...")
    path = write("a b/7_Add.py", "import tools\n" + PROBLEM)
    expected = ["problem.py", "tools/__init__.py", "tools/sizes.py", "tools/table.json"]
    assert sorted(resolve_problem(str(path)).files) == sorted(resolve_problem(str(path.parent)).files) == expected


def test_a_problem_saved_on_windows_is_the_same_problem(tmp_path):
    (tmp_path / "add.py").write_bytes(PROBLEM.replace("\n", "\r\n").encode("utf-16"))
    assert resolve_problem(str(tmp_path / "add.py")).digest == problem_from_source("other", PROBLEM).digest


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class ModelNew: ...", "swapped"),
        ("def custom_kernel(data): ...", "swapped"),
        ("#include <torch/extension.h>\nint x;", "swapped"),
        (PROBLEM.replace("get_inputs", "inputs"), "does not define get_inputs"),
        (PROBLEM + "def broken(:\n", "line 7"),
        ("def generate_input(): ...", "task.yml"),
        ("", "empty"),
        ("#" * 2_000_001, "2 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_problem_is_told_why(source, message):
    with pytest.raises(ProblemError, match=message):
        problem_from_source("bad", source)


def test_a_problem_in_the_candidates_place_is_called_swapped(samples):
    for path in (Path("gibbs"), samples / "robust"):
        with pytest.raises(ProblemError, match="swapped"):
            read_candidate(path)


def test_a_large_file_is_refused_and_never_cut_short(tmp_path):
    (tmp_path / "wide.py").write_text("#" * 1_500_000, encoding="utf-16")
    with pytest.raises(InvalidCandidate, match="2 MB"):
        read_candidate(tmp_path / "wide.py")


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ProblemError, match="Did you mean gibbs"):
        resolve_problem("gibs")


def test_a_task_copied_without_its_shared_file_says_so(samples, tmp_path):
    shutil.copytree(samples / "gpumode/set/scale_py", tmp_path / "task")
    with pytest.raises(ProblemError, match=r"\.\./utils\.py, which is missing"):
        resolve_problem(str(tmp_path / "task"))


def test_an_upload_cannot_name_a_path_outside_itself():
    files = {"capture.json": b'{"files": ["../x"]}', "problem.py": PROBLEM.encode(), "../x": b""}
    with pytest.raises(ProblemError, match="not a relative path"):
        problem_from_files("upload", files)


@pytest.mark.parametrize("name", builtin_names())
def test_builtins_have_a_summary_and_standalone_starters(name):
    problem = builtin_problem(name)
    assert format_of(problem).summary(problem)
    for starter in starters(problem):
        assert parse_python(starter.source) is not None
        assert "__file__" not in starter.source


def test_starters_follow_the_content_and_not_the_name():
    assert starters(problem_from_source("renamed", builtin_problem("gibbs").source))
    assert not starters(problem_from_source("gibbs", PROBLEM))
