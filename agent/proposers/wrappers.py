"""Candidates that run the reference itself in a faster way. Each is one file that holds the reference's source."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import runtime
from ...problems.formats.captured.format import recording_of
from ...problems.formats.sizes import source_with_sizes
from ..brief import Brief
from ..prompts.rendering import render_file

_REPLAY = [Path(runtime.__file__).with_name(name) for name in ("turns.py", "replay.py")]
_MODES: dict[str, dict[str, dict[str, Any]]] = {
    # torch.compile takes a mode or options and not both, so the modes are spelled out.
    "cpu": {
        "default": {},
        "cpp_wrapper": {"cpp_wrapper": True},
        "max-autotune": {"max_autotune": True},
    },
    "cuda": {
        "default": {},
        "reduce-overhead": {"triton.cudagraphs": True},
        "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True, "triton.cudagraphs": True},
        "max-autotune-no-cudagraphs": {"max_autotune": True, "coordinate_descent_tuning": True},
    },
}


@dataclass(frozen=True)
class Wrapper:
    label: str
    source: str
    compiles: bool


def wrappers(brief: Brief) -> list[Wrapper]:
    """The reference as a CUDA graph and under `torch.compile`, cheapest first.

    A workload's target gets none: its study tries them on the whole model.
    """
    if recording_of(brief.problem):
        return []
    reference = _copy_of_reference(brief)

    def source(**how: Any) -> str:
        return render_file(Path(__file__).with_name("wrapper.py.j2"), brief=brief, reference=reference, **how)

    keep_stream = {"fallback_random": True} if brief.report.rng == "stream" else {}
    found = []
    if brief.device_kind == "cuda" and not brief.options.backward:
        replay = "\n\n".join(file.read_text(encoding="utf-8") for file in _REPLAY)
        found.append(Wrapper("CUDA graph", source(replay=replay, options=None), False))
    for mode, options in _MODES[brief.device_kind].items():
        found.append(Wrapper(f"torch.compile {mode}", source(replay=None, options=options | keep_stream), True))
    return found


def _copy_of_reference(brief: Brief) -> str | None:
    """None for a reference that reads files beside itself, as a captured one does. It is then used where it is."""
    source = source_with_sizes(brief.sources[brief.reference_file], brief.options.sizes)
    if "__file__" in source:
        return None
    return re.sub(r"\bModel\b", "Reference", source) if brief.entry_point == "Model" else source
