"""Tracebacks with only the user's own frames."""

import re
import traceback
from pathlib import Path

_MOST_FRAMES = 6
_LONGEST_MESSAGE = 1800
_NOT_OWN = ("inductor", "tmp", ".", "capture_support", "recording_support", "trace_support")
_OURS = {Path(__file__).parents[2] / name for name in ("sandbox", "optimizer", "runtime", "problems")}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_GAP = "\n[...]\n"
_NOISE = (
    "CUDA kernel errors might be",
    "For debugging consider",
    "Compile with `TORCH_USE_CUDA_DSA`",
    "Search for `cuda",
    "frame #",
    "Exception raised from",
    "Set TORCHDYNAMO_VERBOSE",
)


def own_frames(error: BaseException, folder: Path) -> list[traceback.FrameSummary]:
    """In the folder and below it, but for what compilers, kernelloop and a virtual environment have put there."""

    def is_own(path: Path) -> bool:
        if folder not in path.parents or path.parent == folder:
            return path.parent == folder
        below = path.relative_to(folder).parts
        is_ours = any(each in path.parents and folder in each.parents for each in _OURS)
        return not (below[0].startswith(_NOT_OWN) or "site-packages" in below or is_ours)

    return [frame for frame in traceback.extract_tb(error.__traceback__) if is_own(Path(frame.filename))]


def own_traceback(error: BaseException, folder: Path) -> str:
    lines = []
    for frame in own_frames(error, folder)[-_MOST_FRAMES:]:
        lines += [
            f"{Path(frame.filename).relative_to(folder)}:{frame.lineno}, in {frame.name}",
            f"    {(frame.line or '')[:200]}",
        ]
    message = _message(error)
    # Triton's errors keep the reason in their cause.
    if (cause := error.__cause__) is not None and str(cause) not in message:
        message += f"\nCaused by {_message(cause)}"
    return "\n".join([*lines, message]).replace(f"{folder}/", "").encode(errors="backslashreplace").decode()


def _message(error: BaseException) -> str:
    lines = _COLOUR.sub("", "".join(traceback.format_exception_only(error))).splitlines()
    return shortened("\n".join(line for line in lines if line.strip() and not line.startswith(_NOISE)))


def shortened(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """Keeps both ends."""
    half = (longest - len(_GAP)) // 2
    return text if len(text) <= longest else f"{text[:half]}{_GAP}{text[-half:]}"
