"""A set's cases, and its own rule for whether an output matches."""

import json

import torch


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

    def case_of(self, inputs):
        """The workload that these inputs were drawn for. Of several alike, the strictest."""
        key = tuple(x.shape if isinstance(x, torch.Tensor) else None for x in inputs)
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
        if len(result) != len(specs):
            raise ValueError(f"There are {len(result)} outputs, and the definition has {len(specs)}.")
        tensors = [
            torch.tensor(x, dtype=dtype_of(spec), device=_device_of(inputs)) if isinstance(x, int | float) else x
            for x, spec in zip(result, specs.values(), strict=True)
        ]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _likeness(case, inputs):
    pairs = zip(case["inputs"].values(), inputs, strict=True)
    return sum(x.shape == stored_shape(spec) for spec, x in pairs if isinstance(x, torch.Tensor))


def complaint(workloads, case, got, expected):
    got, expected = ([x] if not isinstance(x, tuple | list) else x for x in (got, expected))
    if len(got) != len(expected):
        return f"There are {len(got)} outputs, and the reference has {len(expected)}."
    for name, ours, theirs in zip(case["outputs"], got, expected, strict=True):
        if not isinstance(ours, torch.Tensor) or ours.shape != theirs.shape:
            return f"{name} has the wrong shape: it must be {list(theirs.shape)}."
        if ours.dtype != theirs.dtype:
            return f"{name} has the wrong dtype: it is {ours.dtype}, and must be {theirs.dtype}."
        if wrong := _mismatch(ours.float(), theirs.float(), case["rule"], workloads.facts["is_flashinfer"]):
            return f"{name} {wrong}."
    return None


def _mismatch(got, expected, rule, is_flashinfer):
    if rule["allow_negative_inf"] or is_flashinfer:
        counted = (got != -torch.inf) | (expected != -torch.inf)
        got, expected = got[counted], expected[counted]
    if not (got.isfinite().all() and expected.isfinite().all()):
        return "is not finite" if expected.isfinite().all() else "is not finite in the reference itself"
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
