"""Groups of ops that a kernel can run as one. Their names are public, but their arguments may change."""

from rewriter.ops.fused.chosen_norm import chosen_norm
from rewriter.ops.fused.chosen_residual import chosen_residual
from rewriter.ops.fused.joint_rope import joint_rope
from rewriter.ops.fused.norm_rope import norm_rope
from rewriter.ops.fused.norm_rope_qkv import norm_rope_qkv
from rewriter.ops.fused.residual_norm import residual_norm

__all__ = ["chosen_norm", "chosen_residual", "joint_rope", "norm_rope", "norm_rope_qkv", "residual_norm"]
