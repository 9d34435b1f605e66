"""Which attention kernel a GPU site gets: the one that is measured fastest for its kind of call."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import Kernel
from rewriter.engine.nodes import dtype_name, same_shape, same_size
from rewriter.engine.prologue import once_per_step
from rewriter.engine.refusal import require
from rewriter.measure.tuner import Runners, require_win
from rewriter.plan.graph import PLAIN
from rewriter.platforms.attention_call import AttentionCall
from rewriter.platforms.gpu import libraries, tuning
from rewriter.torch_internals.tensors import size_hint


class _Case(NamedTuple):
    dtype: torch.dtype
    heads: int  # of the keys
    group: int  # query heads for each of those
    queries: int
    keys: int
    size: int
    causal: bool
    padded: bool
    switches: tuple[bool, ...] = ()


def _check(name: str, may_wait: bool, **args: Any) -> None:
    call = AttentionCall(**args)
    query, key, value = call.operands
    libraries.require_installed(name)
    tuning.require_on_gpu(query, key, value)
    require(all(x.dim() == 4 for x in call.operands), "it takes tensors of rank 4")
    dtypes = (torch.float16, torch.bfloat16, *[torch.float32] * (name == libraries.EFFICIENT))
    require(query.dtype in dtypes, f"it takes no {dtype_name(query.dtype)}")
    require(same_shape(key.shape, value.shape), "keys and values have different shapes")
    require(same_size(query.size(0), key.size(0)), "it does not broadcast over the batch")
    require(call.mask is None or not call.causal, "it takes a mask or the causal flag, not both")
    require(call.mask is None or call.is_padding, "the mask is additive, or differs by head or by query")
    require(call.mask is None or may_wait, "a CUDA graph cannot wait for the prompts' lengths")
    require(
        name in libraries.IN_PYTORCH or not call.causal,
        "it aligns a causal mask with the last key, where SDPA aligns it with the first",
    )
    size = int(query.size(-1))
    require(size % 8 == 0 and size <= 256, f"a head size of {size} is no multiple of 8 up to 256")


def _is_fastest(name: str, **args: Any) -> None:
    call = AttentionCall(**args)
    counts = call.heads(call.key), call.tokens(call.query), call.tokens(call.key)
    heads, queries, keys = map(tuning.size_class, counts)
    group, size = size_hint(call.heads(call.query) // counts[0]) or 1, int(call.query.size(-1))
    masks = call.causal, call.mask is not None
    case = _Case(call.query.dtype, heads, group, queries, keys, size, *masks, libraries.switches())
    require_win(name, tuning.timings(_runners, call.query.device, case), "on this GPU")


def _runners(device: torch.device, case: _Case) -> Runners:
    query, key, value = (
        tuning.sample(1, *sizes, case.size, dtype=case.dtype, device=device, seed=seed).transpose(1, 2)
        for seed, sizes in enumerate([(case.queries, case.heads * case.group), *[(case.keys, case.heads)] * 2])
    )
    keep = torch.arange(case.keys, device=device)[None] % 64 != 1
    mask, scale = keep[None, None] if case.padded else None, case.size**-0.5

    def run(name: str) -> Tensor:
        if case.padded:
            return libraries.unpadded(query, key, value, *_kept_keys(keep), scale, name)
        return libraries.attend(query, key, value, scale, case.causal, name)

    names = [name for name in libraries.installed() if libraries.takes(name, query, key, value, case.causal)]
    plain = partial(ops.attention.plain, query, key, value, mask, scale, case.causal, True)
    return {PLAIN: plain, **{name: partial(run, name) for name in names}}


def _kept_keys(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's positions, those that are kept first; and how many those are, on the host."""
    return torch.argsort(keep.to(torch.uint8), dim=-1, descending=True, stable=True), keep.sum(-1).to("cpu")


def _run(name: str, **args: Any) -> Tensor:
    call = AttentionCall(**args)
    query, key, value = map(call.swapped, call.operands)
    if call.mask is None:
        return call.swapped(libraries.gpu_attention(query, key, value, call.factor, call.causal, name))
    kept = map(once_per_step, _kept_keys(call.kept_keys().expand(query.size(0), key.size(2))))
    return call.swapped(libraries.gpu_unpadded(query, key, value, *kept, call.factor, name))


def kernels(*, may_wait: bool) -> list[Kernel]:
    return [
        Kernel(name, ops.attention, partial(_run, name), partial(_check, name, may_wait), partial(_is_fastest, name))
        for name in libraries.NAMES
    ]
