"""Finds attention for one new token: all that lies between its projections and the input of the output's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..dispatch import rows_in
from ..linear.pattern import WeightProduct, product_at
from ..matching.copies import copy_behind
from ..matching.lifting import Lifter, term_like
from ..matching.regions import (
    Subgraph,
    are_close,
    constants_in,
    keeps_rows,
    random_like,
    recipe_of,
    region_above,
    replay,
    rows_behind,
)
from ..matching.steps import Expression, ProgramStep, Recognised, Term, Unexplained
from ..matching.trace import TracedOp, TracedValue
from ..norm.pattern import REDUCTIONS, FoundNorm, find_norm
from .pattern_projections import Projections
from .reference import AttentionSpec, HeadLayout, Rotary, attention, embedded, heads_of

_UPDATES = ("cat", "index_copy_", "index_put_", "scatter_")


class _Unsupported(Exception):
    """It is decode attention, but not in a form that the kernel has."""


class _CacheUse(NamedTuple):
    before: TracedValue
    after: TracedValue
    """With the new token. For cross-attention it is `before`."""


@dataclass
class _Roles:
    """What each of a region's inputs is for."""

    projections: Projections
    keys: _CacheUse
    values: _CacheUse
    q_norm: FoundNorm | None
    k_norm: FoundNorm | None
    tables: list[TracedValue]
    """None, or the rotary embedding's two."""
    twins: dict[TracedValue, TracedValue]
    """Tables that are looked up once more for the key, each with the query's."""
    position: TracedValue | None
    mask: TracedValue | None

    @property
    def appends(self) -> bool:
        return self.keys.after is not self.keys.before


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    if not (found := attention_at(value)):
        return None
    region, products = _back_to_inputs(value), found[1]
    query, keys, values = operands_of(products)
    caches = _cache_behind(keys), _cache_behind(values)
    module = products[0].module
    if not (caches[0] and caches[1]):
        updates = (op.outputs[0] for op in lifter.trace.ops if op.name in _UPDATES and op.module == module)
        reason = "its cache does not hold the keys and values that it uses, as in latent attention"
        return _refuse_step(value, lifter, module, reason) if any(map(_cache_behind, updates)) else None
    if rows_in(value.tensor) != len(cache := caches[0].before.tensor) or value.tensor.shape[-1] % cache.shape[-1]:
        return _refuse_step(
            value, lifter, module, "its heads go through something, such as a gate, before they are joined"
        )
    try:
        roles = _roles_in(region, query, caches[0], caches[1], lifter)
        return _step_for(value, roles, _fitted(value, region, roles), lifter, module)
    except (_Unsupported, Unexplained) as reason:
        return lifter.refuse("attention", module, str(reason))


def _refuse_step(value: TracedValue, lifter: Lifter, module: str, reason: str) -> None:
    """Not for a prompt, and not on the lifter's way up from an output that was refused for another reason."""
    is_refused = any((each.operator, each.module) == ("attention", module) for each in lifter.near_misses)
    if value.tensor.shape[1:2] == (1,) and not is_refused:
        lifter.refuse("attention", module, reason)


def attention_at(value: TracedValue) -> tuple[Subgraph, list[TracedOp]] | None:
    """If it is attention's output: all since the projections, and among that the fused operator or the two products."""
    region = region_above([value], _is_product)
    products = [op for op in region.ops if op.name in ("sdpa", "bmm", "baddbmm")]
    is_one = [op.name == "sdpa" for op in products] in ([True], [False, False])
    return (region, products) if is_one and _only_moves(value, products[-1]) else None


def _is_product(value: TracedValue) -> bool:
    return bool(value.op and (value.op.name in ("linear", "mm", "addmm") or product_at(value)))


def _back_to_inputs(root: TracedValue) -> Subgraph:
    return region_above([root], lambda each: _is_product(each) or _is_made_from_positions(each))


def _is_made_from_positions(value: TracedValue) -> bool:
    """Whether it is a mask or a table that the module makes itself. The kernel takes that as it takes an argument."""
    if value.op is None or value.is_fixed or not value.is_positional:
        return False
    is_moved = getattr(value.op.function, "is_view", False) or keeps_rows(value.op)
    return not is_moved and (value.tensor.is_floating_point() or value.tensor.dtype == torch.bool)


def operands_of(products: list[TracedOp]) -> list[TracedValue]:
    """The query, keys and values of one fused operator, or of two products."""
    if len(products) == 2:
        return [*products[0].inputs[-2:], products[1].inputs[-1]]
    names = ("query", "key", "value")
    given = dict(zip(names, products[0].args, strict=False)) | products[0].kwargs
    return [given[name] for name in names]


