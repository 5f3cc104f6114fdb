"""YAML as data that JSON could hold, read in a time and a memory that its length bounds."""

from typing import Any

import yaml

from kernelloop.errors import ProblemError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 30
MAX_VALUES = 100_000
"""Counting what an alias repeats."""


class _Loader(yaml.SafeLoader):
    """Refuses too deep a nesting as it comes, and leaves dates as text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # A node that has no size yet holds this alias to itself.
        self._values += self._sizes.get(id(node), MAX_VALUES + 1) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        return node


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def load_yaml(name: str, text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise ProblemError(f"{name} is longer than {MAX_CHARACTERS:,} characters.", "too_large")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise ProblemError(f"{name} is not valid YAML: {error}") from None
