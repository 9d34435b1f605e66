"""CPU kernels for the vendor's operators. Importing this package registers them.

They follow the vendor's formulas and share no code with the project that they are used to check.
"""

from . import activation, fallbacks, fusion_attention, norm, prompt_attention, rotary

__all__ = ["activation", "fallbacks", "fusion_attention", "norm", "prompt_attention", "rotary"]
