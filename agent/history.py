"""What a run has tried so far, and the questions that proposers and limits ask of it."""

import ast
import hashlib
from functools import lru_cache

from ..problems.text import parse_python
from ..sandbox.ranking import best_first
from ..sandbox.times import Speedup
from ..sandbox.verdict import CHECKER_VERSION
from .ledger import Entry, Proposal

LIKELY_GAIN = 1.2


def speedup(entry: Entry) -> float:
    """The speed-up over eager, by what the run ranks by.

    It is 0 for anything that was not correct, or has a warning that bars it from winning.
    """
    return found.ratio if (found := _ranked(entry)) else 0.0


def least_speedup(entry: Entry) -> float:
    """The low end of the interval."""
    return found.low if (found := _ranked(entry)) else 0.0


def is_too_noisy(entry: Entry) -> bool:
    """Correct, but its timing can neither show a gain nor rule one out."""
    return bool((found := _ranked(entry)) and found.too_noisy)


def _ranked(entry: Entry) -> Speedup | None:
    return entry.verdict.ranked_speedup if entry.verdict and not entry.verdict.risks else None


def _by_call(entry: Entry) -> Speedup | None:
    return ((entry.verdict and entry.verdict.speedup) or {}).get("eager")


def _on_device(entry: Entry) -> Speedup | None:
    return ((entry.verdict and entry.verdict.device_speedup) or {}).get("eager")


def has_failed(entry: Entry) -> bool:
    """Whether it failed through the candidate's own fault.

    One with a warning that bars it from winning is sent back for repair too.
    """
    verdict = entry.verdict
    return verdict is not None and (verdict.owner == "candidate" or bool(verdict.risks) or _is_only_built(entry))


def _is_only_built(entry: Entry) -> bool:
    return entry.verdict is not None and entry.verdict.status == "built" and not entry.proposal.extras.stop_after


def needs_judging(entry: Entry) -> bool:
    unjudged = entry.verdict is None or entry.verdict.status == "infra_error"
    return unjudged and entry.proposal.source is not None and entry.proposal.skipped is None


def _is_try(proposal: Proposal) -> bool:
    """Whether it counts as an attempt.

    A confirmation, a request without a reply, and a turn that only called tools or left notes do not.
    """
    if proposal.turn and (proposal.turn.calls or proposal.turn.is_summary):
        return proposal.skipped is not None
    return proposal.origin != "confirmation" and (proposal.source, proposal.reply) != (None, None)


class History:
    def __init__(self, entries: list[Entry]) -> None:
        self._by_number: dict[int, Entry] = {}
        self._by_attempt: dict[str, Entry] = {}
        self._by_fingerprint: dict[bytes, int] = {}
        self._children: dict[str | None, set[int]] = {}
        for entry in entries:
            self.put(entry)

    def put(self, entry: Entry) -> None:
        """Add an entry, or replace the one with its number."""
        proposal = entry.proposal
        self._by_number[proposal.number] = entry
        self._children.setdefault(proposal.parent, set()).add(proposal.number)
        if entry.attempt is not None:
            self._by_attempt[entry.attempt] = entry
        if proposal.source is not None and proposal.extras.stop_after is None:
            self._by_fingerprint.setdefault(_fingerprint(proposal.source), proposal.number)

    @property
    def entries(self) -> list[Entry]:
        return list(self._by_number.values())

    @property
    def tries(self) -> list[Entry]:
        """What counts towards the limit on attempts."""
        return [entry for entry in self._by_number.values() if _is_try(entry.proposal)]

    def numbered(self, number: int) -> Entry | None:
        return self._by_number.get(number)

    @property
    def next_number(self) -> int:
        return max(self._by_number, default=0) + 1

    @property
    def tokens(self) -> int:
        return sum(entry.proposal.input_tokens + entry.proposal.output_tokens for entry in self._by_number.values())

    @property
    def dollars(self) -> float:
        return sum(entry.proposal.cost or 0.0 for entry in self._by_number.values())

    @property
    def seconds(self) -> float:
        return max((entry.proposal.seconds for entry in self._by_number.values()), default=0.0)

    def first_with(self, source: str) -> Entry | None:
        """The entry that first had this code, whatever its comments and layout."""
        number = self._by_fingerprint.get(_fingerprint(source))
        return None if number is None else self._by_number[number]

    def parent_of(self, entry: Entry) -> Entry | None:
        return self._by_attempt.get(entry.proposal.parent or "")

    def children_of(self, entry: Entry) -> list[Entry]:
        numbers = self._children.get(entry.attempt, ()) if entry.attempt else ()
        return [self._by_number[number] for number in sorted(numbers)]

    def confirmation_of(self, entry: Entry) -> Entry | None:
        """Its latest confirmation, unless an older checker judged that."""
        children = (x for x in reversed(self.children_of(entry)) if x.proposal.origin == "confirmation")
        return next((x for x in children if not x.verdict or x.verdict.checker_version >= CHECKER_VERSION), None)

    def untuned(self, entry: Entry) -> Entry:
        """The candidate of which this one is a setting of the knobs."""
        while entry.proposal.origin == "tuner" and (parent := self.parent_of(entry)):
            entry = parent
        return entry

    def ranking(self) -> list[Entry]:
        """The correct candidates, fastest first. In a run that was resumed after an upgrade, the newer checker's."""
        correct = [(entry.verdict.checker_version, entry) for entry in self.tries if entry.verdict and speedup(entry)]
        newest = max((version for version, _ in correct), default=0)
        ranked = [entry for version, entry in correct if version == newest]
        options = next((entry.verdict.options for entry in ranked if entry.verdict), None)
        return best_first(ranked, _by_call, _on_device, options.rank if options else "call")

    def beam(self, width: int) -> list[Entry]:
        """The fastest few. Settings of one candidate's knobs take one place between them."""
        leaders: dict[int, Entry] = {}
        for entry in self.ranking():
            leaders.setdefault(self.untuned(entry).proposal.number, entry)
        return list(leaders.values())[:width]

    def gains(self) -> list[Entry]:
        """The candidates whose whole interval lies above eager, fastest first."""
        return [entry for entry in self.ranking() if least_speedup(entry) > 1]

    def contenders(self, most: int) -> list[Entry]:
        """What is worth a second measurement: gains, different ones first, or else a likely one that noise hid."""
        gains = self.gains()
        leaders = [entry for entry in self.beam(most) if entry in gains]
        likely = [entry for entry in self.ranking() if speedup(entry) > LIKELY_GAIN][:1]
        return [*leaders, *(entry for entry in gains if entry not in leaders)][:most] or likely

    def unmeasured(self) -> list[Entry]:
        """The candidates whose latest timing was too noisy to tell, the likeliest gain first."""
        noisy = [entry for entry in self.ranking() if is_too_noisy(self.confirmation_of(entry) or entry)]
        return sorted(noisy, key=speedup, reverse=True)

    def tries_since_gain(self) -> int:
        """Finished proposals since one last beat eager and the best before it, by more than its noise."""
        best, count = 1.0, 0
        for entry in self.tries:
            if least_speedup(entry) > best:
                best, count = speedup(entry), 0
            elif not needs_judging(entry):
                count += 1
        return count


@lru_cache(maxsize=256)
def _fingerprint(source: str) -> bytes:
    tree = parse_python(source)
    try:
        form = ast.dump(tree) if tree else source.strip()
    except (RecursionError, ValueError):
        form = source
    return hashlib.sha256(form.encode(errors="replace")).digest()
