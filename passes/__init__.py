"""The built-in passes and rules, in the order in which they run within their stages."""

from .aliases import aliases
from .attention import Attention
from .attention_written import WrittenAttention
from .drop_no_ops import drop_no_ops
from .gated_linear_attention import GatedLinearAttention
from .gated_residual import GatedResidual
from .gelu_mlp import GeluMLP
from .gelu_mlp_adapted import AdaptedGeluMLP
from .join_writes import join_writes
from .metadata_uses import metadata_uses
from .modulated_norm import ModulatedNorm
from .norm_rope import JointRope, NormRope
from .norm_rope_qkv import NormRopeQKV
from .out_of_place import out_of_place
from .real_tables import real_tables
from .residual_norm import ChosenNorm, ChosenResidual, ResidualNorm
from .rms_norm import RMSNorm, StockRMSNorm
from .rope_complex import ComplexRope
from .rope_matrices import MatrixRope
from .rope_pairs import PairsRope, PartialPairsRope
from .rope_turned import TurnedRope
from .sink_offsets import sink_offsets
from .swiglu import SwiGLU
from .vendor_attention import VendorAttention
from .vendor_rms_norm import VendorRMSNorm

PASSES = [aliases, metadata_uses, drop_no_ops, out_of_place, join_writes, sink_offsets, real_tables]
RULES = [
    GatedLinearAttention(),
    GeluMLP(),
    AdaptedGeluMLP(),
    RMSNorm(),
    StockRMSNorm(),
    VendorRMSNorm(),
    ModulatedNorm(),
    ComplexRope(),
    TurnedRope(),
    PairsRope(),
    PartialPairsRope(),
    MatrixRope(),
    Attention(),
    WrittenAttention(),
    VendorAttention(),
    SwiGLU(),
    GatedResidual(),
    NormRopeQKV(),
    NormRope(),
    JointRope(),
    ResidualNorm(),
    ChosenNorm(),
    ChosenResidual(),
]
