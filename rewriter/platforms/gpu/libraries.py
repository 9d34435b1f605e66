"""Calls a GPU attention library by name, on `[batch, heads, tokens, size]`.

PyTorch's own are called directly, since `sdpa_kernel` would change switches that belong to the whole process.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter._torch.operators import gpu_sdpa
from rewriter.errors import summary
from rewriter.ir.edit import same_strides
from rewriter.ir.refusal import Missing, require
from rewriter.platforms.gpu import operands
from rewriter.platforms.plugins import versions

CUDNN, EFFICIENT, FLASH_4 = "cudnn", "efficient", "flash_attn_4"
IN_PYTORCH = {
    CUDNN: torch.backends.cuda.can_use_cudnn_attention,
    "flash": torch.backends.cuda.can_use_flash_attention,
    EFFICIENT: torch.backends.cuda.can_use_efficient_attention,
}
_PACKAGES = {FLASH_4: "flash_attn.cute.interface", "flash_attn_3": "flash_attn_interface", "flash_attn_2": "flash_attn"}
_DISTRIBUTIONS = {FLASH_4: "flash-attn-4", "flash_attn_3": "flash-attn-3", "flash_attn_2": "flash-attn"}
NAMES = (*IN_PYTORCH, *_PACKAGES)
# Major compute capabilities, as these packages have them. On another, FlashAttention 3 ends the process.
_ONLY_FOR = {FLASH_4: (8, 9, 10, 11, 12), "flash_attn_3": (9,)}
_LEAST_CUDNN = 91501  # it mends lengths that are no multiple of 128


@cache
def _package(name: str) -> Any:
    """The module, or why it cannot be had. A build for another torch raises more than ImportError."""
    try:
        module = import_module(_PACKAGES[name])
        return module.flash_attn_func and module  # version 4 brings a `flash_attn` without version 2 in it
    except Exception as error:
        return f"{_PACKAGES[name]} cannot be imported ({summary(error)})"


def require_usable(name: str, device: torch.device) -> None:
    """Refuses a library that cannot run here, judging by the GPU and the versions, without a launch."""
    require(not torch.version.hip or name not in (CUDNN, *_ONLY_FOR), "it is for NVIDIA's GPUs")
    if name in _ONLY_FOR:
        majors = " or ".join(f"{major}.x" for major in _ONLY_FOR[name])
        require(operands.capability(device)[0] in _ONLY_FOR[name], f"it needs compute capability {majors}")
    elif name != EFFICIENT:
        operands.require_capability(device, (8, 0))
    if name == CUDNN and (torch.backends.cudnn.version() or 0) < _LEAST_CUDNN:
        raise Missing("it needs cuDNN 9.15.1, below which PyTorch avoids it too")
    if name in _PACKAGES and isinstance(reason := _package(name), str):
        raise Missing(reason)


def installed() -> dict[str, list[str]]:
    """The libraries that can be imported, each with its versions. Only FlashAttention 2's module knows its own."""
    return {
        name: [getattr(_package(name), "__version__", ""), *versions(distribution).values()]
        for name, distribution in _DISTRIBUTIONS.items()
        if not isinstance(_package(name), str)
    }


def switches() -> tuple[bool, ...]:
    """Which of SDPA's kernels the user allows."""
    cuda = torch.backends.cuda
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()


def takes(name: str, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """Whether a library takes the call, within its limits on this GPU and the user's switches for SDPA."""
    if name in _PACKAGES:
        return torch.backends.cuda.flash_sdp_enabled() and not causal  # they align that mask at the other corner
    grouped = key.size(1) != query.size(1)
    return IN_PYTORCH[name](torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, causal, grouped))


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, name: str) -> Tensor:
    if not takes(name, query, key, value, causal):
        out = ops.attention.plain(query, key, value, None, scale, causal, True)
    elif name in IN_PYTORCH:
        out = gpu_sdpa(name, query, key, value, scale, causal)
    else:
        out = _package(name).flash_attn_func(*(x.transpose(1, 2) for x in (query, key, value)), softmax_scale=scale)
        out = (out[0] if isinstance(out, tuple) else out).transpose(1, 2)
    promised = torch.empty_like(query)
    return out if same_strides(out, promised) else promised.copy_(out)


def unpadded(
    query: Tensor, key: Tensor, value: Tensor, order: Tensor, lengths: Tensor, scale: float, name: str
) -> Tensor:
    """Attention for each sample over its kept keys alone, so that no kernel sees a mask."""
    counts = lengths.tolist()
    if all(count == key.size(2) for count in counts):
        return attend(query, key, value, scale, False, name)
    out = torch.empty_like(query)
    for sample, count in enumerate(counts):
        if count == 0:
            out[sample] = 0
            continue
        kept = (x[sample, None].transpose(1, 2)[:, order[sample, :count]].transpose(1, 2) for x in (key, value))
        out[sample] = attend(query[sample, None], next(kept), next(kept), scale, False, name)[0]
    return out


gpu_attention = torch.library.custom_op("rewriter::gpu_attention", attend, mutates_args=())
gpu_unpadded = torch.library.custom_op("rewriter::gpu_unpadded", unpadded, mutates_args=())
for _operator in (gpu_attention, gpu_unpadded):
    _operator.register_fake(lambda query, *args: torch.empty_like(query))
