"""The built-in passes and rules, in the order in which they run within their stages."""

from .attention import Attention
from .drop_no_ops import drop_no_ops
from .gelu_mlp import GeluMLP
from .metadata_uses import metadata_uses
from .modulated_norm import ModulatedNorm
from .out_of_place import out_of_place
from .real_tables import real_tables
from .rms_norm import RMSNorm, StockRMSNorm
from .rope_complex import ComplexRope
from .rope_pairs import PairsRope
from .rope_turned import TurnedRope
from .sink_offsets import sink_offsets

PASSES = [metadata_uses, drop_no_ops, out_of_place, sink_offsets, real_tables]
RULES = [
    GeluMLP(),
    RMSNorm(),
    StockRMSNorm(),
    ModulatedNorm(),
    ComplexRope(),
    TurnedRope(),
    PairsRope(),
    Attention(),
]