def _only_moves(value: TracedValue, source: TracedOp) -> bool:
    """Whether the value is that operator's result, in another shape."""
    while value.op and value.op is not source and len(value.op.inputs) == 1:
        value = value.op.inputs[0]
    return value.op is source


def _cache_behind(value: TracedValue) -> _CacheUse | None:
    """Follows each operator's first input, as repeating heads and updating a cache both keep the cache there."""
    after = None
    while value.op and value.op.inputs and not product_at(value):
        after = value if value.op.name in _UPDATES else after
        value = value.op.inputs[0]
    return _CacheUse(value, after or value) if value.path and value.tensor.dim() == 4 else None


def _roles_in(region: Subgraph, query: TracedValue, keys: _CacheUse, values: _CacheUse, lifter: Lifter) -> _Roles:
    products = [found for each in region.inputs if (found := product_at(each))]
    of_query, of_keys, of_values = (_back_to_inputs(each) for each in (query, keys.after, values.after))
    norms = [_norm_in(each, lifter) for each in (of_query, of_keys, of_values)]
    known = {*(each.output for each in products), keys.before, values.before}
    known |= {weight for norm in norms if norm for weight in norm.weights}
    tables = [each for each in of_query.inputs if each not in known]
    pairs = itertools.product(*([x for x in each if _is_made_from_positions(x)] for each in (of_keys.inputs, tables)))
    twins = {x: y for x, y in pairs if x is not y and recipe_of(x) == recipe_of(y)}
    known |= twins.keys()
    positions = [each for each in of_keys.inputs if each not in known and each not in tables]
    masks = [each for each in region.inputs if each not in {*known, *tables, *positions}]
    cache = keys.before.tensor
    (batch, _, _, size), dtypes = cache.shape, {cache.dtype, values.before.tensor.dtype}
    need_paths = [*positions, *(each for each in (*tables, *masks) if not each.is_positional)]
    if any(each.path is None for each in need_paths) or not products:
        raise _Unsupported("it reads a tensor that is neither an argument nor a projection of one")
    if cache.shape != values.before.tensor.shape or len(dtypes | {x.output.tensor.dtype for x in products}) > 1:
        raise _Unsupported("its keys, values and projections differ in shape or dtype")
    if any(norm and norm.weights and norm.dtype != cache.dtype for norm in norms):
        raise _Unsupported("its norms' weights have another dtype than its cache")
    if tables and (len(tables) != 2 or not all(_has_rows(x, batch) and x.tensor.shape[-1] <= size for x in tables)):
        raise _Unsupported("its query also depends on more than a norm of each head and two rotary tables of one row")
    is_in_place = keys.after.op is not None and keys.after.op.name.endswith("_")
    if [(each.tensor.dtype, each.tensor.numel()) for each in positions] != [(torch.int64, 1)] * is_in_place:
        raise _Unsupported("it does not write to its cache at one position that a tensor holds")
    if is_in_place and not all(_writes_at(each.after, positions[0]) for each in (keys, values)):
        raise _Unsupported("it does not write to its cache at the position itself, as in a ring buffer")
    if is_in_place and any(copy_behind(each.after) for each in (keys, values)):
        raise _Unsupported("it writes to a copy of its cache")
    if is_in_place and not (cache.is_contiguous() and values.before.tensor.is_contiguous()):
        raise _Unsupported("its cache is not contiguous")
    if len(masks) > 1 or not all(_has_rows(x, batch, is_mask=True) for x in masks):
        raise _Unsupported("its scores take more than one mask that all heads share, such as a bias by position")
    q_norm, k_norm = (each if each and each.input.tensor.shape[-1] == size else None for each in norms[:2])
    others = [each for each in norms if each and each is not q_norm and each is not k_norm]
    projections = Projections(products, {_product_behind(each, products): each for each in others})
    position, mask = next(iter(positions), None), next(iter(masks), None)
    return _Roles(projections, keys, values, q_norm, k_norm, tables, twins, position, mask)


def _writes_at(cache: TracedValue, position: TracedValue) -> bool:
    """Whether the update's index is the position, also far beyond the traced one."""
    given = cache.op.inputs if cache.op else []
    indices = [x for x in given if not x.tensor.is_floating_point() and not x.is_fixed]
    return bool(indices) and _are_ahead_by(0, indices, position, cache.tensor.shape[2])


def _are_ahead_by(distance: int, values: list[TracedValue], position: TracedValue, capacity: int) -> bool:
    """Whether each is the position plus that distance, at both ends of the cache and far beyond it."""
    if any(each is not position and not each.is_fixed for each in region_above(values, {position}.__contains__).inputs):
        return False
    places = (0, 1, capacity - 1, 2**31 - 1)
    found = ((x, at) for at in places for x in replay(values, {position: torch.full_like(position.tensor, at)}))
    return all((each == at + distance).all() for each, at in found)


