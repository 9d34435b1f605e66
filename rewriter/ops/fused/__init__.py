"""Groups of ops that a kernel can run as one. Their names are public, but their arguments may change."""

from rewriter.ops.fused.modulation import chosen_norm, chosen_residual, residual_norm
from rewriter.ops.fused.rope import joint_rope, norm_rope, norm_rope_qkv

__all__ = ["chosen_norm", "chosen_residual", "joint_rope", "norm_rope", "norm_rope_qkv", "residual_norm"]
