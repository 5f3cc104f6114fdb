"""Says whether the random draws are why a candidate's output differs, and how."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from ..findings import Draw
from ..tensors.seeds import GeneratorState
from .noise_plans import NoisePlan, plans
from .patterns import amounts, first_difference, pattern_text

FUSING_HINT = (
    "To draw torch's own numbers inside a kernel, with no extra launches, "
    "use <kernelloop/rng.cuh> (Triton: import kernelloop_rng)."
)


@dataclass(frozen=True)
class Stream:
    """What one call did with the generators."""

    draws: list[Draw]
    before: GeneratorState
    after: GeneratorState

    @property
    def advanced(self) -> bool:
        return self.before != self.after


@dataclass(frozen=True)
class DrawFinding:
    code: str | None
    """None where the draws are not shown to be the cause."""
    message: str
    suggestion: str | None = None


def diagnose_draws(
    reference: Stream, candidate: Stream, source: str, *, output_is_right: bool, replay: Callable[[NoisePlan], bool]
) -> DrawFinding:
    """`replay` runs the candidate on a plan's noise, and says whether its output is then right."""
    if candidate.after.seed != candidate.before.seed:
        return DrawFinding(
            "rng_reseeded",
            f"The candidate reseeds torch's generator (to {candidate.after.seed}), so every call draws the same "
            "numbers. Remove the call to manual_seed: the caller seeds it.",
        )
    if candidate.advanced and not candidate.draws:
        return _drawn_out_of_sight(reference, candidate, output_is_right)
    both = both_patterns(reference.draws, candidate.draws)
    if finding := _other_source(reference.draws, candidate.draws, both) or _other_amounts(reference, candidate, both):
        return finding
    if output_is_right:
        return _other_state(reference, candidate, both)

    guesses = plans(reference.draws, candidate.draws, source)
    if working := next((plan for plan in guesses if replay(plan)), None):
        return _other_order(working, both)
    if first_difference(reference.draws, candidate.draws) is None:
        same = f"Both draw {pattern_text(reference.draws)} from the same stream"
        return DrawFinding(None, f"The randomness is not the cause. {same}, so look at the arithmetic.")
    why = (
        "The output stayed wrong when the reference's noise was replayed through the candidate in "
        f"{len(guesses)} layouts, so the arithmetic is probably wrong as well; replay cannot decide."
        if guesses
        else "These draws cannot be replayed, so replay cannot decide whether the arithmetic is right."
    )
    return DrawFinding(None, f"The draws differ too.\n{both}\n{why}")


def both_patterns(reference: list[Draw], candidate: list[Draw]) -> str:
    lines = [f"  reference: {pattern_text(reference)}", f"  candidate: {pattern_text(candidate)}"]
    return "\n".join([*lines, first_difference(reference, candidate) or "The calls are equal, but not their use."])


def _other_order(plan: NoisePlan, both: str) -> DrawFinding:
    where = f" at line {', '.join(map(str, plan.lines))}" if plan.lines else ""
    names = ", ".join(f"`{name}`" for name in plan.new_names)
    advice = (
        f"Draw like this first, and use {names} in place of the random calls{where}."
        if names
        else f"In place of the draws{where}, use this."
    )
    rows = " In a loop, use row i for the i-th draw." if any(row is not None for _, row in plan.noise) else ""
    return DrawFinding(
        "rng_order",
        "The arithmetic is right: on the reference's noise, the output matches. Only the order of the draws differs.\n"
        f"{both}\n{advice}{rows}\n{textwrap.indent(plan.code, '    ')}\n{FUSING_HINT}",
        plan.code,
    )


def _drawn_out_of_sight(reference: Stream, candidate: Stream, output_is_right: bool) -> DrawFinding:
    wanted = f"  reference: {pattern_text(reference.draws)}"
    if candidate.after != reference.after:
        finding = _other_state(reference, candidate, wanted)
        if output_is_right:
            return finding
        return DrawFinding("rng_state", f"The output is wrong, and it draws another amount. {finding.message}")
    return DrawFinding(
        None,
        "The candidate draws inside a kernel or a graph, and advances the generator as far as the reference does. "
        f"Replay cannot decide whether the arithmetic or the place of each draw is wrong.\n{wanted}",
    )


def _other_source(reference: list[Draw], candidate: list[Draw], both: str) -> DrawFinding | None:
    for draw in candidate:
        where = f"The draw at line {draw.line}" if draw.line else "A draw"
        if draw.generator not in {other.generator for other in reference} and draw.generator == "own":
            return DrawFinding(
                "rng_generator",
                f"{where} uses a torch.Generator of its own. The reference uses torch's default one: "
                "leave out `generator=`.",
            )
        if reference and draw.device not in {other.device for other in reference}:
            return DrawFinding(
                "rng_device",
                f"{where} is made on {draw.device}, and the reference draws on {reference[0].device}. Each device "
                f'has its own stream: draw with device="{reference[0].device}".\n{both}',
            )
    return None


def _other_amounts(reference: Stream, candidate: Stream, both: str) -> DrawFinding | None:
    wanted, drawn = amounts(reference.draws), amounts(candidate.draws)
    missing, extra = wanted - drawn, drawn - wanted
    if missing and extra:
        return DrawFinding(
            "rng_distribution",
            f"The candidate draws from another distribution: {', '.join(extra)} where the reference draws "
            f"{', '.join(missing)}. Make the same calls as the reference, since one cannot be derived from another "
            f"bit for bit.\n{both}",
        )
    if not missing and not extra:
        return None
    code, relation = ("rng_missing", "fewer") if missing else ("rng_extra", "more")
    counts = " and ".join(f"{count:,} {relation} {name}" for name, count in (missing or extra).items())
    return DrawFinding(code, f"The candidate draws {counts} numbers than the reference.\n{both}\n{FUSING_HINT}")


def _other_state(reference: Stream, candidate: Stream, detail: str) -> DrawFinding:
    ours, theirs = reference.after.cuda_offset, candidate.after.cuda_offset
    offsets = f" (Philox offset {theirs}, where the reference leaves {ours})" if ours != theirs else ""
    return DrawFinding(
        "rng_state",
        f"The candidate leaves the generator in another state than the reference does{offsets}, so every later "
        f"draw in the program would change. Advance it by exactly the reference's draws.\n{detail}\n{FUSING_HINT}",
    )
