"""The source of the Python functions that a reference runs. A captured module's may be in any installed package."""

import inspect
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType

_MOST_CHARACTERS = 40_000
_NOT_OF_INTEREST = ("torch", "triton", "numpy", "kernelloop", "capture_support", "importlib", "typing_extensions")


def called_source(run: Callable[[], object], shown: Path) -> list[str]:
    """The source of each called function, in the order of first calls. Those in the file `shown` are left out."""
    seen: dict[CodeType, str] = {}

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            seen.setdefault(frame.f_code, str(frame.f_globals.get("__name__")))

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    found, room = [], _MOST_CHARACTERS
    for code, module in seen.items():
        package = module.partition(".")[0]
        is_known = package in _NOT_OF_INTEREST or package in sys.stdlib_module_names or code.co_filename == str(shown)
        # A comprehension or a lambda is a part of what holds it.
        if not is_known and not code.co_name.startswith("<"):
            with suppress(OSError):
                text = f"# {module}: {code.co_qualname}\n{textwrap.dedent(inspect.getsource(code)).rstrip()}"
                if len(text) <= room:
                    found.append(text)
                    room -= len(text)
    return found
