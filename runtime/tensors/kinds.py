"""What sparse, conjugated and packed tensors need before they can be treated as any other."""

import torch

DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FP4_SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_wide_float(dtype: torch.dtype) -> bool:
    """Arithmetic is done in it. fp8 and fp4 only hold the results of a cast."""
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def is_narrow_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and then the values of a sparse tensor, or a dense one itself."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def sparse_form(tensor: torch.Tensor) -> tuple[str, list[int], bool] | None:
    """What `from_parts` needs beside the parts, as JSON values."""
    if tensor.layout == torch.strided:
        return None
    return str(tensor.layout).removeprefix("torch."), [*tensor.shape], tensor.is_sparse and tensor.is_coalesced()


def from_parts(parts: list[torch.Tensor], form: tuple[str, list[int], bool] | None, *, check: bool) -> torch.Tensor:
    if form is None:
        return parts[0]
    layout, shape, coalesced = form
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=check)
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=vars(torch)[layout], device=values.device, check_invariants=check
    )


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with one value to an element. fp4 becomes fp8, which holds each of its values."""
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        values = torch.tensor(_FP4_SIZES + [-size for size in _FP4_SIZES], device=tensor.device)
        packed = torch.atleast_1d(tensor.view(torch.uint8))
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
        return values.to(torch.float8_e4m3fn).view(torch.uint8)[codes.int()].view(torch.float8_e4m3fn)
    return tensor.resolve_conj().resolve_neg()


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_BITS[tensor.element_size()])


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    if (left.shape, left.dtype, left.layout) != (right.shape, right.dtype, right.layout):
        return False
    pairs = zip(dense_parts(left), dense_parts(right), strict=True)
    return all(torch.equal(as_bits(one), as_bits(other).to(one.device)) for one, other in pairs)


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it has a shape and strides. A nested tensor names that layout too, and has neither."""
    return tensor.layout is torch.strided and not tensor.is_nested
