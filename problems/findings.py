"""What comparison and random-stream analysis report. Plain data, free of torch."""

from kernelloop.record import Record


class OutputError(Record):
    """The element of one output that came closest to its bound, or went furthest past it."""

    output: str
    """Such as `output`, `output[1]`, `output['mean']` or `input[0]`."""
    dtype: str
    shape: list[int]
    index: list[int]
    got: float
    expected: float
    error: float
    bound: float
    wrong: int = 0
    """How many elements are past their bound."""
    pattern: str | None = None
    """Where the wrong elements lie, in words."""
    picture: list[list[float]] | None = None
    """The share of wrong elements in each cell of a coarse grid: leading dimensions down, the last one across."""


class Draw(Record):
    """A run of equal, consecutive calls to a random operator."""

    operator: str
    distribution: str
    shape: list[int]
    dtype: str
    device: str
    generator: str = "default"
    """`default`, or `own` for a `torch.Generator` that the code made."""
    parameters: list[float] = []
    """Of the distribution, where they are plain numbers that change which values are drawn."""
    line: int | None = None
    count: int = 1


class DrawReport(Record):
    reference: list[Draw]
    candidate: list[Draw]
    suggestion: str | None = None
    """Code that draws in the reference's order. With it, the candidate's output was right."""
