"""The vendor's limits for each chip. A new chip is one more row here."""

from dataclasses import dataclass

import torch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PACKED_SAMPLES, PACKED_TOKENS = 2048, 1_000_000  # in one variable-length attention
FUSED_INT8 = ("npu_rotate_quant", "npu_quant_matmul_gelu")


@dataclass(frozen=True)
class Limits:
    """What one chip's operators accept. The defaults are those of the A2 and the A3."""

    title: str
    aliases: tuple[str, ...]
    soc_versions: range  # as torch_npu numbers them
    lacks: tuple[str, ...] = ("npu_dynamic_mx_quant",)  # operators
    dtypes: tuple[torch.dtype, ...] = _FLOATS
    rank: int = 8

    adaln: str = "adaln"
    norm_mixes_dtypes: bool = True  # an fp32 weight for a half input
    norm_least_row_bytes: int = 0

    rope_interleaves: bool = True
    rope_head_sizes: range = range(1, 896)
    rope_samples_or_heads: int = 999
    rope_counts_them_together: bool = False  # as the interleaved mode does on every chip
    norm_rope_head_size: int = 1024

    attention: tuple[str, str] = ("fused_attn_score", "npu_fusion_attention")  # mindiesd's name, and torch_npu's
    attention_dtypes: tuple[torch.dtype, ...] = _FLOATS
    attention_samples: int | None = None
    attention_heads: int = 256
    attention_tokens: int = 1_000_000
    attention_head_size: int = 768
    attention_groups_heads: bool = True
    attention_takes_narrow_values: bool = True
    attention_takes_strides: bool = True

    scales_by_token: bool = True  # in an int8 matmul
    quant_matmul_width: int = 65504  # 65,535, less what padding to a group may add
    rotate_quant_widths: range = range(128, 16001)


CHIPS = {
    "duo": Limits(
        "300I Duo",
        ("310p", "300i-duo"),
        range(200, 206),
        lacks=(
            *("npu_swiglu", "adaln", "norm_rope_concat", "npu_fusion_attention", "npu_fusion_attention_v3"),
            *("npu_dynamic_mx_quant", *FUSED_INT8),
        ),
        dtypes=(torch.float16, torch.float32),
        norm_mixes_dtypes=False,
        norm_least_row_bytes=32,
        rope_interleaves=False,
        rope_head_sizes=range(128, 129),
        rope_counts_them_together=True,
        attention=("prompt_flash_attn", "npu_prompt_flash_attention"),
        attention_dtypes=(torch.float16,),
        attention_samples=128,
        attention_tokens=65535,
        attention_head_size=512,
        attention_groups_heads=False,
        attention_takes_narrow_values=False,
        attention_takes_strides=False,
        scales_by_token=False,
    ),
    "a2": Limits("A2", ("910b",), range(220, 226)),
    "a3": Limits("A3", ("910c",), range(250, 257)),
    "a5": Limits("950", ("950",), range(260, 261), lacks=FUSED_INT8, adaln="adaln_v2"),
}
ALIASES = {alias: name for name, limits in CHIPS.items() for alias in limits.aliases}
UNKNOWN = Limits("unknown chip", (), range(0))
