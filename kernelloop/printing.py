"""Text from a candidate, a problem or a model, made safe to show."""

import re

# Controls, halves of characters, and the marks that make text read in another order than it runs.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0d-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """The text with control characters written as Python's escapes, so that source code keeps its meaning."""
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
