"""Carries any input, such as a dataclass of weights, from a judge to a runner as tensors and plain values.

Only inputs travel this way. They are the judge's own, so nothing that a candidate made is unpickled.
"""

import base64
from typing import Any

from ..captured.storage import is_plain, pack, unpack

_MARK = "packed object"


def to_portable(value: Any) -> Any:
    if is_plain(value):
        return value
    structure, tensors = pack(value)
    return {_MARK: base64.b64encode(structure).decode(), "tensors": [tensor.detach() for tensor in tensors]}


def from_portable(value: Any) -> Any:
    if type(value) is dict and _MARK in value:
        return unpack(base64.b64decode(value[_MARK]), value["tensors"])
    return value
