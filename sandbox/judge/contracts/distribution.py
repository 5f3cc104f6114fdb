"""Each output is a plausible draw for its input. `checks/distribution.py` compares many of them."""

import torch

from ....problems.compare.native import NativeResult
from ....problems.rng import distribution
from ....runtime.tensors.compare import EXACT, Bound
from ....runtime.tensors.kinds import is_wide_float
from ..calls import Answer, Call
from ..faults import Rejected
from .values import ValuesContract

_PLAUSIBILITY_SAMPLES = 16


class DistributionContract(ValuesContract):
    """A call in which the reference draws nothing is judged by its values."""

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        assert native
        if not self.reference.has_drawn(call, native):
            return super().rule(call, native, answer)
        got = self._of_right_form(call, native, answer, values=False)
        choice = self.context.next_seed("thinning")
        samples: dict[str, list[torch.Tensor]] = {path: [] for path in got}
        for _ in range(_PLAUSIBILITY_SAMPLES):
            native = self.reference.run(call := Call(call.inputs, self.context.next_seed("samples")))
            for path, kept in samples.items():
                kept.append(distribution.thinned(native.tensors[path], choice))
        bounds = self.fixed_bounds(call, native, samples, choice)
        for path, kept in samples.items():
            outputs = torch.stack([*kept, distribution.thinned(got[path], choice)])
            outputs = distribution.without_rounding(outputs, outputs[: len(kept) // 2], bounds.get(path, EXACT))
            if not distribution.is_plausible(outputs[-1], outputs[:-1]):
                message = (
                    f"{path} is not a plausible draw for its input: its distance from the reference's mean is far "
                    "from that of the reference's own samples. Check the arithmetic and the scale of the noise."
                )
                raise Rejected("incorrect", "wrong_distribution", message)

    def fixed_bounds(
        self, call: Call, native: NativeResult, samples: dict[str, list[torch.Tensor]], choice: int
    ) -> dict[str, Bound]:
        """The bound of each floating-point output's fixed elements, if it has any. `call` is the last sample's."""
        masks = {path: distribution.fixed_elements(torch.stack(kept)) for path, kept in samples.items()}
        masks = {path: x for path, x in masks.items() if is_wide_float(native.tensors[path].dtype) and x.any()}
        oracle, bounds = self.reference.oracle, {}
        precise = (oracle.run_precise(call.inputs, call.seed, native) if masks else None) or {}
        for path, fixed in masks.items():
            rough = samples[path][-1]
            has_truth = path in precise and precise[path].shape == native.tensors[path].shape
            truth = distribution.thinned(precise[path], choice) if has_truth else rough
            bounds[path] = oracle.bound_of_part(path, rough[fixed], truth[fixed], native)
        return bounds
