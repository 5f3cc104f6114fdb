"""Finds attention whose queries, keys and values are all plain projections of one input, with no cache."""

import itertools
from typing import Any

import torch

from ..attention.pattern import attends_to_hidden_keys, attention_at, layouts, operands_of, scalings
from ..linear.pattern import product_at, projection
from ..matching.lifting import Lifter, term_like
from ..matching.regions import are_close, random_like, replay, rows_behind
from ..matching.steps import Expression, ProgramStep, Recognised, Term
from ..matching.trace import TracedValue
from .reference import SelfAttentionSpec, self_attention


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    if value.tensor.dim() != 3 or not (found := attention_at(value)):
        return None
    region, steps = found
    products = [product for each in region.inputs if (product := product_at(each))]
    masks = [each for each in region.inputs if not product_at(each)]
    if not products or len(masks) > 1 or any(each.path is None or each.tensor.dim() != 4 for each in masks):
        return None
    if any(each in lifter.results for op in region.ops for each in op.outputs if each is not rows_behind(value)):
        return None  # It fills a cache, or returns its weights.
    (batch, length, width), size = value.tensor.shape, operands_of(steps)[0].tensor.shape[-1]
    given: dict[Any, Any] = random_like(region.inputs)
    if masks and attends_to_hidden_keys(value, region, given, masks[0]):
        return None
    qkv = torch.cat([given[each.output].reshape(batch, length, -1) for each in products], -1)[:1]
    wanted, mask = replay([value], given)[0][:1], given[masks[0]][:1] if masks else None
    forms = [*layouts(width // size, width // size, size, qkv.shape[-1], appends=True)]
    scales = [scale for scale, softcap in scalings(region, size) if not softcap]
    for scale, form, is_causal in itertools.product(scales, forms, (False, True)[: 2 - len(masks)]):
        spec = SelfAttentionSpec(form.heads, size, form.query, form.key, form.value, form.kv_stride, scale, is_causal)
        if are_close(self_attention(qkv, spec, mask), wanted):
            break
    else:
        return None
    # One token is a decoding step, or sees only itself whatever the scale.
    rows = projection(products, lifter, max(each.output.number for each in products), {})
    if length == 1 or rows.shape[:-1] != (batch, length):
        return None
    keywords = {"mask": Expression(masks[0].path)} if masks else {}
    recognised = [Recognised("self_attention", products[0].weight.path, steps[0].module)]
    step = ProgramStep("self_attention", (rows, spec), keywords, value.number, recognised, value.tensor.is_cuda)
    return term_like(value, step)
