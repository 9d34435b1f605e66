"""Attention on Ascend."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.ir.edit import replace
from rewriter.ir.kernel import Kernel, require_suited
from rewriter.ir.nodes import arguments, dtype_name, same_size, value, with_rank
from rewriter.ir.prologue import hoisted
from rewriter.ir.refusal import require
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.backends import ACL_GRAPHS
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.launches import layout_copy
from rewriter.platforms.ascend.limits import PACKED_SAMPLES, PACKED_TOKENS
from rewriter.platforms.attention_call import AttentionCall

_CAUSAL_MASK_SIZE = 2048  # the vendor's compressed mask, which serves any length
_TOP_LEFT_CAUSAL = 2  # a `sparse_mode`
_ROWS_MAY_BE_EMPTY = 2  # an `inner_precise`
_LARGE_MASK = 2048 * 2048  # elements; a smaller one is not worth a wait for the device


def _layout(call: AttentionCall) -> str:
    return "BNSD" if call.heads_first else "BSND"


def _check_operands(chip: Chip, call: AttentionCall) -> None:
    query, key, value = call.operands
    chip.require_floats(query, key, value)
    require(query.dtype == key.dtype == value.dtype, "it takes one dtype for queries, keys and values")
    require(query.dim() == key.dim() == value.dim() == 4, "it takes tensors of rank 4")
    require(all(same_size(x.size(0), query.size(0)) for x in (key, value)), "it does not broadcast over the batch")
    limits = chip.limits
    require(query.dtype in limits.attention_dtypes, f"{chip} has no attention in {dtype_name(query.dtype)}")
    for what, size, most in [
        ("samples", query.size(0), limits.attention_samples),
        ("heads", call.heads(query), limits.attention_heads),
        ("channels in a head", key.size(-1), limits.attention_head_size),
        *(("tokens", call.tokens(x), limits.attention_tokens) for x in (query, key)),
    ]:
        require(most is None or size <= most, f"on {chip} it takes up to {most} {what}")
    require(value.size(-1) <= key.size(-1), "it takes no values that are wider than the keys")
    if not limits.attention_takes_narrow_values:
        require(same_size(value.size(-1), key.size(-1)), f"on {chip} it takes one head size for keys and values")
    if not limits.attention_groups_heads:
        require(same_size(call.heads(query), call.heads(key)), f"{chip} has no grouped heads")


def _check_mindie(chip: Chip, **args: Any) -> None:
    call = AttentionCall(**args)
    chip.require_package(vendor.mindie_attention)
    _check_operands(chip, call)
    chip.require_operator(chip.limits.attention[1])
    require(not call.causal, "it has no causal form")
    require(call.mask is None, "it misreads additive masks, and cannot be told that a row may have no keys")


def _mindie_suits(chip: Chip, **_: Any) -> None:
    forced = os.environ.get("MINDIE_SD_FA_TYPE")
    require(forced in (None, "", chip.limits.attention[0]), f"MINDIE_SD_FA_TYPE would turn it into {forced}")
    require(chip.backend not in ACL_GRAPHS, "ACL graphs need npu_fusion_attention_v3")


def _mindie(chip: Chip, **args: Any) -> Tensor:
    # Manual mode: the default times its candidates at run time, and one of them computes in fp16.
    call = AttentionCall(**args)
    inputs = [x if chip.limits.attention_takes_strides else x.contiguous() for x in call.operands]
    return import_module("mindiesd").attention_forward(
        *inputs,
        scale=call.factor,
        head_first=call.heads_first,
        opt_mode="manual",
        op_type=chip.limits.attention[0],
        layout=_layout(call),
    )


def _check_fusion(chip: Chip, name: str, **args: Any) -> None:
    call = AttentionCall(**args)
    chip.require_operator(name)
    _check_operands(chip, call)
    if call.mask is not None:
        require(call.mask.dtype == torch.bool, "it takes no additive mask")
        require(not call.causal, "it takes a mask or the causal flag, not both")


def _mask_options(call: AttentionCall) -> dict[str, Any]:
    """The vendor's arguments for the mask, in which true means dropped and only batch and heads broadcast."""
    if call.causal:
        square = torch.ones(_CAUSAL_MASK_SIZE, _CAUSAL_MASK_SIZE, dtype=torch.bool, device=call.query.device)
        return {"atten_mask": hoisted(square.triu(1)), "sparse_mode": _TOP_LEFT_CAUSAL}
    if call.mask is None:
        return {}
    dropped = with_rank(~call.mask, 4)
    batch = -1 if same_size(dropped.size(1), 1) else call.query.size(0)
    dropped = dropped.expand(batch, -1, call.tokens(call.query), call.tokens(call.key))
    return {"atten_mask": hoisted(dropped.contiguous()), "inner_precise": _ROWS_MAY_BE_EMPTY}


