"""The arithmetic of the vendor's own operators, as CPU kernels.

They follow the vendor's formulas and share no code with the project that they are used to check.
"""

from . import activation, fusion_attention, norm, norm_rope_concat, prompt_attention, quant, rotary

__all__ = ["activation", "fusion_attention", "norm", "norm_rope_concat", "prompt_attention", "quant", "rotary"]
