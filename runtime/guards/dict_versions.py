"""Sees in one step that none of thousands of dicts has changed, where the interpreter keeps a version in each.

To compare their items takes longer than a small model's decoding step takes on a GPU. CPython up to 3.12 changes a
dict's `ma_version_tag` (PEP 509) with each write. Python has no getter for it, so it is read from the dict's memory.
"""

import ctypes
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

_HAS_VERSIONS = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 13)
    and (object.__basicsize__, dict.__basicsize__) == (16, 48)
    and importlib.util.find_spec("numpy") is not None
)
_WORD, _VERSION_AT = 8, 3
"""The version follows the count of references, the type and the length."""


def has_version(holder: Any) -> bool:
    """An `OrderedDict` can change its order without a write, so only an empty one counts."""
    return _HAS_VERSIONS and isinstance(holder, dict) and (type(holder) is dict or not holder)


class DictVersions:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        """There is at least one, and each `has_version`. They are kept alive, so their memory stays theirs."""
        numpy, self._dicts = importlib.import_module("numpy"), [*dicts]
        lowest, highest = min(map(id, dicts)), max(map(id, dicts))
        words = (ctypes.c_uint64 * ((highest - lowest) // _WORD + _VERSION_AT + 1)).from_address(lowest)
        self._memory = numpy.frombuffer(words, numpy.uint64)
        self._places = numpy.array([(id(each) - lowest) // _WORD + _VERSION_AT for each in dicts], numpy.intp)

    def read(self) -> bytes:
        return self._memory.take(self._places).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return DictVersions, (self._dicts,)  # All that lies between the dicts must never be read.
