"""Decides how much of a candidate's measured speed is credited. Its runner may be hostile, and its marks false."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...verdict import Notice
from .statistics import TRIMMED, TimedTurn, typical_seconds

LAUNCH_BOUND_SECONDS = 200e-6
_ALLOWED_SHARE = 1.05


@dataclass(frozen=True)
class OuterSlack:
    """How the outer time is held against a runner's marks. In seconds for one call."""

    allowance: float
    """A turn may be this much quicker than its outer time."""
    surcharge: float = 0.0
    """Added to the outer time of a burst that was cut short, which has more overhead for a runner to save on."""
    noise: float = 0.0
    """What the outer time of an honest runner may show beyond the allowance. It spares a warning, and no time."""


@dataclass(frozen=True)
class Measured:
    """One race, as the judge's clock saw it."""

    ours: Sequence[TimedTurn]
    baselines: Sequence[Sequence[TimedTurn]]
    burst_size: int
    slack: OuterSlack


@dataclass(frozen=True)
class Credited:
    turns: list[TimedTurn]
    device_turns: list[TimedTurn]
    warnings: list[Notice]


def credit(
    by_call: Measured, on_device: Measured | None = None, host_seconds: float = 0, launch_seconds: float = 0
) -> Credited:
    """The candidate's turns, lengthened wherever the judge cannot bear them out. No turn is ever shortened.

    `host_seconds` is the host's part of a call behind a gate. `launch_seconds` is the least time to launch a kernel
    and wait for it.
    """
    turns, warnings = _confirmed(by_call)
    device_turns, device_seconds = [], 0.0
    if on_device:
        call, quickest = typical_seconds(turns), min(turn.seconds for turn in on_device.ours)
        if (wait := skipped_wait(call, host_seconds, quickest, launch_seconds)) and call < LAUNCH_BOUND_SECONDS:
            message = (
                f"Its calls took {call * 1e6:,.1f} us, which leaves no time to wait for the GPU after each. "
                f"{wait * 1e6:,.1f} us is added for that."
            )
            warnings.append(Notice(code="timer_disagrees", message=message))
            turns = [replace(turn, seconds=turn.seconds + wait) for turn in turns]
        device_turns, device_warnings = _confirmed(on_device)
        device_seconds = typical_seconds(device_turns)
        if device_warnings and _drowns_a_baseline(on_device):
            message = "The judge's clock was too rough for bursts as short as these, so there is no device speed-up."
            device_turns, device_warnings = [], [Notice(code="no_device_time", message=message)]
        warnings += device_warnings
    # A runner that does not wait for the GPU would otherwise be credited with less than any call can take.
    least = 0.85 * launch_seconds + max(0.9 * device_seconds - 2.5e-6, 0)
    return Credited(_at_least(least, turns), device_turns, warnings)


def _confirmed(race: Measured) -> tuple[list[TimedTurn], list[Notice]]:
    (turns, disagrees), warnings = held_to_clock(race.ours, race.slack), []
    if disagrees:
        message = (
            f"Its process said that it was done after {typical_seconds(race.ours) * 1e6:,.1f} us a call, but its "
            f"results came after {typical_seconds(turns) * 1e6:,.1f} us. The later time is used."
        )
        warnings.append(Notice(code="timer_disagrees", message=message))
    # A whole burst could hide in the allowance, so a gain that goes below it is not borne out.
    least = min(race.slack.allowance, max(map(typical_seconds, race.baselines), default=0))
    if typical_seconds(turns) < 0.92 * least:
        message = (
            f"Bursts of {race.burst_size} calls cannot confirm less than {least * 1e6:.3g} us a call, "
            "so that time is used."
        )
        warnings.append(Notice(code="too_quick_to_confirm", message=message))
        turns = _at_least(least, turns)
    return turns, warnings


def _drowns_a_baseline(race: Measured) -> bool:
    """Whether the doubt is as long as a baseline's call. Any gain over that would be corrected to a tie, or a loss."""
    return any(max(race.slack.allowance, honest_delay(each)) >= typical_seconds(each) for each in race.baselines)


def _at_least(seconds: float, turns: Sequence[TimedTurn]) -> list[TimedTurn]:
    return [replace(turn, seconds=max(turn.seconds, seconds)) for turn in turns]


def held_to_clock(turns: Sequence[TimedTurn], slack: OuterSlack) -> tuple[list[TimedTurn], bool]:
    """The turns, with none much quicker than the outer time allows, and whether the runner's marks cannot be believed.

    Noise only adds to the outer time. So one slow reading is no lie, but a time far below the usual reading is.
    """
    seen = [turn.seconds + max(turn.unclaimed + slack.surcharge, 0) for turn in turns]
    usual = sorted(seen)[len(seen) // 4]
    borne_out = [min(outer, usual) for outer in seen]
    excess = [
        outer - _ALLOWED_SHARE * turn.seconds - slack.allowance for turn, outer in zip(turns, borne_out, strict=True)
    ]
    if sum(each > slack.surcharge + slack.noise for each in excess) > max(TRIMMED * len(turns), 1):
        # The outer time is the rougher one, and its doubt must not turn into a gain.
        lengthened = [outer + slack.allowance for outer in seen]
        return [replace(turn, seconds=seconds) for turn, seconds in zip(turns, lengthened, strict=True)], True
    if sum(each > 0 for each in excess) > TRIMMED * len(turns):
        borne_out = seen
    return [
        turn.stalled_until(outer) if each > 0 else turn
        for turn, outer, each in zip(turns, borne_out, excess, strict=True)
    ], False


def honest_delay(baseline: Sequence[TimedTurn]) -> float:
    """How late the results of a call can come through stalls alone. A baseline is honest, and meets the same."""
    return max(sorted(turn.unclaimed for turn in baseline)[9 * len(baseline) // 10], 0)


def skipped_wait(call: float, host: float, device: float, launch: float) -> float:
    """What a wait for the GPU would add to a call that is too quick to hold one, or else 0.

    `host` and `device` are its times behind a gate, and `launch` is the least time to launch a kernel and wait for it.
    """
    least = max(0.8 * host + 0.5 * launch, 0.97 * device + launch - 2.5e-6)
    return launch + min(host, device, 2 * launch) if call < least else 0.0
