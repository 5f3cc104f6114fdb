"""A plan says how a whole model is run: with which kernels, compiled how, and whether from CUDA graphs."""

from typing import Literal, cast

from kernelloop.record import Record

from ..sandbox.times import Speedup
from .workload.messages import Survey

CompileMode = Literal["default", "cpp_wrapper", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Part = Literal["kernels", "loss head", "Inductor", "channels last", "CUDA graphs"]

_PLAINER_MODES: dict[CompileMode | None, CompileMode] = {
    "cpp_wrapper": "default",
    "max-autotune-no-cudagraphs": "default",
    "max-autotune": "reduce-overhead",
}
_WITH_TORCHS_GRAPHS: tuple[CompileMode, ...] = ("reduce-overhead", "max-autotune")


class Plan(Record):
    """With nothing set, it is the plain model."""

    kernels: tuple[str, ...] = ()
    """The names of the targets."""
    compile_mode: CompileMode | None = None
    cuda_graphs: bool = False
    """Ours, around each call of the model."""
    fixed_caches: bool = False
    """A step with a growing cache is made with a static one, so that it can be replayed."""
    channels_last: bool = False
    """The model gets its images in that memory format."""
    loss_head: bool = False
    """The loss of a training step is made from a few rows of logits at a time."""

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
            "loss head": self.loss_head,
            "Inductor": self.compile_mode,
            "channels last": self.channels_last,
            "CUDA graphs": self.cuda_graphs,
        }
        return [part for part, setting in present.items() if setting]

    @property
    def complexity(self) -> int:
        """Its parts. Autotuning counts as one, since it takes minutes wherever the package is compiled anew."""
        return len(self.parts) + (self.compile_mode or "").startswith("max-autotune")

    @property
    def is_peer(self) -> bool:
        """It is what one line of `torch.compile` gives."""
        return self.parts == ["Inductor"]

    def without(self, part: Part) -> "Plan":
        unset = {
            "kernels": {"kernels": ()},
            "loss head": {"loss_head": False},
            "Inductor": {"compile_mode": None},
            "channels last": {"channels_last": False},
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
    """Of one run: eager's latest time, divided by `speedup`. Null if it was not timed."""
    reason: str
    """Why it won, lost or was not timed, or what it waits for."""
    speedup: Speedup | None = None
    """Over eager, in the same race."""
    peak_bytes: int | None = None
    """For training."""
    plan: Plan


def on_one_scale(results: list[PlanResult]) -> list[PlanResult]:
    """The machine's speed drifts between races, so a loser's own time may be shorter than the winner's."""
    eager = next((each.seconds for each in results if each.plan == Plan()), None)
    return [x.model_copy(update={"seconds": eager / x.speedup.ratio}) if eager and x.speedup else x for x in results]


def quick_plans(device: str, survey: Survey) -> list[Plan]:
    """Those that need neither a compiler nor a search. The plainest comes first."""
    if survey.trains:
        return [Plan(loss_head=True)] * any(entry.loss_head for entry in survey.entries)
    graphs = Plan(cuda_graphs=True, fixed_caches=survey.has_steps)
    reordered = [graphs.model_copy(update={"channels_last": True})] * survey.has_images
    return [graphs, *reordered] if device == "cuda" else []


def compiled_plans(device: str, survey: Survey, *, is_bound_by_launching: bool) -> list[Plan]:
    """Those without kernels, by falling gain for their cost."""
    tuned: CompileMode = "max-autotune-no-cudagraphs" if device == "cuda" else "max-autotune"
    plain: list[CompileMode] = ["default", *(_WITH_TORCHS_GRAPHS if device == "cuda" else [tuned])]
    if device == "cuda" and survey.has_steps:
        plain.append(tuned)
    if device == "cpu" and is_bound_by_launching:
        plain.insert(1, "cpp_wrapper")
    plans = [Plan(compile_mode=mode) for mode in plain]
    for quick in quick_plans(device, survey)[:1]:  # Inductor chooses the memory format itself.
        plans.insert(0, quick.model_copy(update={"compile_mode": "default"}))
        if device == "cuda" and survey.trains:
            plans.insert(0, quick.model_copy(update={"compile_mode": "reduce-overhead"}))
        if device == "cuda":
            plans.append(quick.model_copy(update={"compile_mode": "max-autotune" if survey.trains else tuned}))
    if device == "cuda" and survey.trains:  # Without graphs, a step is seldom the fastest.
        plans.sort(key=lambda plan: plan.compile_mode != "reduce-overhead")
    return plans


def obstacle_to(plan: Plan, device: str, survey: Survey) -> str | None:
    """Why it is not tried."""
    if plan.fixed_caches and survey.fixed_cache_fault:
        return f"A graph needs a fixed cache, on which the model goes wrong: {survey.fixed_cache_fault}."
    if device != "cuda" or plan.compile_mode not in _WITH_TORCHS_GRAPHS:
        return None
    return "torch's own CUDA graphs cannot hold a growing cache." if survey.has_steps else None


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
