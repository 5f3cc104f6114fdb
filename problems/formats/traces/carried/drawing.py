"""Inputs, drawn as each benchmark draws them. In SOL-ExecBench an input's name decides its distribution."""

import functools
import math
import re

import torch
from safetensors import safe_open

from . import indexer
from .matching import dtype_of

_WIDE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "g": (-5.0, 0.0), "A_cumsum": (-0.1, 0.0)}


def inputs_of(workloads, case, make_custom):
    custom = None
    if make_custom and any(spec["type"] == "custom" for spec in case["inputs"].values()):
        scalars = {name: spec["value"] for name, spec in case["inputs"].items() if spec["type"] == "scalar"}
        custom = make_custom(case["axes"] | scalars, torch.get_default_device())
    return [
        custom[name] if custom and spec["type"] == "custom" else _input(workloads, name, spec)
        for name, spec in case["inputs"].items()
    ]


def _input(workloads, name, spec):
    if spec["type"] == "scalar":
        return spec["value"]
    if spec["type"] == "safetensors":
        return _stored(workloads.folder / spec["path"].lstrip("/"), spec["tensor_key"]).to(
            torch.get_default_device(), copy=True
        )
    shape, dtype = spec["shape"], dtype_of(spec)
    if shape is None:
        return _plain((), dtype).item()
    if name == indexer.CACHE and indexer.is_indexer(workloads.facts):
        return indexer.random_cache(shape, dtype)
    by_name = not workloads.facts["is_flashinfer"] and dtype in _WIDE
    drawn = _by_name(name, (spec["description"] or "").lower(), shape, dtype) if by_name else None
    drawn = _plain(shape, dtype) if drawn is None else drawn.to(dtype)
    return drawn.softmax(-1) if (workloads.facts["op_type"], name) == ("sampling", "probs") else drawn


@functools.cache
def _stored(path, key):
    with torch.device("cpu"), safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _plain(shape, dtype):
    if dtype in _WIDE:
        return torch.randn(shape, dtype=dtype)
    if dtype == torch.float4_e2m1fn_x2:
        values = torch.randn(shape)
        codes = (torch.bucketize(values.abs(), torch.tensor(_FP4_MIDPOINTS)) + 8 * (values < 0)).to(torch.uint8)
        return (codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape).clamp(-2, 2).to(dtype)
    reach = 128 if dtype == torch.int8 else 1024
    return torch.randint(*((0, 2) if dtype == torch.bool else (-reach, reach)), shape, dtype=dtype)


def _by_name(name, description, shape, dtype):
    """None for a name that says nothing."""
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    says_binary = any(x in description for x in ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked"))
    if found := re.fullmatch(r"(.*norm\d*)_(weight|bias)", name):
        return torch.full(shape, float(found[2] == "weight"))
    if is_square and (
        name in ("attention_mask", "causal_mask") or ("attention mask" in description and "causal" in description)
    ):
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if re.fullmatch("(x|text|aspect_ratio|drop|attention)_mask", name) or (name.endswith("_mask") and says_binary):
        return torch.randint(2, shape)
    if re.fullmatch("(cos|sin)(_cached)?|rope_(cos|sin)", name):
        return (torch.cos if "cos" in name else torch.sin)(torch.randn(shape).clamp(-math.pi, math.pi))
    if re.fullmatch(r"(.*_)?(rstd|std|var)\d*|.*_variance|variance\d*", name):
        return torch.randn(shape).abs() + 0.1
    if name in _DECAYS:
        drawn = torch.empty(shape).uniform_(*_DECAYS[name])
        return drawn.cumsum(-1) if name == "A_cumsum" else drawn
    if re.fullmatch("(attn|attention|routing)_weights", name) or ("softmax" in description and "output" in description):
        return torch.randn(shape).softmax(-1)
    if len(shape) > 1 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return torch.randn(shape, dtype=dtype) / math.sqrt(shape[-1])
    return None
