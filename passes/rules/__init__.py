"""The rules, in the order in which they run. An earlier one can claim nodes that a later one would match."""

from .attention import Attention
from .attention_folded import FoldedAttention
from .attention_written import WrittenAttention
from .channel_rms_norm import ChannelRMSNorm
from .gated_linear_attention import GatedLinearAttention
from .gated_residual import GatedResidual
from .gelu_mlp import GeluMLP, JoinedGeluMLP, SlicedGeluMLP
from .gelu_mlp_adapted import AdaptedGeluMLP
from .modulated_norm import ModulatedNorm, ScaledNorm
from .rms_norm import RMSNorm, StockRMSNorm
from .rope_complex import ComplexRope
from .rope_matrices import MatrixRope
from .rope_pairs import PairsRope, PartialPairsRope
from .rope_turned import TurnedRope
from .swiglu import SwiGLU
from .vendor_attention import VendorAttention
from .vendor_rms_norm import VendorRMSNorm

RULES = [
    GatedLinearAttention(),
    GeluMLP(),
    AdaptedGeluMLP(),
    JoinedGeluMLP(),
    SlicedGeluMLP(),
    RMSNorm(),
    StockRMSNorm(),
    VendorRMSNorm(),
    ChannelRMSNorm(),
    ModulatedNorm(),
    ScaledNorm(),
    ComplexRope(),
    TurnedRope(),
    PairsRope(),
    PartialPairsRope(),
    MatrixRope(),
    Attention(),
    WrittenAttention(),
    FoldedAttention(),
    VendorAttention(),
    SwiGLU(),
    GatedResidual(),
]