def _product_behind(norm: FoundNorm, products: list[WeightProduct]) -> int:
    behind = _back_to_inputs(norm.input).inputs
    for at, product in enumerate(products):
        if behind == [product.output] and product.output.tensor.numel() == norm.input.tensor.numel():
            return at
    raise _Unsupported("it has a norm that is neither of each query or key head, nor of a whole projection")


def _has_rows(value: TracedValue, batch: int, *, is_mask: bool = False) -> bool:
    tensor = value.tensor
    is_of_its_kind = tensor.is_floating_point() or (is_mask and tensor.dtype == torch.bool)
    return is_of_its_kind and tensor.dim() > 0 and rows_in(tensor) in (1, batch)


def _norm_in(region: Subgraph, lifter: Lifter) -> FoundNorm | None:
    if not region.has(*REDUCTIONS):
        return None
    noted = len(lifter.near_misses)
    outputs = (each for op in reversed(region.ops) for each in op.outputs[:1])
    found = next((norm for each in outputs if (norm := find_norm(each, lifter))), None)
    del lifter.near_misses[noted:]
    return found


def _fitted(value: TracedValue, region: Subgraph, roles: _Roles) -> AttentionSpec:
    """Its `rotary` holds traced values, and it has no norms."""
    cache = roles.keys.before.tensor
    (_, groups, capacity, size), heads = cache.shape, value.tensor.shape[-1] // cache.shape[-1]
    given: dict[Any, Any] = random_like(each for each in region.inputs if each is not roles.position)
    given |= {twin: given[table] for twin, table in roles.twins.items()}
    place = capacity // 2 if roles.position else -1
    if roles.position:
        given[roles.position] = torch.full_like(roles.position.tensor, place)
    wanted = replay([value, roles.keys.after, roles.values.after], given, _limits_of_scores(region, cache.dtype))
    if wanted[1].isnan().all():
        raise _Unsupported("it clamps some values, or treats them apart in another way")
    if roles.mask and attends_to_hidden_keys(value, region, given, roles.mask):
        raise _Unsupported("it still mixes values where its mask hides every key")
    qkv = roles.projections.row_from(given).reshape(len(cache), -1)
    q_norm, k_norm = (each and each.with_weights(given.get) for each in (roles.q_norm, roles.k_norm))

    def drawn(rotary: Any) -> Rotary | None:
        return rotary and rotary._replace(cos=given[rotary.cos], sin=given[rotary.sin])

    def gives_cache(layout: HeadLayout, rotary: Rotary | None) -> bool:
        key, new = (heads_of(qkv, at, layout.kv_stride, groups, 1, size) for at in (layout.key, layout.value))
        is_same = are_close(new, wanted[2][:, :, place])
        return is_same and are_close(embedded(key, k_norm, drawn(rotary)), wanted[1][:, :, place])

    possible = [*layouts(heads, groups, size, qkv.shape[1], appends=roles.appends)]
    if not possible:
        raise _Unsupported("its projections are not just queries, keys and values, or its cache has the length first")
    forms = [
        x for x in itertools.product(possible, _rotaries(roles.tables, size)) if not roles.appends or gives_cache(*x)
    ]
    if not forms:
        raise _Unsupported("its new key is not a projection with a norm of each head and then a rotary embedding")
    for (scale, softcap), (layout, rotary) in itertools.product(scalings(region, size), forms):
        spec = AttentionSpec(layout, scale, drawn(rotary), q_norm, k_norm, softcap)
        caches = (given[each.before].clone() for each in (roles.keys, roles.values))
        got = attention(qkv, next(caches), next(caches), spec, given.get(roles.position), given.get(roles.mask))
        if all(map(are_close, got, wanted)):
            return AttentionSpec(layout, scale, rotary, softcap=softcap)
    raise _Unsupported("its weights are not the softmax of scaled, soft-capped and masked scores")


def attends_to_hidden_keys(value: TracedValue, region: Subgraph, given: dict[Any, Any], mask: TracedValue) -> bool:
    """Whether it gives anything but zeros or NaN where a boolean mask hides every key. The kernels give zeros."""
    if mask.tensor.dtype != torch.bool:
        return False
    return bool(replay([value], given | {mask: torch.zeros_like(given[mask])}, region.ops)[0].nan_to_num().any())


def _limits_of_scores(region: Subgraph, dtype: torch.dtype) -> list[TracedOp]:
    """The soft cap, which is fitted, and a floor at the lowest float, where two masks have added up to -inf."""

    def is_floor(op: TracedOp) -> bool:
        limit = op.args[-1].tensor if isinstance(op.args[-1], TracedValue) else op.args[-1]
        is_lower = op.name in ("maximum", "clamp", "clamp_min") and len(op.args) == 2
        return is_lower and bool((torch.as_tensor(limit) <= torch.finfo(dtype).min).all())

    products = [op for op in region.ops if op.name in ("bmm", "baddbmm")]
    weighing = region_above(products[1].inputs[-2:-1], lambda each: each.op is products[0]).ops if products else []
    return [op for op in weighing if op.name == "tanh" or is_floor(op)]


