"""Every problem format."""

from typing import TYPE_CHECKING, Literal

from ..spec import Problem
from .base import ProblemFormat
from .captured.format import CapturedFormat
from .function.format import FunctionFormat
from .gpumode.format import GpuModeFormat
from .kernelbench.format import KernelBenchFormat
from .sakana.format import RobustFormat, SakanaFormat
from .traces.format import TraceFormat
from .workload import WorkloadFormat

FORMATS: dict[str, ProblemFormat] = {
    form.name: form
    for form in (
        TraceFormat(),
        GpuModeFormat(),
        CapturedFormat(),
        RobustFormat(),
        SakanaFormat(),
        WorkloadFormat(),
        FunctionFormat(),
        KernelBenchFormat(),
    )
}
"""In the order in which they are tried. The last one claims whatever is left."""

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[*FORMATS]


def format_of(problem: Problem) -> ProblemFormat:
    return FORMATS[problem.format]
