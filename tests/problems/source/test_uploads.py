import io
import stat
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.cli.actions.problems import read_problem
from kernelloop.problems.blobs import FileSet
from kernelloop.problems.bundles import files_in
from kernelloop.problems.source.archives import files_in_zip, without_top_folder
from kernelloop.problems.source.catalog import problem_from_files
from kernelloop.problems.source.uploads import candidate_of_upload, problem_of_upload

from kernelloop.errors import ProblemError

WORKLOAD = {"workload.py": b"from helper import get_model\ndef run(model): ...\n", "helper.py": b"def get_model(): ..."}


def zipped(*members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file.getvalue()


def read(data):
    return dict(without_top_folder(files_in_zip("mine.zip", io.BytesIO(data))))


def patched(data, offset, value):
    """With a field of its first entry in the central directory changed."""
    at = data.index(b"PK\1\2") + offset
    return data[:at] + value + data[at + len(value) :]


def link():
    member = zipfile.ZipInfo("weights.pt")
    member.external_attr = stat.S_IFLNK << 16
    return member


def test_a_zip_reads_alike_from_windows_and_from_macos():
    files = {"work.py": b"1", "données/é.pt": b"2"}
    windows = zipped(
        *((f"My model\\{name}".replace("/", "\\").replace(".py", ".PY"), data) for name, data in files.items())
    )
    clutter = [("m/", b""), ("__MACOSX/m/._work.py", b"x"), ("m/.env", b"KEY=1"), ("m/__pycache__/a.pyc", b"x")]
    macos = zipped(("m/donne\u0301es/e\u0301.pt", b"2"), ("m/work.py", b"1"), *clutter)
    unmarked = patched(macos, 8, b"\0\0").replace(b"PK\3\4\x14\0\0\x08", b"PK\3\4\x14\0\0\0", 1)
    assert read(windows) == read(macos) == read(unmarked) == files


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"plain text", "not a zip file"),
        (lambda: zipped(("a.py", b"x"))[:-9], "cut short"),
        (lambda: zipped(("a.py", b"right"), method=0).replace(b"right", b"wrong"), "damaged"),
        (lambda: zipped((".DS_Store", b"")), "holds 0 files"),
        (lambda: zipped(("../a.py", b"")), "not a path inside"),
        (lambda: zipped(("/a.py", b"")), "not a path inside"),
        (lambda: zipped(("a.py", b"1"), ("a.py", b"2")), "a.py twice"),
        (lambda: zipped((link(), b"elsewhere")), "is a link"),
        (lambda: patched(zipped(("a.py", b"")), 8, b"\1"), "password"),
        (lambda: patched(zipped(("a.py", b"")), 10, b"\x09"), "usual Deflate"),
        (lambda: patched(zipped(("a.pt", b"")), 24, b"\0\0\0\xf0"), "100 times its size"),
    ],
)
def test_a_bad_zip_is_refused_with_its_cause(make, words):
    with pytest.raises(ProblemError, match=words):
        read(make())


@given(st.integers(0, 10_000), st.binary(min_size=1, max_size=4))
def test_damage_to_a_zip_is_refused_or_changes_no_content(place, noise):
    whole = zipped(*WORKLOAD.items())
    place %= len(whole)
    try:
        found = read(whole[:place] + noise + whole[place + len(noise) :])
    except ProblemError as error:
        assert error.code == "bad_zip"
    else:
        assert found.items() <= WORKLOAD.items()


def test_a_workload_is_found_among_its_helpers_and_keeps_files_that_it_does_not_name(tmp_path):
    assert problem_from_files("w", WORKLOAD).files == WORKLOAD
    files = WORKLOAD | {"checkpoint/model.safetensors": b"\0\1"}
    assert problem_of_upload("w", FileSet(files)).files == files
    (tmp_path / "mine.zip").write_bytes(zipped(*((f"folder/{name}", data) for name, data in files.items())))
    imported = read_problem(tmp_path / "mine.zip", None)
    assert (imported.name, imported.entry, dict(imported.files)) == ("mine", "workload.py", files)


def test_a_kernels_folder_loses_only_what_is_not_source():
    sources = {"kernel.cu": b"// k\n", "candidate.py": b"class ModelNew: ...\n"}
    files = sources | {"lib.so": b"\x7fELF\0\0\1", "build/old.cu": b"// old"}
    bundle = candidate_of_upload(FileSet({f"mine/{name}": data for name, data in files.items()}))
    assert list(files_in(bundle)) == ["candidate.py", "kernel.cu"]