def layouts(heads: int, groups: int, size: int, width: int, *, appends: bool) -> Iterator[HeadLayout]:
    """Queries, keys and values one after the other in any order, or group by group."""
    group = heads // groups * size
    if heads % groups or width != (heads + 2 * groups * appends) * size:
        return
    if not appends:
        yield HeadLayout(heads, 0, group)
        return
    widths = {"query": heads * size, "key": groups * size, "value": groups * size}
    for order in itertools.permutations(widths):
        starts = dict(zip(order, itertools.accumulate((widths[x] for x in order), initial=0), strict=False))
        yield HeadLayout(heads, query_stride=group, kv_stride=size, **starts)
    yield HeadLayout(heads, 0, group + 2 * size, group, group + size, group + 2 * size)


def _rotaries(tables: list[Any], size: int) -> list[Rotary | None]:
    if not tables:
        return [None]
    width = tables[0].tensor.shape[-1]
    forms = [(width, False), (width, True), (2 * width, True)]
    return [
        Rotary(cos, sin, rotated, adjacent, per_pair)
        for cos, sin in itertools.permutations(tables)
        for (rotated, per_pair), adjacent in itertools.product(forms, (False, True))
        if rotated <= size and rotated % 2 == 0 and cos.tensor.shape == sin.tensor.shape
    ]


def scalings(region: Subgraph, size: int) -> list[tuple[float, float]]:
    """The scales and soft caps that the region's constants could make."""
    ops = [op for op in region.ops if op.name.removesuffix("_") in ("mul", "div", "sdpa", "full", "lift_fresh", "pow")]
    constants = constants_in(ops)
    factors = [1.0, *constants, *(1 / each for each in constants), size**-0.5]
    scales = dict.fromkeys(one * other for one, other in itertools.combinations_with_replacement(factors, 2))
    return [*itertools.product(scales, constants if region.has("tanh") else [0.0])]


def _step_for(value: TracedValue, roles: _Roles, spec: AttentionSpec, lifter: Lifter, module: str) -> Term:
    def path(each: Any) -> Any:
        return each and (Expression(each.path) if each.path else lifter.exact(each))

    rotary = spec.rotary and spec.rotary._replace(cos=path(spec.rotary.cos), sin=path(spec.rotary.sin))
    q_norm, k_norm = (each and each.as_argument() for each in (roles.q_norm, roles.k_norm))
    spec, keys = spec._replace(rotary=rotary, q_norm=q_norm, k_norm=k_norm), path(roles.keys.before)
    qkv = roles.projections.term(lifter, number := rows_behind(value).number)
    keywords = {name: path(x) for name, x in {"position": roles.position, "mask": roles.mask}.items() if x}
    name = "decode_attention" if roles.appends else "cross_attention"
    recognised = [Recognised(name, roles.projections.products[0].weight.path, module)]
    recognised += [each.recognised(lifter) for each in (roles.q_norm, roles.k_norm) if each]
    arguments = (qkv, keys, path(roles.values.before), spec)
    step = ProgramStep("attention", arguments, keywords, number, recognised, gains=True)
    step.requires = f"{lifter.row_count(value)} == len({keys})"
    if roles.appends:
        _provide_cache(step, roles, lifter)
    return Term(step, "[0]", (*qkv.shape[:-1], value.tensor.shape[-1]), qkv.dtype)


def _provide_cache(step: ProgramStep, roles: _Roles, lifter: Lifter) -> None:
    """What is written in place is provided by its own path, and so needs no store."""
    for slot, cache in enumerate((roles.keys, roles.values), 1):
        whole = term_like(cache.after, *((None, cache.before.path or "") if roles.position else (step, f"[{slot}]")))
        lifter.provided[cache.after] = whole
        for op in cache.after.users:  # A cache with a window keeps its last tokens.
            if op.name == "slice" and op.args[1] in (2, -2) and op.args[2] < 0 and op.args[3] > 2**62:
                kept = op.outputs[0]
                lifter.provided[kept] = whole.then(f"[:, :, {op.args[2]}:]", shape=tuple(kept.tensor.shape))
    if not (roles.position and (path := roles.position.path) and (after := lifter.trace.after.get(path))):
        return
    if after is not roles.position and after.op and after.op.written == [roles.position]:
        if not _are_ahead_by(1, [after], roles.position, roles.keys.before.tensor.shape[2]):
            raise _Unsupported("it does not always move its cache's position by one")
        step.counter, lifter.provided[after] = path, term_like(after, None, path)
