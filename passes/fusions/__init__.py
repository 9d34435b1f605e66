"""The fusions. Where several fit at one node, the first is tried first."""

from .norm_rope import JointRope, NormRope
from .norm_rope_qkv import NormRopeQKV
from .residual_norm import ChosenNorm, ChosenResidual, ResidualNorm

FUSIONS = [NormRopeQKV(), NormRope(), JointRope(), ResidualNorm(), ChosenNorm(), ChosenResidual()]
