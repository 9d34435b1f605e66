"""Operators with private names, and questions about operators."""

from functools import cache
from typing import Any

import torch
import torch.nn.attention
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload
from torch.fx import Graph

ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
SET_SDPA_BACKENDS, sdpa_backends = torch.nn.attention._sdpa_kernel, torch.nn.attention._cur_sdpa_kernel_backends
WEIGHT_NORM = torch.ops.aten._weight_norm.default
METADATA_ASSERTION = torch.ops.aten._assert_tensor_metadata.default  # torch.export puts one before each cast
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# What the dispatcher turns calls into, by name, since not every torch has each.
TO_COPY, SOFTMAX, SOFTMAX_OF_SDPA, FUSED_RMS_NORM = "_to_copy", "_softmax", "_safe_softmax", "_fused_rms_norm"
FUSED_ATTENTION = [
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    *(
        f"_scaled_dot_product_{x}"
        for x in ("flash_attention_for_cpu", "fused_attention_overrideable", "attention_math_for_mps")
    ),
]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def body_of(function: Any) -> Any:
    """The function that `torch.library.custom_op` was given, or else `function` itself."""
    return function._init_fn if isinstance(function, CustomOpDef) else function


def called_targets(graph: Graph) -> set[Any]:
    table = graph._find_nodes_lookup_table.table
    return {target for (op, target), nodes in table.items() if op == "call_function" and nodes}


def onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gelu: bool) -> torch.Tensor:
    epilogue: tuple[Any, ...] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *epilogue)


def gpu_sdpa(
    library: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, causal: bool
) -> torch.Tensor:
    """One of the operators that SDPA chooses from: "cudnn", "flash" or "efficient"."""
    options = {} if library == "flash" else {"attn_bias": None, "compute_log_sumexp": False}
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{library}_attention")
    return operator(query, key, value, is_causal=causal, scale=scale, **options)[0]


def addmm_gelu(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On a GPU the GELU is the tanh form, in cuBLASLt's epilogue. On the CPU it would be the erf form."""
    return torch._addmm_activation(bias, a, b, use_gelu=True)


def cpu_has_bf16_dot() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


@cache
def allow_amx() -> bool:
    """Asks Linux to keep the tiles' state for this process, as oneDNN does too."""
    return torch.cpu._init_amx()


def int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(a, b)


def scaled_mm(*operands: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, fast: bool) -> torch.Tensor:
    """Two fp8 matrices, and then their scales. `fast` keeps the sums in the tensor cores' own precision."""
    return torch._scaled_mm(*operands, bias=bias, out_dtype=dtype, use_fast_accum=fast)  # type: ignore[arg-type, misc]
