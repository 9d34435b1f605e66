"""`torch_npu.npu_fusion_attention`, which diffusers' `_native_npu` backend and many forks call by themselves."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Match, Rule, require, same_size
from rewriter.ir.aliasing import VENDOR_ATTENTION
from rewriter.ir.nodes import defaults

from ..patterns.vendor_call import VendorCall

# The rest must be left at their defaults, apart from two that say how dropout's mask is made.
_SUPPORTED = ("query", "key", "value", "head_num", "input_layout", "atten_mask", "scale", "inner_precise")
_WINDOW = ("pre_tockens", "next_tockens")
_DROPOUT_ONLY = ("gen_mask_parallel", "sync")


class VendorAttention(Rule):
    op = ops.attention
    pattern = VendorCall(VENDOR_ATTENTION)[0]

    def check(self, m: Match) -> None:
        require(m.input_layout in ("BSND", "BNSD"), f"its layout is {m.input_layout}, not BSND or BNSD")
        for name, default in defaults(m.operator).items():
            if name not in (*_SUPPORTED, *_WINDOW, *_DROPOUT_ONLY):
                given = getattr(m, name)
                require(not isinstance(given, Tensor) and given == default, f"it sets `{name}`")
        tokens, heads = m.input_layout.index("S"), m.input_layout.index("N")
        require(same_size(m.query.size(heads), m.head_num), "`head_num` is not the queries' number of heads")
        if m.atten_mask is not None:  # without one, the vendor ignores the window
            sees_all = m.query.size(tokens) <= m.pre_tockens and m.key.size(tokens) <= m.next_tockens
            require(sees_all, "it attends to a window of tokens")

    def result(self, m: Match) -> Tensor:
        kept = None if m.atten_mask is None else ~m.atten_mask.bool()
        return ops.attention(m.query, m.key, m.value, kept, float(m.scale), False, m.input_layout == "BNSD")
