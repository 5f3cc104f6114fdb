"""How much arithmetic the matrix products of an operator take."""

from typing import Any


def attention_scores(op: Any, args: tuple[Any, ...]) -> int | None:
    """How many scores the forward pass of a fused attention computes. None for any other call."""
    name = op.overloadpacket.__name__
    if not name.startswith("_scaled_dot_product") or "backward" in name or args[0].is_nested:
        return None
    return args[0].shape[:-1].numel() * args[1].shape[-2]


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of a matmul, convolution or attention.

    It is 0 for any other operator, and where torch cannot say, so a time derived from it stays a floor.
    """
    from torch.utils.flop_counter import flop_registry

    # Some versions of torch refuse keys with fewer heads than the queries.
    if (scores := attention_scores(op, args)) is not None:
        return 2 * scores * (args[0].shape[-1] + args[2].shape[-1])
    try:
        return formula(*args, **kwargs, out_val=result) if (formula := flop_registry.get(op.overloadpacket)) else 0
    except AssertionError:
        return 0
