"""The built-in ops. Each function is the op's definition, its fallback and its kernels' oracle.

An op's file also holds sample calls of it, and its cost.
"""

from rewriter.ops.attention import attention
from rewriter.ops.channel_rms_norm import channel_rms_norm
from rewriter.ops.gated_linear_attention import gated_linear_attention
from rewriter.ops.gated_residual import gated_residual
from rewriter.ops.gelu_mlp import between_linears as between_linears
from rewriter.ops.gelu_mlp import gelu_mlp
from rewriter.ops.linear import linear
from rewriter.ops.modulated_norm import modulated_norm
from rewriter.ops.rms_norm import rms_norm
from rewriter.ops.rope import quarter_turn as quarter_turn
from rewriter.ops.rope import rope
from rewriter.ops.swiglu import ACTIVATIONS as ACTIVATIONS
from rewriter.ops.swiglu import swiglu

__all__ = [
    "attention",
    "channel_rms_norm",
    "gated_linear_attention",
    "gated_residual",
    "gelu_mlp",
    "linear",
    "modulated_norm",
    "rms_norm",
    "rope",
    "swiglu",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # saved models and exported code name an op by this, its public home
