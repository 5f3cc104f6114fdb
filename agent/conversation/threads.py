"""The conversations of a run, as read from its history."""

from dataclasses import dataclass, field

from ..history import History, has_failed, needs_judging
from ..ledger import Entry
from ..turns import Turn


@dataclass
class Thread:
    number: int
    entries: list[Entry] = field(default_factory=list)
    """Its turns, each followed by the candidates that its calls sent."""

    @property
    def turns(self) -> list[Turn]:
        return [entry.proposal.turn for entry in self.entries if entry.proposal.turn]

    @property
    def latest(self) -> Entry:
        """The last turn."""
        return next(entry for entry in reversed(self.entries) if entry.proposal.turn)

    @property
    def sent(self) -> dict[int | None, Entry]:
        """The candidates of the last turn, by call."""
        since = self.entries[self.entries.index(self.latest) + 1 :]
        return {entry.proposal.call: entry for entry in since}

    @property
    def candidates(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.attempt is not None]

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for a verdict."""
        return any(needs_judging(entry) and entry.verdict is None for entry in self.entries)

    @property
    def failures_in_a_row(self) -> int:
        return next((count for count, x in enumerate(self.candidates[::-1]) if not has_failed(x)), len(self.candidates))

    @property
    def idle_turns(self) -> int:
        """The turns since one last counted as an attempt."""
        counted = (x.proposal.source is not None or x.proposal.skipped is not None for x in reversed(self.entries))
        return next((count for count, counts in enumerate(counted) if counts), len(self.entries))


def threads_of(history: History) -> list[Thread]:
    threads: dict[int, Thread] = {}
    for entry in history.entries:
        proposal = entry.proposal
        if proposal.conversation is not None and (proposal.turn or proposal.call is not None):
            threads.setdefault(proposal.conversation, Thread(proposal.conversation)).entries.append(entry)
    return list(threads.values())
