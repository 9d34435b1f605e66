"""What passes, rules and kernels are written against."""

from rewriter.engine.edit import erase_unused, replace, same_strides
from rewriter.engine.effects import Memory, is_pure, same_value, storages, written_by
from rewriter.engine.kernel import Kernel
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import (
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
from rewriter.engine.op import Op
from rewriter.engine.pattern import Anything, Exact, Found, Number, Operand, Pattern, Through, call, reshaped
from rewriter.engine.prologue import HOIST
from rewriter.engine.refusal import Refusal, require
from rewriter.engine.rule import Match, Rule
from rewriter.engine.unit import Unit

__all__ = [
    "HOIST",
    "Anything",
    "Exact",
    "Found",
    "Kernel",
    "Match",
    "Memory",
    "Number",
    "Op",
    "Operand",
    "Pass",
    "Pattern",
    "Refusal",
    "Rule",
    "Stage",
    "Through",
    "Unit",
    "arguments",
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
    "replace",
    "require",
    "reshaped",
    "same_shape",
    "same_size",
    "same_strides",
    "same_value",
    "source_of",
    "storages",
    "value",
    "written_by",
]
