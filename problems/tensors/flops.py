"""How much arithmetic the matrix products of an operator take."""

from typing import Any


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of a matmul, convolution or attention.

    It is 0 for any other operator, and where torch cannot say, so a time derived from it stays a floor.
    """
    from torch.utils.flop_counter import flop_registry

    name = op.overloadpacket.__name__
    # Some versions of torch refuse keys with fewer heads than the queries.
    if name.startswith("_scaled_dot_product") and "backward" not in name and not args[0].is_nested:
        query, key, value = args[:3]
        return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    try:
        return formula(*args, **kwargs, out_val=result) if (formula := flop_registry.get(op.overloadpacket)) else 0
    except AssertionError:
        return 0
