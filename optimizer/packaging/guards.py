"""Makes a kernel's guards from its verdicts. Only what held is served."""

import re
from collections.abc import Collection, Sequence
from typing import Any, get_args

from kernelloop.errors import ProblemError

from ...runtime.manifest import CallGuard, Property, SizeRange
from ...sandbox.options import GuardedRisk
from ...sandbox.verdict import CoverageStatus, CoveredProperty, Notice, UnguardedUse, Verdict, VerifiedCall


def unguarded_risks(verdict: Verdict, accept: Collection[str] = ()) -> list[Notice]:
    """The faults that no guard can see."""
    guarded = set(get_args(GuardedRisk))
    if verdict.failed_properties & {*get_args(UnguardedUse)}:
        guarded.remove("fragile_backward")
    return [risk for risk in verdict.risks if risk.code not in (*guarded, *accept)]


def guards_of(
    verdicts: Sequence[Verdict], recording: dict[str, Any] | None, accept: Collection[str]
) -> tuple[list[Any], list[CallGuard]]:
    """The verified modules, and a guard for each kind of call. `verdicts` are on one source, in several precisions."""
    modules, guards = [], []
    for verdict in verdicts:
        assert verdict.verified and verdict.options
        accepted = {*accept, *verdict.options.accept_warnings} & {each.code for each in verdict.warnings}
        needs_values = accepted.isdisjoint({"narrow_domain", "loose_bound", "not_probed"})
        for calls, sizes in _kinds(verdict, recording):
            findings = [verdict.coverage[call.case] for call in calls]
            held: list[Property] = [x for x in get_args(Property) if all(each[x] == "held" for each in findings)]
            if "gradients" in held and not all(_suits_training(each, accepted) for each in findings):
                held.remove("gradients")
            if "values" in held or not needs_values:
                numbers = sorted({len(modules) + number for call in calls for number in call.modules})
                guards.append(
                    CallGuard(
                        modules=numbers,
                        init=calls[0].init,
                        precision=verdict.options.precision,
                        form=calls[0].form,
                        sizes=sizes,
                        held=held,
                        draws=any(call.draws for call in calls),
                    )
                )
        modules += verdict.verified.modules
    if not guards:
        message = "It was never tried on other values than the declared ones, so it would serve no call."
        raise ProblemError(f"{message} Judge it with a longer --timeout, or pass --accept not_probed.", "not_probed")
    return modules, guards


def call_text(guard: CallGuard) -> str:
    """Such as `input[0]: float32[1 to 8, 64]; input[1]: 3`."""

    def size_text(rule: SizeRange) -> str:
        return str(rule["low"]) if rule["low"] == rule["high"] else f"{rule['low']} to {rule['high']}"

    def argument_text(path: str, form: str) -> str:
        if path in guard["sizes"]:
            return size_text(guard["sizes"][path])
        shape = ", ".join(size_text(rule) for name, rule in guard["sizes"].items() if name.rpartition("#")[0] == path)
        return re.sub(r" on \w+ with \d+ dimensions", f"[{shape}]", form)

    return "; ".join(f"{path}: {argument_text(path, form)}" for path, form in guard["form"].items()) or "no arguments"


def _suits_training(found: dict[CoveredProperty, CoverageStatus], accepted: Collection[str]) -> bool:
    """Whether every use that may follow a call with gradients held, or its warning was accepted."""
    warnings = {"failed": "fragile_backward", "untested": "not_probed"}
    statuses = {found.get(use, "untested") for use in get_args(UnguardedUse)}
    return all(warnings[status] in accepted for status in statuses - {"held"})


def _kinds(verdict: Verdict, recording: dict[str, Any] | None) -> list[tuple[list[VerifiedCall], dict[str, SizeRange]]]:
    """Recorded calls of one kind share its ranges, if sizes between theirs held. Any other case stands alone."""
    assert verdict.verified
    by_kind: dict[int | None, list[VerifiedCall]] = {}
    for call in verdict.verified.calls:
        named = re.fullmatch(r"call=(\w+)", call.case)
        recorded = recording["calls"].get(named[1]) if recording and named else None
        by_kind.setdefault(recorded["kind"] if recorded else None, []).append(call)
    kinds = []
    for kind, calls in by_kind.items():
        rules = recording["kinds"][kind]["sizes"] if recording and kind is not None else None
        are_alike = rules is not None and all((x.form, len(x.sizes)) == (calls[0].form, len(rules)) for x in calls)
        is_one_size = all(call.sizes == calls[0].sizes for call in calls)
        if rules and are_alike and all(verdict.coverage[call.case]["sizes"] == "held" for call in calls):
            names = [*calls[0].sizes]
            tied = (rule | {"sum_of": [names[at] for at in rule["sum_of"]]} for rule in rules)
            kinds.append((calls, dict(zip(names, tied, strict=True))))
        elif are_alike and is_one_size:
            kinds.append((calls, _exactly(calls[0])))
        else:
            kinds += [([call], _exactly(call)) for call in calls]
    return kinds


def _exactly(call: VerifiedCall) -> dict[str, SizeRange]:
    return {name: SizeRange(low=size, high=size, sum_of=[]) for name, size in call.sizes.items()}
