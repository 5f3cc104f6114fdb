"""Records what a verdict covers: the modules and calls that were checked, and what held for each case."""

from typing import get_args

from ...problems.task import Case, Model
from ...runtime.guards.calls import Signature, parts_of, signature_of
from ...runtime.guards.modules import code_of, describe_module, modules_of, settings_in
from ...runtime.manifest import ModuleDescription, Property
from ..verdict import AutogradUse, CoverageStatus, CoveredProperty, Verified, VerifiedCall
from .calls import Call
from .pair import ModelPair


class CoverageLog:
    def __init__(self, pair: ModelPair) -> None:
        self._pair, self._task = pair, pair.context.task
        names = get_args(Property) + (get_args(AutogradUse) if self._task.has_gradients else ())
        untested: dict[CoveredProperty, CoverageStatus] = dict.fromkeys(names, "untested")
        self.findings = {case.name: dict(untested) for case in self._task.cases}
        self._modules: list[ModuleDescription] = []
        self._calls: list[VerifiedCall] = []

    @property
    def verified(self) -> Verified:
        modules, tf32 = [*map(dict, self._modules)], self._pair.reference.had_default_tf32
        return Verified(modules=modules, calls=self._calls, stateful=self._pair.stateful, default_tf32=tf32)

    def record(self, case: Case, name: CoveredProperty, finding: CoverageStatus) -> None:
        self.findings[case.name][name] = finding

    def note_checked(self, call: Call) -> None:
        """The pair's case has passed its checks, and this was one of its calls."""
        pair, case, signature = self._pair, self._pair.case, self._signature_of(call)
        # A module may fill a cache of its own in its first call, and is the same module before and after.
        models = (pair.context.pristine_reference(case, None), pair.reference.oracle.model)
        modules = [*dict.fromkeys(map(self._number_of, models))]
        draws = pair.memory.draws or not pair.contract.needs_reference
        facts = {"form": signature.form, "sizes": signature.sizes, "modules": modules, "draws": draws}
        self._calls.append(VerifiedCall(case=case.name, init=case.init, **facts))
        self.record(case, "gradients" if self._task.has_gradients else "inference", "held")
        if not self._depends_on_mode():
            self.record(case, "mode", "held")

    def note_random_shape(self, call: Call) -> None:
        """It has passed. That counts for the cases that differ from it only in their sizes."""
        number = self._number_of(self._pair.context.pristine_reference(self._pair.case, None))
        form = self._signature_of(call).form
        for known in self._calls:
            if number in known.modules and known.form == form:
                self.findings[known.case]["sizes"] = "held"

    def _depends_on_mode(self) -> bool:
        """Whether the reference reads `training`. If it never does, a verdict in one mode holds in both."""
        modules = modules_of(self._task.users_module(self._pair.reference.oracle.model)).values()
        was_run = self._pair.contract.needs_reference or self._pair.stateful
        is_named = any("training" in code_of(module).names for module in modules)
        if modules and not was_run and not is_named:
            self._pair.reference.run(self._pair.context.new_call(self._pair.case, "mode"))
        return is_named or self._pair.memory.reads_mode

    def _number_of(self, reference: Model) -> int:
        described = describe_module(self._task.users_module(reference), self._task.index_names)
        if described not in self._modules:
            self._modules.append(described)
        return self._modules.index(described)

    def _signature_of(self, call: Call) -> Signature:
        names, module = self._task.index_names, self._task.users_module(self._pair.reference.oracle.model)
        args, kwargs = self._task.users_arguments(call.inputs)
        return signature_of(parts_of(args, kwargs, settings_in(module)[names[0]] if names else None))  # pyright: ignore
