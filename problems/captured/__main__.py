"""A trial of the captured folder in the working directory: `python -m capture_support DEVICE`."""

import importlib
import json
import sys
from typing import Any

import torch

from .storage import is_plain, pack

_TRIALS = 3


def _is_finite(output: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in pack(output)[1] if tensor.element_size() > 1)


@torch.no_grad()
def _trial(device: torch.device) -> dict[str, Any]:
    """A fault on an example is raised. One that only new inputs cause is reported."""
    problem = importlib.import_module("problem")
    model = problem.Model(problem.CAPTURE.module(device))
    report: dict[str, Any] = {"plain": True, "fault": None}
    for shape in problem.SHAPES:
        with device:
            args, kwargs = (problem.CAPTURE.example(f"call{shape['call']}_{part}") for part in ("args", "kwargs"))
        output = model(*args, **kwargs)
        report["plain"] &= is_plain([args, kwargs, output])
        try:
            for _ in range(_TRIALS):
                with device:
                    args, kwargs = problem.get_inputs(**shape), problem.get_keyword_inputs(**shape)
                if _is_finite(output) and not _is_finite(model(*args, **kwargs)):
                    report["fault"] = "the output is not finite"
        except Exception as error:
            report["fault"] = f"{type(error).__name__}: {error}"
    return report


if __name__ == "__main__":
    print("\n" + json.dumps(_trial(torch.device(sys.argv[1]))))