def _fusion(name: str, **args: Any) -> Tensor:
    call = AttentionCall(**args)
    operator, heads = getattr(vendor.torch_npu(), name), int(call.heads(call.query))
    # The scale is always passed, since the vendor's default is 1.
    return operator(*call.operands, heads, _layout(call), scale=call.factor, **_mask_options(call))[0]


@torch.library.custom_op("rewriter::npu_padded_attention", mutates_args=())
def _padded_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, heads_first: bool
) -> Tensor:
    """The way is chosen on each call, so that one graph serves every size."""
    call = AttentionCall(query, key, value, mask, scale, False, heads_first)
    batch, queries, keys = query.size(0), call.tokens(query), call.tokens(key)
    kept = call.kept_keys().cpu().expand(batch, keys) if batch * queries * keys >= _LARGE_MASK else None
    if kept is not None and kept.any(1).all():
        if (kept == kept[0]).all():
            call = _without_padding(call, kept[0])
        elif batch <= PACKED_SAMPLES and batch * max(queries, keys) <= PACKED_TOKENS:
            return _packed(call, kept)
    return _fusion("npu_fusion_attention", **call._asdict())


@_padded_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.size(-1))


def _without_padding(call: AttentionCall, kept: Tensor) -> AttentionCall:
    """For samples that all keep the same keys."""
    if kept.all():
        return call._replace(mask=None)
    positions = kept.nonzero()[:, 0].to(call.key.device)
    key, value = (x.index_select(2 if call.heads_first else 1, positions) for x in (call.key, call.value))
    return call._replace(key=key, value=value, mask=None)


def _packed(call: AttentionCall, kept: Tensor) -> Tensor:
    """Variable-length attention: all queries and the kept keys, with the samples end to end."""
    query, key, value = ((x.transpose(1, 2) if call.heads_first else x).flatten(0, 1) for x in call.operands)
    positions, queries = kept.flatten().nonzero()[:, 0].to(key.device), call.tokens(call.query)
    out = (
        vendor.torch_npu()
        .npu_fusion_attention(
            query,
            *(x.index_select(0, positions) for x in (key, value)),
            call.heads(call.query),
            "TND",
            scale=call.factor,
            actual_seq_qlen=list(range(queries, len(query) + 1, queries)),
            actual_seq_kvlen=kept.sum(1).cumsum(0).tolist(),
        )[0]
        .unflatten(0, (-1, queries))
    )
    return out.transpose(1, 2).contiguous() if call.heads_first else out


def _sparing_large_masks(**args: Any) -> Tensor:
    if not (call := AttentionCall(**args)).is_padding:
        return _fusion("npu_fusion_attention", **args)
    return _padded_attention(*call.operands, call.mask, call.factor, call.heads_first)


def _with_heads_first(run: Callable[..., Tensor], **args: Any) -> Tensor:
    call = AttentionCall(**args)
    swapped = {name: call.swapped(args[name]) for name in ("query", "key", "value")}
    return call.swapped(run(**{**args, **swapped, "heads_first": True}))


class _InItsOperandsLayout(Kernel):
    """A kernel that takes operands with the heads first, if they were made so and then copied."""

    def apply(self, node: Node) -> None:
        call = arguments(node)
        operands = (call[name] for name in ("query", "key", "value"))
        copies = [found for operand in operands if (found := layout_copy(operand)) and found.order == [0, 2, 1, 3]]
        if call["heads_first"] or len(copies) < 3 or not (run := self.run):
            return super().apply(node)
        require_suited(self, value(call))
        for found in copies:
            found.drop_the_copy()
        replace(node, lambda call: _with_heads_first(run, **call), call)


def kernels(chip: Chip) -> list[Kernel]:
    def kernel(name: str, *steps: Any) -> Kernel:
        return _InItsOperandsLayout(name, ops.attention, *steps)

    mindie = kernel("attention_forward", *(partial(step, chip) for step in (_mindie, _check_mindie, _mindie_suits)))
    name = "npu_fusion_attention"
    run: Callable[..., Tensor] = partial(_fusion, name) if chip.replays else _sparing_large_masks
    if chip.backend in ACL_GRAPHS:  # they need the operator's graph form, with the heads first
        name, run = "npu_fusion_attention_v3", partial(_with_heads_first, partial(_fusion, "npu_fusion_attention_v3"))
    return [mindie, kernel(name, run, partial(_check_fusion, chip, name))]
