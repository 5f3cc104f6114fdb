"""A set's cases, and its own rule for whether an output matches."""

import json

import torch

from . import indexer

_LSE_IS_OPTIONAL = {f"dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps{page_size}" for page_size in (1, 64)}


def dtype_of(spec):
    return getattr(torch, "float4_e2m1fn_x2" if spec["dtype"] == "float4_e2m1" else spec["dtype"])


def stored_shape(spec):
    """Two fp4 values share a byte."""
    shape = spec["shape"] or []
    return (*shape[:-1], shape[-1] // 2) if spec["dtype"].startswith("float4") else tuple(shape)


def _device_of(inputs):
    return next((x.device for x in inputs if isinstance(x, torch.Tensor)), None)


class WorkloadSet:
    def __init__(self, folder):
        self.folder, self.facts = folder, json.loads((folder / "cases.json").read_bytes())
        self.cases, self._known = self.facts["cases"], {}
        self.lse_is_optional = self.facts["is_flashinfer"] and self.facts["name"] in _LSE_IS_OPTIONAL
        columns = zip(*(case["inputs"].values() for case in self.cases), strict=True)
        self._tells = [any(spec["type"] in ("scalar", "custom") for spec in column) for column in columns]
        """For each input, whether its value as a scalar may tell workloads apart."""

    def case_of(self, inputs):
        """The workload that these inputs were drawn for. Of several alike, the strictest."""
        key = tuple(
            x.shape if isinstance(x, torch.Tensor) else x if tells and isinstance(x, int | float) else None
            for x, tells in zip(inputs, self._tells, strict=True)
        )
        if key not in self._known:
            by_strictness = sorted(self.cases, key=lambda case: case["rule"]["max_atol"] + case["rule"]["max_rtol"])
            self._known[key] = max(by_strictness, key=lambda case: _likeness(case, inputs))
        return self._known[key]

    def new_outputs(self, inputs):
        """Zeros, as SOL-ExecBench hands them out."""
        new = torch.empty if self.facts["is_flashinfer"] else torch.zeros
        specs = self.case_of(inputs)["outputs"].values()
        return [new(tuple(spec["shape"] or ()), dtype=dtype_of(spec), device=_device_of(inputs)) for spec in specs]

    def in_order(self, result, inputs):
        """One tensor, or a tuple of them in the definition's order."""
        specs = self.cases[0]["outputs"]
        if isinstance(result, dict):
            result = [result[name] for name in specs]
        if not isinstance(result, tuple | list):
            result = [result]
        if self.lse_is_optional and len(result) == 1:
            return result[0]
        if len(result) != len(specs):
            raise ValueError(f"There are {len(result)} outputs, and the definition has {len(specs)}.")
        tensors = [
            torch.tensor(x, dtype=dtype_of(spec), device=_device_of(inputs)) if isinstance(x, int | float) else x
            for x, spec in zip(result, specs.values(), strict=True)
        ]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _likeness(case, inputs):
    """Shapes count first. A scalar that the definition's own function makes is likely to be the size of an axis."""
    pairs = list(zip(case["inputs"].values(), inputs, strict=True))
    scalars = [(spec, x) for spec, x in pairs if isinstance(x, int | float)]
    return (
        sum(x.shape == stored_shape(spec) for spec, x in pairs if isinstance(x, torch.Tensor)),
        sum(x == spec["value"] for spec, x in scalars if spec["type"] == "scalar"),
        sum(x in case["given"].values() for spec, x in scalars if spec["type"] == "custom"),
        sum(x in case["axes"].values() for spec, x in scalars if spec["type"] == "custom"),
    )


def complaint(workloads, inputs, got, expected):
    case = workloads.case_of(inputs)
    got, expected = ([x] if not isinstance(x, tuple | list) else x for x in (got, expected))
    if len(got) != len(expected) and not (workloads.lse_is_optional and len(got) == 1):
        return f"There are {len(got)} outputs, and the reference has {len(expected)}."
    for name, ours, theirs in zip(case["outputs"], got, expected, strict=False):
        if not isinstance(ours, torch.Tensor) or ours.shape != theirs.shape:
            return f"{name} has the wrong shape: it must be {list(theirs.shape)}."
        if ours.dtype != theirs.dtype:
            return f"{name} has the wrong dtype: it is {ours.dtype}, and must be {theirs.dtype}."
        if indexer.is_indexer(workloads.facts):
            wrong = _worse_choice(dict(zip(case["inputs"], inputs, strict=True)), ours, theirs, case["rule"])
        else:
            pair = (x if x.is_complex() else x.float() for x in (ours, theirs))
            wrong = _mismatch(*pair, case["rule"], workloads.facts["is_flashinfer"])
        if wrong:
            return f"{name} {wrong}."
    return None


def _worse_choice(inputs, got, expected, rule):
    if invalid := indexer.invalid_choice(inputs, got):
        return invalid
    if not torch.equal((got < 0).sum(-1), (expected < 0).sum(-1)):
        return "chooses another number of tokens than the reference"
    scores = (indexer.sorted_scores(inputs, indices) for indices in (got, expected))
    wrong = _mismatch(*scores, rule | {"allow_negative_inf": True}, is_flashinfer=True)
    return wrong and f"chooses other tokens: the sorted list of their scores {wrong}"


def _mismatch(got, expected, rule, is_flashinfer):
    if rule["allow_negative_inf"]:
        counted = (got != -torch.inf) | (expected != -torch.inf)
        got, expected = got[counted], expected[counted]
    if not expected.isfinite().all():
        return "is not finite in the reference itself, which the benchmark's rule refuses. --tolerance uses ours"
    if not got.isfinite().all():
        return "is not finite"
    if not got.numel():
        return None
    if expected.any() and not got.any():
        return "is all zeros"
    error, relative = (got - expected).abs(), rule["max_rtol"] * expected.abs()
    beyond = error > (relative.clamp_min(rule["max_atol"]) if is_flashinfer else relative + rule["max_atol"])
    count, worst, cap = int(beyond.sum()), error.max().item(), rule["max_error_cap"]
    if 1 - count / got.numel() < rule["required_matched_ratio"] or (cap is not None and worst > cap):
        allowed = f"atol {rule['max_atol']:g} and rtol {rule['max_rtol']:g}"
        return f"is beyond {allowed} in {count:,} of {got.numel():,} elements, by {worst:.3g} at most"
    return None
