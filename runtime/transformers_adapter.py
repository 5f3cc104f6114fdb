"""What the runtime knows of transformers. It never imports it."""

import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_CAPTURING = "transformers.utils.output_capturing"


def is_output_hook(hook: Any) -> bool:
    """`output_hidden_states=True` installs these for good. They do nothing unless a call collects outputs."""
    return getattr(hook, "__module__", None) == _CAPTURING and hasattr(sys.modules[_CAPTURING], "_active_collector")


def collected_by(hook: Any) -> str | None:
    """Which output one of those hooks collects, such as `attentions`. None if that cannot be told."""
    return inspect.getclosurevars(hook).nonlocals.get("key")


def is_collecting(kinds: Collection[str | None]) -> bool:
    """Whether the current call collects one of these outputs."""
    wanted = kinds and sys.modules[_CAPTURING]._active_collector.get()
    return bool(wanted) and any(kind is None or kind in wanted for kind in kinds)


@contextmanager
def without_output_hooks(model: torch.nn.Module) -> Iterator[None]:
    """They cannot be pickled."""
    before = {module: module._forward_hooks for module in model.modules()}
    for module, hooks in before.items():
        module._forward_hooks = type(hooks)((key, hook) for key, hook in hooks.items() if not is_output_hook(hook))
    try:
        yield
    finally:
        for module, hooks in before.items():
            module._forward_hooks = hooks
