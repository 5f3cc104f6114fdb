import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.agent.proposers.replies import NoCandidate, candidate_in, idea_in

CODE = "import torch\n\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x\n"
DRAFT = CODE.replace("return x", "return 0")
WITH_FENCE = f'NOTE = """\n```\n</b>\n```\n"""\n{CODE}'


def block(code, language="python"):
    return f"```{language}\n{code}```\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        f"Here it is.\n\n{CODE}",
        f"Here it is:\n{block(CODE)}That's all.",
        f"Here it is: {block(CODE, '')}",
        block(CODE).replace("\n", "\r\n"),
        f"~~~py\n{CODE}~~~",
        f"<code>\n{CODE}</code>",
        f"```python\n{CODE}",
        "1. The file:\n" + "".join(f"   {line}\n" for line in block(CODE).splitlines()),
        block(DRAFT) + "Better:\n" + block(CODE),
        block("__global__ void k() {}\n", "cuda") + block(CODE) + block("m = ModelNew()\n") + block("ls\n", "sh"),
        block(CODE) + "In short:\n" + block("class ModelNew(\n    ... as above\n"),
        f"<think>\n{block(DRAFT)}</think>\n{block(CODE)}",
        f"{block(CODE)}<thinking>\n{block(DRAFT)}</thinking>",
        f"Let me see.\n```python\nclass ModelNew\n</think>\n{block(CODE)}",
    ],
)
def test_the_candidate_is_found(reply):
    assert candidate_in(reply, "ModelNew") == CODE


def test_a_fence_inside_a_string_does_not_end_the_block():
    assert candidate_in(block(WITH_FENCE), "ModelNew") == WITH_FENCE


def test_a_file_in_pieces_is_joined():
    pieces = [
        "unused = 1\n",
        "SOURCE = 'x'\n",
        "extension = len(SOURCE)\n",
        CODE.replace("return x", "return extension"),
    ]
    found = candidate_in("Then:\n".join(map(block, pieces)), "ModelNew")
    assert found.startswith("SOURCE = 'x'") and "extension = len" in found and "unused" not in found


@pytest.mark.parametrize("broken", [CODE.replace("):", ")", 1), f'SOURCE = """\n{CODE}', CODE.replace("New", "")])
def test_faulty_code_is_left_for_the_verdict_to_explain(broken):
    assert candidate_in(block(broken) + "Done.", "ModelNew") == broken


@pytest.mark.parametrize(
    ("reply", "cut_off", "reason"),
    [
        (" \n", False, "empty"),
        ("I cannot help with that.", False, "no code block"),
        (block("pip install torch\n", "sh"), False, "no code block"),
        (f"```python\n{CODE}", True, "cut off"),
        (f"<think>\n{block(DRAFT)}", True, "cut off"),
        ("", True, "cut off"),
    ],
)
def test_a_reply_without_a_candidate_says_why(reply, cut_off, reason):
    with pytest.raises(NoCandidate, match=reason):
        candidate_in(reply, "ModelNew", cut_off=cut_off)


def test_a_reply_cut_off_after_its_file_is_used():
    assert candidate_in(block(CODE) + "This works bec", "ModelNew", cut_off=True) == CODE


def test_the_idea_is_the_prose_before_the_code():
    assert idea_in(f"<think>no</think>\nFuse\nthe loads.\n{block(CODE)}") == "Fuse the loads."


PROSE = st.text("abc XYZ.,:'\n", max_size=80)


@given(PROSE, PROSE)
def test_prose_around_a_block_changes_nothing(before, after):
    assert candidate_in(f"{before}\n{block(CODE)}{after}", "ModelNew") == CODE


@given(st.lists(st.sampled_from(["```", "\n", "<think>", "</think>", '"""', "\0", CODE]) | st.text(max_size=9)))
def test_nonsense_gives_a_candidate_or_a_reason(parts):
    with contextlib.suppress(NoCandidate):
        assert candidate_in("".join(parts), "ModelNew").strip()
