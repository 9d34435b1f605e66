"""What passes, rules, kernels and platforms are written against."""

from rewriter._torch.tensors import size_hint
from rewriter.ir.aliasing import Memory, is_pure, reshapes_in_place, same_value, storages, written_by
from rewriter.ir.edit import IN_AUTOCAST, erase_unused, replace, replace_all, same_strides
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import (
    arguments,
    aten,
    broadcasts_to,
    dtype_name,
    is_cast,
    is_conversion,
    is_reshape,
    is_tensor,
    same_shape,
    same_size,
    source_of,
    value,
)
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.pattern import Anything, Exact, Found, Number, Operand, Pattern, Through, as_pattern, call, reshaped
from rewriter.ir.prologue import HOIST
from rewriter.ir.refusal import Refusal, require
from rewriter.ir.rule import Fusion, Match, Rule
from rewriter.ir.spellings import number, read
from rewriter.ir.unit import Unit
from rewriter.ops.op import Effect, Op
from rewriter.platforms.backends import Backend
from rewriter.platforms.platform import Capability, Platform, Target

__all__ = [
    "HOIST",
    "IN_AUTOCAST",
    "Anything",
    "Backend",
    "Capability",
    "Effect",
    "Exact",
    "Found",
    "Fusion",
    "Kernel",
    "Match",
    "Memory",
    "Number",
    "Op",
    "Operand",
    "Pass",
    "Pattern",
    "Platform",
    "Refusal",
    "Rule",
    "Stage",
    "Target",
    "Through",
    "Unit",
    "arguments",
    "as_pattern",
    "aten",
    "broadcasts_to",
    "call",
    "dtype_name",
    "erase_unused",
    "is_cast",
    "is_conversion",
    "is_pure",
    "is_reshape",
    "is_tensor",
    "number",
    "read",
    "replace",
    "replace_all",
    "require",
    "reshaped",
    "reshapes_in_place",
    "same_shape",
    "same_size",
    "same_strides",
    "same_value",
    "size_hint",
    "source_of",
    "storages",
    "value",
    "written_by",
]
