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
    imaginary: tuple[float, float] | None = None
    """For a complex output, the imaginary parts that go with `got` and `expected`."""

    @property
    def value_texts(self) -> tuple[str, str]:
        got, expected = self.got, self.expected
        if self.imaginary:
            got, expected = complex(got, self.imaginary[0]), complex(expected, self.imaginary[1])
        return f"{got:.7g}", f"{expected:.7g}"


class Weight(Record):
    """One of the reference's, as a candidate's can be recognised."""

    name: str
    digest: str
    constant: float | None
    """The value of all its elements, if they have but one."""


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
