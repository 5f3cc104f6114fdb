import re
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.findings import Draw, DrawReport
from kernelloop.service.dashboard.charts import LogScale, history
from kernelloop.service.dashboard.draws import side_by_side
from kernelloop.service.dashboard.family import family_tree
from kernelloop.service.dashboard.listing import MOST_LINES, Piece, difference, highlight
from kernelloop.service.records.attempts import AttemptSummary

FRAGMENTS = [
    '"""',
    "'''",
    "#include <a>",
    "__global__",
    "/*",
    "*/",
    "\n",
    "\n",
    "\r",
    "\f",
    "\t",
    "\\",
    "é",
    "x = 1",
    "{",
    ";",
]
sources = st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join)


def texts(lines):
    return ["".join(piece.text for piece in line) for line in lines]


@given(sources | st.text())
def test_highlighting_changes_no_character_and_no_line_number(source):
    assert texts(highlight(source).lines) == source.removesuffix("\n").split("\n")


def test_a_kernel_inside_a_string_is_highlighted_as_cuda():
    lines = highlight('import torch\nSOURCE = r"""\n__global__ void k() { return; } // why\n"""\ndef f(): pass').lines
    assert {Piece("keyword", "__global__"), Piece("keyword", "return"), Piece("comment", "// why")} <= set(lines[2])
    assert Piece("keyword", "def") in lines[4]


def test_a_huge_source_is_cut_short_and_says_by_how_much():
    listing = highlight("x\n" * (MOST_LINES + 7))
    assert (len(listing.lines), listing.left_out) == (MOST_LINES, 7)


@given(sources, sources)
def test_applying_the_difference_gives_the_new_source(old, new):
    before, after = highlight(old), highlight(new)
    changes = [line for hunk in difference(before, after) for line in hunk]
    removed = {line.old for line in changes if line.change == "removed"}
    lines = [line for number, line in enumerate(before.lines, 1) if number not in removed]
    for line in changes:
        if line.change == "added":
            lines.insert(line.new - 1, line.pieces)
    assert texts(lines) == texts(after.lines)


@given(st.lists(st.floats(1e-6, 1e9), min_size=1))
def test_an_axis_holds_every_value_and_a_few_round_ticks(values):
    scale = LogScale.around(values, 0, 100)
    assert all(0 < scale(value) < 100 for value in values)
    assert 1 <= len(ticks := scale.ticks(5)) <= 5
    assert all(re.fullmatch(r"\d\.\d0+e.*", f"{tick.value:e}") for tick in ticks)


def test_draws_are_marked_where_they_part():
    def draw(*shape, count=1):
        return Draw(operator="randn", distribution="normal", shape=shape, dtype="float32", device="cpu", count=count)

    rows = side_by_side(DrawReport(reference=[draw(3), draw(9, count=64), draw(2)], candidate=[draw(3), draw(64, 9)]))
    assert [row.differs for row in rows] == [False, True, True]
    assert (rows[1].reference.repeats, rows[2].candidate) == (64, None)


def test_a_long_line_of_descent_loses_no_dot_and_no_branch():
    def step(number):
        ratio = None if number % 2 else 2 + number % 7
        timed = {"ratio": ratio, "low": ratio, "high": ratio}
        attempt = AttemptSummary.model_construct(id=number, status="correct" if ratio else "incorrect", **timed)
        return SimpleNamespace(
            proposal=SimpleNamespace(number=number, origin="model", parent=number - 1), attempt=attempt
        )

    steps = [step(number) for number in range(1, 5001)]
    chart = history(steps, {"eager": 1.0})
    assert [dot.step.attempt.ratio for dot in chart.dots] == [4, 6, 8]
    assert [crowd.dots.count("M") for crowd in chart.crowds] == [2497, 2500, 0]
    assert [relative.depth for relative in family_tree(steps)] == list(range(5000))
