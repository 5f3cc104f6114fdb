"""In an export, this file is a copy of the one that it imports from."""

from ....problems.captured.signatures import *  # noqa: F403  # pyright: ignore[reportWildcardImportFromLibrary]
