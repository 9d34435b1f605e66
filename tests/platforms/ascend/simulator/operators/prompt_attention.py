"""`npu_prompt_flash_attention`, the only attention kernel that mindiesd has for Duo."""

import torch
from torch import Tensor

from .. import CHIP
from .attention import attend, from_bnsd, to_bnsd
from .limits import require, require_between, require_dtype, require_shape
from .masks import DEFAULT_MASK, Sparsity, has_wholly_masked_row
from .registry import kernel

_UNLIMITED = 2**31 - 1


@kernel("npu::npu_prompt_flash_attention", chips=("duo", "a2", "a3"))
def prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
) -> Tensor:
    if input_layout in ("BNSD_BSND", "TND"):
        raise NotImplementedError(f"the layout {input_layout} is not simulated")
    require(input_layout in ("BSH", "BSND", "BNSD"), f"{input_layout!r} is not a layout")
    require_dtype("query", query, torch.float16, torch.bfloat16)
    require_shape("value", value, key.shape)
    require_between("sparse_mode", sparse_mode, 0, 4)
    q, k, v = to_bnsd(query, key, value, num_heads, input_layout)
    require(k.shape[1] == (num_key_value_heads or num_heads), "key heads must match num_key_value_heads")
    _check_sizes(q, k, input_layout)
    if CHIP == "duo":
        require(num_key_value_heads == 0, "this chip has no grouped-query attention")
        require(sparse_mode == DEFAULT_MASK, "sparse_mode must be 0")
        require(pre_tokens == _UNLIMITED and next_tokens in (0, _UNLIMITED), "this chip has no token window")
    dropped = _dropped(q, k, atten_mask, Sparsity(sparse_mode, pre_tokens, next_tokens))
    return from_bnsd(attend(q, k, v, scale_value, dropped)[0], input_layout)


def _check_sizes(q: Tensor, k: Tensor, layout: str) -> None:
    batch, heads, query_length, head_size = q.shape
    is_aligned = head_size * q.itemsize % 32 == 0
    longest = 65535 if CHIP == "duo" else 20 * 2**20
    require_between("the batch size", batch, 1, 65536 if is_aligned and CHIP != "duo" else 128)
    require_between("the head count", heads, 1, 256)
    require_between("query heads per key head", heads // k.shape[1], 1, 64)
    require_between("the head size", head_size, 1, 512)
    require_between("the query length", query_length, 1, longest)
    require_between("the key length", k.shape[2], 1, longest)
    if CHIP != "duo" and layout != "BNSD":
        require_between("heads times head size", heads * head_size, 1, 65534)


def _dropped(q: Tensor, k: Tensor, mask: Tensor | None, sparsity: Sparsity) -> Tensor | None:
    if mask is None:
        require(not sparsity.is_causal, "a causal mode needs a mask")
        return None
    require_dtype("the mask", mask, torch.bool, torch.int8, torch.uint8)
    batch = q.shape[0]
    lengths = q.shape[2], k.shape[2]
    if sparsity.is_causal:
        mask = mask.squeeze()
    else:
        leading_axes = (), (1,), (batch,), (1, 1), (batch, 1)
        require_shape("the mask", mask, *((*leading, *lengths) for leading in leading_axes))
        mask = mask.reshape(-1, 1, *lengths)
    dropped = sparsity.dropped(mask, *lengths)
    require(not has_wholly_masked_row(dropped), "a wholly masked row has no documented result")
    return dropped
