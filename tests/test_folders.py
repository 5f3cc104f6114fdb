"""The user's files are theirs, and a package is written whole or not at all."""

import os
import subprocess
import sys

import pytest

from kernelloop.errors import ProblemError
from kernelloop.folders import write_folder

OLD = {"__init__.py": b"old", "kernel.py": b"old", "problem/weights.safetensors": b"old", "notes.md": b"old"}
NEW = {"__init__.py": b"new", "kernel.py": b"new", "runtime/drop_in.py": b"new"}


def contents(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and ".kernelloop-" not in str(path.relative_to(folder))
    )
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("is_working_folder", [False, True])
def test_our_old_files_go_and_the_users_stay(tmp_path, monkeypatch, is_working_folder):
    write_folder(OLD, folder := tmp_path / "fast")
    monkeypatch.chdir(folder if is_working_folder else tmp_path)
    mine = {"problem/mine.txt": b"mine", "notes.md": b"edited"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    (folder / "link").symlink_to("nowhere")
    (folder / "empty").mkdir()
    write_folder(NEW, folder)
    assert contents(folder) == NEW | mine and (folder / "link").is_symlink() and (folder / "empty").is_dir()
    assert os.listdir(tmp_path) == ["fast"] and os.getcwd()  # noqa: PTH109, PTH208


@pytest.mark.parametrize("is_earlier_package", [False, True])
def test_a_file_that_the_user_wrote_or_edited_is_never_overwritten(tmp_path, is_earlier_package):
    write_folder(OLD if is_earlier_package else {}, tmp_path)
    (tmp_path / "kernel.py").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ProblemError, match=r"already holds kernel\.py"):
        write_folder(NEW, tmp_path)
    assert contents(tmp_path) == before


def test_a_package_that_has_no_record_is_kept_beside_the_new_one(write, tmp_path):
    earlier = {"evidence.json": b"{}", "drop_in.py": b"", "kernel.py": b"perhaps edited"}
    for name, content in earlier.items():
        write(f"fast/{name}", content.decode())
    with pytest.warns(UserWarning, match="fast-previous"):
        write_folder(NEW, tmp_path / "fast")
    assert (contents(tmp_path / "fast"), contents(tmp_path / "fast-previous")) == (NEW, earlier)


@pytest.mark.parametrize("name", ["../../x", "/x", "a/../../x", ""])
def test_nothing_is_written_outside_the_folder(tmp_path, name):
    with pytest.raises(ProblemError, match="not a path inside"):
        write_folder(NEW | {name: b""}, tmp_path / "a/b/fast")
    assert contents(tmp_path) == {}


KILLED = """
import os, sys
from pathlib import Path
from kernelloop.folders import write_folder

left = int(sys.argv[2])

def kill(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove", "os.link", "os.mkdir") and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)

sys.addaudithook(kill)
write_folder({new}, Path(sys.argv[1]))
"""


@pytest.mark.parametrize("earlier", [{}, OLD], ids=["new", "replaced"])
def test_a_kill_at_any_step_leaves_the_old_package_or_the_new_and_a_retry_succeeds(tmp_path, earlier):
    for step in range(1, 100):
        folder = tmp_path / str(step)
        if earlier:
            write_folder(earlier, folder)
        done = subprocess.run([sys.executable, "-c", KILLED.format(new=NEW), folder, str(step)])
        assert contents(folder) in (earlier, NEW)
        write_folder(NEW, folder)
        if done.returncode == 0:
            break
    assert 8 < step < 99 and contents(folder) == NEW
