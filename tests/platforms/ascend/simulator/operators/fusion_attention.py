"""`npu_fusion_attention` and its graph form, which differ only in how they pass integers."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .attention import attend, from_bnsd, to_bnsd
from .limits import require, require_between, require_dtype, require_shape
from .masks import Sparsity, has_wholly_masked_row
from .registry import kernel

_CHIPS = ("a2", "a3", "a5")
_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_HANDLE_MASKED_ROWS = 2
_MILLION = 2**20

SequenceEnds = list[int] | Tensor | None


def _fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    atten_mask: Tensor | None,
    scale: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    actual_seq_qlen: SequenceEnds,
    actual_seq_kvlen: SequenceEnds,
    sparse_mode: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require(input_layout in _LAYOUTS, f"the layout must be one of {_LAYOUTS}, not {input_layout!r}")
    require_between("inner_precise", inner_precise, 0, 2)
    require_between("sparse_mode", sparse_mode, 0, 8)
    sparsity = Sparsity(sparse_mode, pre_tockens, next_tockens)
    if input_layout == "TND":
        q, k, v = to_bnsd(query[None], key[None], value[None], head_num, "BSND")
        _check_sizes(q, k)
        sequences = _sequences(actual_seq_qlen, q.shape[2]), _sequences(actual_seq_kvlen, k.shape[2])
        result, *statistics = _attend_packed(q, k, v, scale, atten_mask, sparsity, *sequences)
    else:
        q, k, v = to_bnsd(query, key, value, head_num, input_layout)
        _check_sizes(q, k)
        result, *statistics = attend(q, k, v, scale, _dropped(q, k, atten_mask, sparsity, inner_precise))
        result = from_bnsd(result, input_layout)
    # The device pads each row's statistic to a 32-byte block.
    row_max, row_sum = (statistic.expand(*statistic.shape[:-1], 8) for statistic in statistics)
    return result, row_max, row_sum, query.new_empty(0)


# The trailing outputs describe dropout, which is not simulated.
@kernel("npu::npu_fusion_attention", _CHIPS, arguments_of=_fusion_attention)
def fusion_attention(**arguments: Any) -> tuple[Tensor | int, ...]:
    return *_fusion_attention(**arguments), 0, 0, 0


@kernel("npu::npu_fusion_attention_v3", _CHIPS, arguments_of=_fusion_attention)
def fusion_attention_v3(**arguments: Any) -> tuple[Tensor, ...]:
    zero = torch.zeros(1, dtype=torch.int64)
    return *_fusion_attention(**arguments), zero, zero


def _check_sizes(q: Tensor, k: Tensor) -> None:
    batch, heads, query_length, head_size = q.shape
    require_between("the batch size", batch, 1, 2 * _MILLION)
    require_between("the head count", heads, 1, 256)
    require_between("the head size", head_size, 1, 768)
    require_between("the query length", query_length, 1, _MILLION)
    require_between("the key length", k.shape[2], 1, _MILLION)


def _dropped(q: Tensor, k: Tensor, mask: Tensor | None, sparsity: Sparsity, precision: int) -> Tensor | None:
    if mask is None:
        return None  # Even in a causal mode: without a mask, the vendor ignores the mode.
    require_dtype("the mask", mask, torch.bool, torch.uint8)
    batch, heads = q.shape[:2]
    lengths = q.shape[2], k.shape[2]
    if sparsity.is_causal:
        return sparsity.dropped(mask, *lengths)  # Here the vendor finds wholly masked rows by itself.
    leading_axes = (), (1, 1), (batch, 1), (batch, heads)
    require_shape("the mask", mask, *((*leading, *lengths) for leading in leading_axes))
    dropped = sparsity.dropped(mask, *lengths)
    require(
        precision == _HANDLE_MASKED_ROWS or not has_wholly_masked_row(dropped),
        "a wholly masked row needs inner_precise=2 (true in the mask means dropped)",
    )
    return dropped


def _sequences(ends: SequenceEnds, tokens: int) -> list[range]:
    require(ends is not None, "TND needs actual_seq_qlen and actual_seq_kvlen")
    bounds = [0, *map(int, ends)]
    require_between("the number of sequences", len(bounds) - 1, 1, 2048)
    require_between("the number of tokens", tokens, 1, _MILLION)
    require(bounds == sorted(bounds) and bounds[-1] == tokens, f"sequence ends must rise to {tokens}")
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    sparsity: Sparsity,
    queries: list[range],
    keys: list[range],
) -> list[Tensor]:
    """Attend over sequences laid end to end, as one sequence under a block-diagonal mask."""
    require(len(queries) == len(keys), "query and key must hold equally many sequences")
    if mask is not None and not sparsity.is_causal:
        require_shape("the mask", mask, (max(map(len, queries)), max(map(len, keys))))
    dropped = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    for rows, columns in zip(queries, keys, strict=True):
        require(columns or not rows, "a sequence has queries and no keys")
        own_mask = mask if mask is None or sparsity.is_causal else mask[: len(rows), : len(columns)]
        # The packed layout has no mode for wholly masked rows.
        block = _dropped(q[:, :, rows], k[:, :, columns], own_mask, sparsity, precision=0)
        dropped[rows.start : rows.stop, columns.start : columns.stop] = False if block is None else block
    return [output[0].transpose(0, 1) for output in attend(q, k, v, scale, dropped)]
