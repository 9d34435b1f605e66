"""Whether the AMX kernels can run here."""

import ctypes

import torch

from rewriter._torch.operators import allow_amx, cpu_has_amx
from rewriter.ir.refusal import Missing
from rewriter.platforms.cpu import toolchain
from rewriter.platforms.platform import Capability

FLAGS = [*toolchain.INSTRUCTION_SETS["avx512_bf16"], "-mamx-tile", "-mamx-bf16", "-mamx-int8"]


def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Refuses, with the reason, without the instructions, the system's permission or a compiler that knows them."""
    if not cpu_has_amx():
        raise Missing("this CPU has no AMX")
    if toolchain.instruction_set() != "avx512":
        raise Missing("PyTorch is held to instructions older than AVX-512")
    if not allow_amx():
        raise Missing("the operating system does not let this process use AMX")
    return toolchain.loaded("amx", dtype, lambda: FLAGS)


def capability() -> Capability:
    try:
        library(torch.bfloat16)
    except Missing as missing:
        return Capability("AMX kernels", False, missing.reason)
    return Capability("AMX kernels", True, "bf16 and int8")
