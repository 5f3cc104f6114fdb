"""A plan says how a whole model is run: with which kernels, compiled how, and whether from CUDA graphs."""

from typing import Literal, cast

from kernelloop.record import Record

from ..sandbox.times import Speedup

CompileMode = Literal["default", "cpp_wrapper", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Part = Literal["kernels", "Inductor", "CUDA graphs"]

_PLAINER_MODES: dict[CompileMode | None, CompileMode] = {
    "cpp_wrapper": "default",
    "max-autotune-no-cudagraphs": "default",
    "max-autotune": "reduce-overhead",
}
_WITH_TORCHS_GRAPHS = ("reduce-overhead", "max-autotune")


class Plan(Record):
    """With nothing set, it is the plain model."""

    kernels: tuple[str, ...] = ()
    """The names of the targets."""
    compile_mode: CompileMode | None = None
    cuda_graphs: bool = False
    """Ours, around each call of the model."""
    fixed_caches: bool = False
    """A step with a growing cache is made with a static one, so that it can be replayed."""

    def __hash__(self) -> int:
        return hash((*vars(self).values(),))

    @property
    def name(self) -> str:
        names = {"Inductor": f"torch.compile {self.compile_mode}"}
        return " + ".join(names.get(part, part) for part in self.parts) or "eager"

    @property
    def parts(self) -> list[Part]:
        present: dict[Part, object] = {
            "kernels": self.kernels,
            "Inductor": self.compile_mode,
            "CUDA graphs": self.cuda_graphs,
        }
        return [part for part, setting in present.items() if setting]

    @property
    def is_peer(self) -> bool:
        """It is what one line of `torch.compile` gives."""
        return self.parts == ["Inductor"]

    def without(self, part: Part) -> "Plan":
        unset = {
            "kernels": {"kernels": ()},
            "Inductor": {"compile_mode": None},
            "CUDA graphs": {"cuda_graphs": False, "fixed_caches": False},
        }
        return self.model_copy(update=unset[part])

    def plainer(self, device: str) -> "Plan | None":
        """The same in a mode that compiles sooner, and whose time shows about what this one can reach."""
        mode = _PLAINER_MODES.get(self.compile_mode)
        return mode and self.model_copy(update={"compile_mode": mode if device == "cuda" else "default"})


class PlanResult(Record):
    name: str
    seconds: float | None = None
    """Of one run. Null if it was not timed."""
    reason: str
    """Why it won, lost or was not timed, or what it waits for."""
    speedup: Speedup | None = None
    """Over eager, in the same race."""
    plan: Plan


def graph_plan(device: str, *, has_steps: bool) -> Plan | None:
    return Plan(cuda_graphs=True, fixed_caches=has_steps) if device == "cuda" else None


def compiled_plans(device: str, *, has_steps: bool, is_bound_by_launching: bool) -> list[Plan]:
    """Those without kernels, by falling gain for their cost."""
    if (graphs := graph_plan(device, has_steps=has_steps)) is None:
        modes = ["default", *(["cpp_wrapper"] if is_bound_by_launching else []), "max-autotune"]
        return [Plan.model_validate({"compile_mode": mode}) for mode in modes]
    tuned = "max-autotune-no-cudagraphs"
    return [
        graphs.model_copy(update={"compile_mode": "default"}),
        Plan(compile_mode="default"),
        Plan(compile_mode="reduce-overhead"),
        graphs.model_copy(update={"compile_mode": tuned}),
        Plan(compile_mode="max-autotune"),
        *([Plan(compile_mode=tuned)] if has_steps else []),
    ]


def obstacle_to(plan: Plan, device: str, *, has_steps: bool) -> str | None:
    """Why it need not be tried."""
    if device == "cuda" and has_steps and plan.compile_mode in _WITH_TORCHS_GRAPHS:
        return "torch's own CUDA graphs cannot hold a growing cache."
    return None


def sources_of_gain(winner: Plan, speedups: dict[Plan, Speedup]) -> dict[Part, Speedup]:
    """Factors whose product is the winner's gain. Each compares two timed plans that differ in one part.

    Parts whose own plan was not timed are left out. `speedups` are over eager.
    """
    found: dict[Part, Speedup] = {}
    known, plan = speedups | {Plan(): Speedup(ratio=1, low=1, high=1)}, winner
    while removable := [part for part in plan.parts if plan.without(part) in known]:
        simpler = plan.without(part := cast(Part, removable[0]))
        found[part], plan = quotient(known[plan], known[simpler]), simpler
    return found


def quotient(one: Speedup, other: Speedup) -> Speedup:
    """Of two that were measured over the same baseline, in different races."""
    ends = (one.ratio / other.ratio, one.low / other.high, one.high / other.low)
    ratio, low, high = (float(f"{each:.5g}") for each in ends)
    return Speedup(ratio=ratio, low=low, high=high)
