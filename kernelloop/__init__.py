"""Turns a PyTorch reference into a faster kernel that its user can trust."""

import importlib
from typing import TYPE_CHECKING, Any

# The subpackages lie beside this folder in a checkout, and inside it once installed.
# pyright: reportMissingImports=false
if TYPE_CHECKING:
    from .errors import Refused, Unavailable
    from .problems.capture.writer import capture
    from .sandbox.options import Options
    from .sandbox.verdict import Verdict
    from .service.client.gateway import Client
    from .service.library.judging import check
    from .service.records.attempts import AttemptFilter, Details, Submission
    from .service.workloads.calling import optimize, profile

__all__ = [
    "AttemptFilter",
    "Client",
    "Details",
    "Options",
    "Refused",
    "Submission",
    "Unavailable",
    "Verdict",
    "capture",
    "check",
    "optimize",
    "profile",
]

_HOMES = {
    "AttemptFilter": ".service.records.attempts",
    "Client": ".service.client.gateway",
    "Details": ".service.records.attempts",
    "Options": ".sandbox.options",
    "Refused": ".errors",
    "Submission": ".service.records.attempts",
    "Unavailable": ".errors",
    "Verdict": ".sandbox.verdict",
    "capture": ".problems.capture.writer",
    "check": ".service.library.judging",
    "optimize": ".service.workloads.calling",
    "profile": ".service.workloads.calling",
}


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that importing any part of the package stays quick."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
