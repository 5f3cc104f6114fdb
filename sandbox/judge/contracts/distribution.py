"""Each output is a plausible draw for its input. `checks/distribution.py` compares many of them."""

import torch

from ....problems.compare.native import NativeResult
from ....problems.rng import distribution
from ..calls import Answer, Call
from ..faults import Rejected
from .base import Contract

_PLAUSIBILITY_SAMPLES = 16


class DistributionContract(Contract):
    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        assert native
        got = self._of_right_form(call, native, answer, values=False)
        choice = self.context.next_seed("thinning")
        samples: dict[str, list[torch.Tensor]] = {path: [] for path in got}
        for _ in range(_PLAUSIBILITY_SAMPLES):
            native = self.reference.run(Call(call.inputs, self.context.next_seed("samples")))
            for path, kept in samples.items():
                kept.append(distribution.thinned(native.tensors[path], choice))
        for path, kept in samples.items():
            if not distribution.is_plausible(distribution.thinned(got[path], choice), torch.stack(kept)):
                message = (
                    f"{path} is not a plausible draw for its input: its distance from the reference's mean is far "
                    "from that of the reference's own samples. Check the arithmetic and the scale of the noise."
                )
                raise Rejected("incorrect", "wrong_distribution", message)
