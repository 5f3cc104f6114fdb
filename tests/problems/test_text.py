import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.formats.gpumode.manifest import parse_manifest
from kernelloop.problems.plain_yaml import load_yaml
from kernelloop.problems.source.catalog import problem_from_source, starting_point
from kernelloop.problems.text import MAX_SOURCE_BYTES, clean_candidate, decode_source, is_native

from kernelloop.errors import InvalidCandidate, ProblemError

PYTHON = 'import torch\n\n# größe\nclass ModelNew:\n    name = "é"\n'
CUDA = "#include <torch/extension.h>\n__global__ void k() {}\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends_give_the_clean_file(encoding, line_end):
    assert clean_candidate(decode_source(PYTHON.replace("\n", line_end).encode(encoding))) == PYTHON


def test_a_declared_encoding_is_honoured_once():
    saved = '# -*- coding: koi8-r -*-\nname = "ядро"\n'.encode("koi8-r")
    names = {}
    exec(clean_candidate(decode_source(saved)).encode(), names)
    assert names["name"] == "ядро"


@pytest.mark.parametrize("code", [PYTHON, CUDA])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Here's the kernel:\n\n```python\n", "```\n\nIt's faster.\n"),
        ("~~~\n", "~~~"),
        ("</think>Here it is:```python\n", "```"),
        ("```c++ title=kernel\n", ""),
        ("", "```\nThat's all.\n"),
        ("Install:\n```bash\npip install ninja\n```\nThen:\n````\n", "````\nUse it:\n```\nm = ModelNew()\n```\n"),
        ("<cuda>\n", "</cuda>\n"),
    ],
)
def test_markdown_is_dropped_and_lines_stay_in_place(before, code, after):
    assert clean_candidate(before + code + after).rstrip() == ("\n" * before.count("\n") + code).rstrip()


def test_the_last_whole_draft_wins():
    drafts = [PYTHON.replace("é", "first"), PYTHON.replace("é", "second"), "class ModelNew(\n"]
    assert '"second"' in clean_candidate("".join(f"Try:\n```python\n{draft}```\n" for draft in drafts))


@pytest.mark.parametrize("name", ["run", "kernel", "forward", "reference"])
def test_the_last_draft_of_a_function_wins_but_not_over_a_class(name):
    drafts = [f"def {name}(x):\n    return x + x + x\n", f"def {name}(x):\n    return 3 * x\n"]
    reply = "".join(f"Try:\n```python\n{draft}```\n" for draft in drafts)
    assert clean_candidate(reply).strip() == drafts[1].strip()
    assert clean_candidate(f"```python\n{PYTHON}```\n{reply}").strip() == PYTHON.strip()


@pytest.mark.parametrize(
    "source", [f'"""Use:\n```\nclass ModelNew: ...\n```\n\u00a0"""\n{PYTHON}', f"/*\n```\nk()\n```\n*/\n{CUDA}"]
)
def test_a_fence_in_a_comment_is_left_alone(source):
    assert clean_candidate(source) == source


def test_code_pasted_from_a_page_runs():
    indented = "".join(f"   {line}\n" for line in ["```python", *PYTHON.splitlines(), "```"])
    for pasted in (PYTHON.replace("    ", "\u00a0" * 4), f"1. Save this:\n{indented}"):
        assert ast.dump(ast.parse(clean_candidate(pasted))) == ast.dump(ast.parse(PYTHON))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("#" * (MAX_SOURCE_BYTES + 1), "too_large"),
        ("é" * MAX_SOURCE_BYTES, "too_large"),
        (" \n", "empty"),
        ("a\0b", "not_text"),
    ],
    ids=lambda value: value[:9],
)
def test_what_is_not_source_is_refused(text, code):
    with pytest.raises(InvalidCandidate) as caught:
        clean_candidate(text)
    assert caught.value.code == code


def test_python_that_holds_cuda_is_not_native():
    wrapped = f'import torch\nSOURCE = """\n{CUDA}"""\n'
    assert is_native(CUDA)
    assert not is_native(wrapped)
    assert not is_native(wrapped + "class ModelNew(\n")


@given(
    st.binary(max_size=60)
    | st.lists(st.sampled_from(["```", "\r", "\n", "é", PYTHON, CUDA])).map(lambda p: "".join(p).encode())
)
def test_any_bytes_give_savable_text_or_a_reason(data):
    try:
        source = clean_candidate(decode_source(data))
    except InvalidCandidate as refusal:
        assert refusal.code in ("empty", "not_text")
    else:
        assert b"\r" not in source.encode()


@pytest.mark.parametrize(
    "code", ["x = [" + "1," * 900_000 + "]", "x = f'" + "{a}" * 600_000 + "'"], ids=["list", "fields"]
)
def test_a_problem_with_too_much_code_is_refused_before_it_is_parsed(code):
    with pytest.raises(ProblemError, match="150,000 tokens"):
        problem_from_source("large", starting_point() + code)


def test_long_strings_and_comments_are_no_burden():
    assert problem_from_source("long", f"{starting_point()}x = '{'1,' * 400_000}'  # {'1,' * 400_000}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 9000 + "]" * 9000, "nested more than"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100,000 values"),
        ("a: &a [*a]", "100,000 values"),
        ("a: !!int x", "not valid YAML"),
        ("a: 1\n" * 30_000, "longer than"),
    ],
    ids=["deep", "aliases", "a circle", "a bad number", "long"],
)
def test_yaml_that_would_take_long_is_refused(text, cause):
    with pytest.raises(ProblemError, match=cause):
        load_yaml("task.yml", text)


def test_a_task_may_have_an_impossible_date_and_an_empty_description():
    manifest = parse_manifest("files: []\ndescription:\ndeadline: 2025-02-30\ntests:\n- {day: 2025-13-01}")
    assert (manifest.description, manifest.tests) == ("", [{"day": "2025-13-01"}])
