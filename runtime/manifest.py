"""The contents of a package's `manifest.json`."""

from typing import Any, Literal, TypedDict

MANIFEST = "manifest.json"

Property = Literal["values", "sizes", "live_weights", "streams", "mode", "gradients", "inference"]
"""What a deployment can vary. docs/verdicts.md says how each is tested."""


class SizeRange(TypedDict):
    low: float
    high: float
    sum_of: list[str]
    """The other sizes that it always added up to. If there are any, they decide in place of the range."""


class ModuleDescription(TypedDict):
    """All that must be equal for one verdict to cover two modules."""

    code: str
    """A digest of its classes and their code alone."""
    facts: dict[str, str]
    """Classes, code, settings and the types and shapes of weights, by name."""
    training: str
    """A 0 or 1 for each module inside it."""
    trainable: str
    """A 0 or 1 for each parameter."""


class CallGuard(TypedDict):
    """One kind of call that a kernel serves."""

    modules: list[int]
    """Places in the kernel's `modules`."""
    init: dict[str, Any]
    """What the reference's constructor got."""
    precision: str | None
    form: dict[str, str]
    """Each argument by its path, without its sizes."""
    sizes: dict[str, SizeRange]
    held: list[Property]
    draws: bool
    """Whether the call moves torch's generators."""


class KernelManifest(TypedDict):
    name: str
    folder: str
    """Relative to the package."""
    target_class: str | None
    """For a target of a workload: the name of the class whose instances it serves."""
    format: str
    reference: str
    """The file in `problem/` that holds it."""
    entry: str
    """The kernel's file that is run."""
    entry_class: str
    files: dict[str, str]
    """The SHA-256 of each of the kernel's files, as they were timed."""
    device: str
    copies_weights: bool
    allow_tf32: bool | None
    needs_tf32: bool
    """It was verified only to the accuracy of cuDNN's TF32, which its user did not ask for."""
    rng: str | None
    stateful: bool
    takes_objects: bool
    """Such as a KV cache. It then runs between Inductor's graphs, and not inside one."""
    autocast: str | None
    """The dtype of the autocast that it was verified under."""
    has_test_data: bool
    """Whether `problem/` can make a reference and its inputs."""
    cases: list[list[dict[str, Any]]]
    bounds: dict[str, float]
    """By dtype, the widest absolute bound of the verdict."""
    index_names: list[str]
    """The settings that only number the instances, such as `layer_idx`."""
    indices: list[int] | None
    """The values for which that was shown. None if the recording does not list them."""
    modules: list[ModuleDescription]
    guards: list[CallGuard]


class WarmUpCall(TypedDict):
    arguments: Any
    """An outline, as `warm_up` writes it."""
    autocast: dict[str, str]
    """A dtype by kind of device."""


class EntryManifest(TypedDict):
    """A module that the workload calls from outside the model."""

    path: str
    class_name: str
    modules: list[ModuleDescription]
    """Each state that it was seen in."""
    written: list[str]
    """The attributes that its calls assign, such as a count. They are no settings, and Dynamo guards them itself."""
    forms: list[dict[str, str]]
    warm_up: list[WarmUpCall]
    loss_head: dict[str, str] | None
    """Below it, the paths of the linear layer that feeds its loss (`head`), and of all that comes before (`body`)."""
    generate_loop: str | None
    """A digest of transformers' loop for `generate`, if ours was seen to give the same."""


class PlanManifest(TypedDict):
    """How all that lies around the kernels is run."""

    compile_mode: str | None
    compile_cache: str | None
    """The SHA-256 of what the study compiled."""
    cuda_graphs: bool
    fixed_caches: bool
    channels_last: bool
    loss_head: bool
    entries: list[EntryManifest]


class PackageManifest(TypedDict):
    plan: PlanManifest | None
    """For a whole model. Without one, the package's one kernel stands for the model itself."""
    kernels: list[KernelManifest]
