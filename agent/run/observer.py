"""What the loop tells whoever is watching."""

from ..ledger import Entry


class Observer:
    """Ignores everything. Methods are called from several threads."""

    def working(self, task: object, activity: str | None) -> None:
        """What one of the tasks underway is doing now, or None once it has ended."""

    def finished(self, entry: Entry) -> None:
        """A proposal got its verdict, or was skipped."""

    def note(self, text: str) -> None:
        """Something worth a line, such as a retry."""
