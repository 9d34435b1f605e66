"""The norms, joins and rotations in front of a joint attention, as one operator."""

import torch
from torch import Tensor

from .limits import require, require_between, require_dtype, require_float, require_not_empty, require_shape
from .registry import kernel
from .rotary import rotate

_NO_NORM, _RMS, _AFFINE_RMS = 0, 3, 4
_ROPE_MODES = {1: "interleave", 2: "half"}


@kernel("mindiesd::norm_rope_concat", chips=("a2", "a3", "a5"))
def norm_rope_concat(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    encoder_query: Tensor | None,
    encoder_key: Tensor | None,
    encoder_value: Tensor | None,
    norm_query_weight: Tensor | None,
    norm_key_weight: Tensor | None,
    norm_added_query_weight: Tensor | None,
    norm_added_key_weight: Tensor | None,
    rope_sin: Tensor | None,
    rope_cos: Tensor | None,
    norm_type: int,
    norm_added_type: int,
    rope_type: int,
    concat_order: int,
    eps: float,
) -> tuple[Tensor, ...]:
    require_float(query)
    require_between("the rank", query.dim(), 4, 4)
    require(query.shape[3] % 2 == 0 and query.shape[3] <= 1024, "the head size must be even and at most 1024")
    require_between("rope_type", rope_type, 0, 2)
    require_between("concat_order", concat_order, 0, 1)

    def joined(*streams: tuple[Tensor | None, Tensor | None, int]) -> Tensor:
        parts = [_normed(query, x, weight, kind, eps) for x, weight, kind in streams if x is not None]
        return torch.cat(parts[::-1] if concat_order else parts, 1).transpose(1, 2)

    q = joined((query, norm_query_weight, norm_type), (encoder_query, norm_added_query_weight, norm_added_type))
    k = joined((key, norm_key_weight, norm_type), (encoder_key, norm_added_key_weight, norm_added_type))
    v = joined((value, None, _NO_NORM), (encoder_value, None, _NO_NORM))
    if rope_type:
        require(rope_sin is not None and rope_cos is not None, "a rotation needs both tables")
        rows = rope_sin.shape[0]
        require_between("the tables' length", rows, 1, min(q.shape[2], k.shape[2]))
        for table in (rope_sin, rope_cos):
            _require_like(query, "a table", table, (rows, query.shape[3]))
        for x in (q, k):  # tokens past the tables' end stay as they are
            x[:, :, :rows] = rotate(x[:, :, :rows], rope_cos.float(), rope_sin.float(), _ROPE_MODES[rope_type])
    statistics = [query.new_empty(0, dtype=torch.float32)] * 8  # written only for training
    return *(x.to(query.dtype) for x in (q, k, v)), *statistics


def _normed(query: Tensor, x: Tensor, weight: Tensor | None, kind: int, eps: float) -> Tensor:
    require_not_empty(x)
    _require_like(query, "each stream", x, (query.shape[0], x.shape[1], *query.shape[2:]))
    if kind == _NO_NORM:
        return x.float()
    if kind not in (_RMS, _AFFINE_RMS):
        raise NotImplementedError(f"the norm type {kind} is not simulated")
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    if kind == _RMS:
        return normed
    require(weight is not None, "an affine norm needs a weight")
    _require_like(query, "a weight", weight, x.shape[-1:])
    return normed * weight.float()


def _require_like(query: Tensor, what: str, x: Tensor, shape: tuple[int, ...]) -> None:
    require_dtype(what, x, query.dtype)
    require_shape(what, x, shape)
    require(x.is_contiguous(), f"{what} must be contiguous")
