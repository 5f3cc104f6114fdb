"""flashinfer-bench's `dsa_topk_indexer` definitions, which pick the best tokens of each sequence from a paged cache.

A page holds its tokens' keys in fp8, and after those an fp32 scale for each token. A token's index is its place in
the whole cache, and a negative index is padding.
"""

import torch

CACHE = "k_index_cache_fp8"
_SCALE_BYTES, _LARGEST_FP8 = 4, 448


def is_indexer(facts):
    return facts["is_flashinfer"] and facts["name"].startswith("dsa_topk_indexer")


def random_cache(shape, dtype):
    """Of normally distributed keys. Random bytes would hold NaN, and scales of every size."""
    pages, page_size, _, width = shape
    keys = torch.randn(pages, page_size, width - _SCALE_BYTES)
    scales = keys.abs().amax(-1, keepdim=True).clamp_min(1e-4) / _LARGEST_FP8
    parts = ((keys / scales).to(torch.float8_e4m3fn), scales)
    return torch.cat([part.view(torch.uint8).flatten(1) for part in parts], 1).view(dtype).reshape(shape)


def invalid_choice(inputs, indices):
    """Each sequence may choose only its own tokens, and each of them once."""
    page_size = inputs[CACHE].shape[1]
    offsets = torch.arange(page_size, device=indices.device)
    for row, (chosen, pages, length) in enumerate(zip(indices, inputs["block_table"], inputs["seq_lens"], strict=True)):
        chosen, own = chosen[chosen >= 0].long(), (pages[:, None] * page_size + offsets).flatten()[: max(length, 0)]
        if not torch.isin(chosen, own).all():
            return f"has an index in row {row} that is not one of that sequence's tokens"
        if len(chosen.unique()) < len(chosen):
            return f"has an index twice in row {row}"
    return None


def sorted_scores(inputs, indices):
    """Of each row's tokens, with -inf for padding. Equally good tokens may stand for each other, in any order."""
    pages, page_size, _, width = inputs[CACHE].shape
    content = inputs[CACHE].contiguous().view(torch.uint8).reshape(pages, -1)
    keys, scales = content.split([page_size * (width - _SCALE_BYTES), page_size * _SCALE_BYTES], 1)
    tokens = indices.clamp_min(0).long()
    keys = keys.reshape(pages * page_size, -1)[tokens].view(torch.float8_e4m3fn).float()
    keys *= scales.reshape(-1, _SCALE_BYTES)[tokens].view(torch.float32)
    by_head = torch.einsum("bhd,bkd->bhk", inputs["q_index_fp8"].float(), keys).relu()
    scores = (by_head * inputs["weights"].float()[..., None]).sum(1)
    return scores.masked_fill(indices < 0, -torch.inf).sort().values
